"""Covariance factors, and their Kronecker products."""
