"""Programs, streams and pools: what users hold. Nothing here imports torch."""
