"""From a machine to a schedule."""
