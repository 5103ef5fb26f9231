"""Random nested networks agree between `forward`, stepping and `co.compile`.

For a long run: `python -m tools.continual_networks FIRST STOP`.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.continual.networks import check_network


@pytest.mark.parametrize("share", range(2))
@settings(max_examples=12)
@given(seed=st.integers(0, 2**20))
def test_forward_steps_and_compiled_steps_agree(share, seed):
    check_network(seed + share * 2**20)
