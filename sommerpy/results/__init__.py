"""The results of a fit: their classes, summaries and files."""
