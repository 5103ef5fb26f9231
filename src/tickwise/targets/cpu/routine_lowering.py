"""Lowers a routine: the lowering of a step, plus loops, writes into tables, and replicas."""

from collections.abc import Callable, Sequence

import numpy as np

from tickwise.ir import INDEX, Graph, Node, Tensor
from tickwise.ops.primitives.views import Concat
from tickwise.plan.fuse import Group
from tickwise.stream.machine import Machine
from tickwise.targets.cpu.in_place import without_copies
from tickwise.targets.cpu.kernels import argsort, noise, put
from tickwise.targets.cpu.lowering import Function, Lowering, Storage
from tickwise.targets.cpu.places import Buffer, Place, Space
from tickwise.targets.cpu.steps import Loop, Step
from tickwise.targets.cpu.writer import Pointer, literal


class _RoutineLowering(Lowering):
    """Its rows are the replicas."""

    def update(
        self, graph: Graph, inputs: Sequence[Place], targets: Sequence[Place]
    ) -> tuple[Step, ...]:
        """Compute the outputs, then move them to `targets`, which may be among the inputs."""
        self.places.update(zip(graph.inputs, inputs, strict=True))
        results = [self.scratch(y) for y in graph.outputs]
        self.run(graph, results)
        for result, target in zip(results, targets, strict=True):
            self.copy(result, target, Node(Concat(0), (), (), "update"))
        return without_copies(self.steps, {place.buffer for place in inputs})

    def lower(self, group: Group, escaping: Sequence[Tensor]) -> None:
        node = group.head
        if node is None or node.op.name not in _RULES:
            super().lower(group, escaping)
        else:
            places = _RULES[node.op.name](self, node, *map(self.place, node.inputs))
            self.places.update(zip(node.outputs, places, strict=True))

    def loop(self, node: Node, count: Place, *operands: Place) -> list[Place]:
        carries = [
            self.copy(first, self.scratch(y), node)
            for first, y in zip(operands, node.outputs, strict=False)
        ]
        inner = _RoutineLowering(self.storage, self.batch, self.items, self.rows)
        body = inner.update(node.op.body, [*carries, *operands[len(carries) :]], carries)
        self.storage.loops += 1
        left = f"left{self.storage.loops}"
        is_known = count.literal is not None
        start = literal(count.literal, INDEX) if is_known else "*({})"
        arguments = () if is_known else (Pointer(count.buffer, count.offset),)
        self.steps.append(
            Loop(f"for (int64_t {left} = {start}; {left} > 0; {left}--)", (), body, arguments)
        )
        return carries

    def put(self, node: Node, table: Place, index: Place, values: Place) -> list[Place]:
        y = self.copy(table, self.scratch(node.output), node)
        self.call([node], lambda k: put.put(k, node.op.how, y, index, values))
        return [y]

    def argsort(self, node: Node, keys: Place) -> list[Place]:
        y = self.scratch(node.output)
        self.call([node], lambda k: argsort.argsort(k, keys, y, node.op.descending))
        return [y]

    def noise(self, node: Node, seed: Place) -> list[Place]:
        y = self.destination(node.output)
        self.call([node], lambda k: noise.noise(k, seed, y))
        return [y]

    def contiguous(self, node: Node, x: Place) -> list[Place]:
        return [x if x.is_lanes(len(x.shape) - 1) else self.copied(node.inputs[0], node)]

    def replicas(self, node: Node, x: Place) -> list[Place]:
        return [x.picked([0, None, *range(1, len(x.shape))]).broadcast(self.shape(node.output))]

    def replica_index(self, node: Node) -> list[Place]:
        numbers = Buffer(Space.WEIGHTS, INDEX, self.rows, np.arange(self.rows, dtype=INDEX))
        return [Place.dense(numbers, self.shape(node.output))]


_RULES: dict[str, Callable[..., list[Place]]] = {
    "loop": _RoutineLowering.loop,
    "put": _RoutineLowering.put,
    "argsort": _RoutineLowering.argsort,
    "noise": _RoutineLowering.noise,
    "contiguous": _RoutineLowering.contiguous,
    "replicas": _RoutineLowering.replicas,
    "replica_index": _RoutineLowering.replica_index,
}


def lower_routine(storage: Storage, routine: Machine) -> Function:
    """The function's inputs are the buffers of the variables, each with a row per replica."""
    lowering = _RoutineLowering(storage, storage.batch, 1, routine.replicas)
    places = {
        x: Place.dense(
            Buffer(Space.STATE, x.dtype, routine.replicas * x.frame_size, tensor=x),
            lowering.shape(x),
        )
        for x in routine.variables
    }
    steps = lowering.update(
        Graph(routine.variables, routine.step.nodes, routine.step.outputs),
        [*places.values()],
        [places[x] for x in routine.updated],
    )
    return Function([place.buffer for place in places.values()], steps, [])
