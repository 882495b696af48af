"""Formula text to descriptor trees, with no data and no numerics."""
