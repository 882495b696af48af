"""Marker calls: reading them, and visiting them a block at a time."""
