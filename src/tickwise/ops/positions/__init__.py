"""Masks and indices as formulas of positions, so that their pattern is proved for every length."""
