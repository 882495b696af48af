"""Every figure, and the one canvas."""
