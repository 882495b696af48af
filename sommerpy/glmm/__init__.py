"""Families, and the loops around the working model."""
