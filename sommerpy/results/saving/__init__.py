"""Saved fits: one file of inputs and estimates, with no pickle in it. docs/saving.md gives the format."""
