"""Length arithmetic, the memory planner, and that each pass leaves a sound graph."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from networks import MAX_LENGTH, Network

from tickwise.importers.torch import import_model
from tickwise.ir import TIME, Graph, length
from tickwise.plan.arena import Lifetime, plan
from tickwise.plan.fuse import fuse
from tickwise.stream.streamify import streamify
from tickwise.stream.timing import schedule

TOTALS = np.arange(1, 3000)
BY_NUMBER = [operator.add, operator.mul, operator.floordiv, operator.mod]
BY_LENGTH = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (length.maximum, np.maximum),
    (length.minimum, np.minimum),
]


def grown(smaller):
    """Pairs of a length and its values, worked out without it."""
    scaled = st.builds(
        lambda f, a, n: (f(a[0], n), f(a[1], n)),
        st.sampled_from(BY_NUMBER),
        smaller,
        st.sampled_from([-7, -1, 2, 3, 4]),
    )
    joined = st.builds(
        lambda f, a, b: (f[0](a[0], b[0]), f[1](a[1], b[1])),
        st.sampled_from(BY_LENGTH),
        smaller,
        smaller,
    )
    return scaled | joined


@given(
    st.recursive(
        st.sampled_from([(TIME, TOTALS), (5, TOTALS * 0 + 5), (TIME - 9, TOTALS - 9)]),
        grown,
        max_leaves=6,
    )
)
def test_lengths_compute_like_integers(pair):
    size, expected = pair
    assert np.array_equal(length.values(size, TOTALS), expected)
    if length.rate(size) >= 0:
        assert length.never_negative(size) == (expected.min() >= 0)


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 9), st.integers(0, 4)), max_size=25))
def test_buffers_that_are_live_together_never_overlap(triples):
    lives = {
        key: Lifetime(size, first, first + span) for key, (size, first, span) in enumerate(triples)
    }
    offsets, size = plan(lives)
    assert all(offsets[key] % 64 == 0 and offsets[key] + lives[key].nbytes <= size for key in lives)
    for a, b in itertools.permutations(lives, 2):
        if lives[a].first <= lives[b].first <= lives[a].last:
            assert not offsets[a] <= offsets[b] < offsets[a] + lives[a].nbytes
            assert not offsets[b] <= offsets[a] < offsets[b] + lives[b].nbytes


def test_a_chain_needs_two_buffers():
    assert plan({step: Lifetime(640, step, step + 1) for step in range(100)})[1] == 2 * 640


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(6))
def test_each_pass_leaves_a_sound_graph(seed):
    model = Network(seed)
    graph = import_model(model, model.signal(120), -1, MAX_LENGTH).graph
    program = streamify(graph, schedule(graph))
    fused = tuple(node for group in fuse(program.step) for node in group.nodes)
    assert sorted(map(id, fused)) == sorted(map(id, program.step.nodes))
    for each in (
        graph,
        program.setup,
        program.step,
        Graph(program.step.inputs, fused, program.step.outputs),
    ):
        each.verify()
        assert len(str(each).splitlines()) >= len(each.nodes) + 2
