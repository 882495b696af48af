"""Sparse factorisations: orders, supernodes and their compiled arithmetic."""
