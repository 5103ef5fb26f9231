"""How values pass through containers."""
