"""Expectation-maximisation, for recovery and on request."""
