"""From an offline graph to a machine: when each frame can be computed, and what must be kept."""
