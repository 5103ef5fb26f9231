"""Each pass leaves a sound graph."""

import pytest

from tests.support.networks import MAX_LENGTH, Network
from tickwise.importers.torch import import_model
from tickwise.ir import Graph
from tickwise.plan.fuse import fuse
from tickwise.stream.streamify import streamify
from tickwise.stream.timing import schedule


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
