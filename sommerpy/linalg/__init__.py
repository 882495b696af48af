"""Linear algebra, with no statistics."""
