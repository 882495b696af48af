"""Array types, messages, memory, argument checks and labels, for every layer."""
