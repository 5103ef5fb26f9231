"""Back ends: each runs a step graph."""
