"""Structured linear mixed models, with the model language of sommer and the habits of statsmodels."""
