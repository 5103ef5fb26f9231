"""The law on random networks.

For a long run: `python -m tools.random_networks FIRST STOP`.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import networks_with_logic, networks_with_loops
from tests.models.random_networks import check_network


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("share", range(4))
@settings(max_examples=12)
@given(seed=st.integers(0, 2**20))
def test_any_network_and_chunking_matches_offline(share, seed):
    check_network(seed + share * 2**20)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [*range(60, 72), 329, 2937])
def test_a_network_with_branches_writes_and_comparisons_matches_offline(seed):
    networks_with_logic.check_network(seed)


def test_linear_upsampling_passes_no_nan_through_a_weight_of_zero():
    check_network(3007)


def test_a_network_whose_shortest_input_crashes_onednn():
    check_network(575)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(6))
def test_a_network_with_loops_matches_offline(seed):
    networks_with_loops.check_network(seed)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(4))
def test_a_network_called_block_by_block_matches_those_calls(seed):
    networks_with_loops.check_blocks(seed)
