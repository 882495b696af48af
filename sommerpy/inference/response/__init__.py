"""From the scale of the link to that of the response."""
