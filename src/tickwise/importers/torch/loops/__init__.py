"""Turns a Python loop over time into a scan. docs/architecture.md explains the proof."""
