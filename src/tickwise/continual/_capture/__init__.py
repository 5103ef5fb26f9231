"""Modules that the core captures and streams."""
