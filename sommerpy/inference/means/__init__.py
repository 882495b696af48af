"""Predicted means and their comparisons."""
