"""Ops that move, pick and order elements."""
