"""The fixed formula, from its text to the response and X."""
