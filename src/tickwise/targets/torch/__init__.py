"""The reference back end: the same step graph, run with PyTorch ops on any device."""
