"""Prediction errors of every level, where no factor of the equations exists."""
