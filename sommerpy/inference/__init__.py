"""Estimates, tests and predictions from a fit."""
