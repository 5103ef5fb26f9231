"""Generated files, whole and damaged: a reader gives the right values or a clear error.

For a long run: `python -m tools.fuzz_formats SECONDS`.
"""

import random

import pytest

from tests.cli.fuzz import CHECKS


@pytest.mark.parametrize("check", CHECKS)
def test_a_sample_of_generated_files(check, tmp_path):
    for seed in range(100):
        check(tmp_path / "input", random.Random(seed))
