"""Known matrices over the levels of a random term."""
