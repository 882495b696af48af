"""Input that can be fitted as it stands, but is more likely a slip than meant. Each one becomes a warning."""
