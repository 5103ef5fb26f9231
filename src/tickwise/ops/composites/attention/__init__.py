"""Attention, and the masks that say how far it looks."""
