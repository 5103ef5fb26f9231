"""Random programs with views, in-place ops, control flow and replicas, against NumPy.

For a long run: `python -m tools.popxl_programs FIRST STOP`.
"""

import pytest

from tests.popxl.random_programs import check


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_does_what_numpy_does(seed, backend):
    check(seed, backend)
