"""The memory planner."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tickwise.plan.arena import Lifetime, arrange


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 9), st.integers(0, 4)), max_size=25))
def test_buffers_that_are_live_together_never_overlap(triples):
    lives = {
        key: Lifetime(size, first, first + span) for key, (size, first, span) in enumerate(triples)
    }
    offsets, size = arrange(lives)
    assert all(offsets[key] % 64 == 0 and offsets[key] + lives[key].nbytes <= size for key in lives)
    for a, b in itertools.permutations(lives, 2):
        if lives[a].first <= lives[b].first <= lives[a].last:
            assert not offsets[a] <= offsets[b] < offsets[a] + lives[a].nbytes
            assert not offsets[b] <= offsets[a] < offsets[b] + lives[b].nbytes


def test_a_chain_needs_two_buffers():
    assert arrange({step: Lifetime(640, step, step + 1) for step in range(100)})[1] == 2 * 640
