"""Long runs and generators. From the repository's root: `python -m tools.NAME --help`."""
