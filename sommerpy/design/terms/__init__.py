"""The random and residual formulas, from their trees to terms."""
