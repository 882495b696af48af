"""Workflows over fits."""
