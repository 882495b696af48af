"""Maximising the likelihood, for any engine and any covariance family."""
