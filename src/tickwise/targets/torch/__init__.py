"""The reference back end: the same machine, run with PyTorch ops on any device."""
