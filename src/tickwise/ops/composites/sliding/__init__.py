"""Ops that slide a window along time or along a static axis."""
