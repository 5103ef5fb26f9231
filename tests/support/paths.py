"""Places in the repository, so that no test depends on how deep its own folder is."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
