"""Each pass leaves a sound graph."""

import pytest

from tests.support.networks import MAX_LENGTH, Network
from tickwise import pipeline
from tickwise.ir import Graph
from tickwise.plan.fuse import fuse


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(6))
def test_each_pass_leaves_a_sound_graph(seed):
    model = Network(seed)
    imported = pipeline.to_model(model, model.signal(120), -1, MAX_LENGTH)
    graph, machine = imported.graph, pipeline.to_machine(imported)
    fused = tuple(node for group in fuse(machine.step).groups for node in group.nodes)
    assert sorted(map(id, fused)) == sorted(map(id, machine.step.nodes))
    for each in (
        graph,
        machine.setup,
        machine.step,
        Graph(machine.step.inputs, fused, machine.step.outputs),
    ):
        each.verify()
        assert len(str(each).splitlines()) >= len(each.nodes) + 2
