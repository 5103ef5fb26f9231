"""Gives every tensor a place, and every fused group a kernel.

Views cost nothing, and producers write straight into the ring, concatenation or output that
needs their result. A copy is made only where strides cannot express that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tickwise.ir import Graph, Kind, Node, Tensor
from tickwise.ops.primitives.history import Remember, Taps
from tickwise.ops.primitives.products import Attend, Dense, Reduce
from tickwise.ops.primitives.tables import Take
from tickwise.ops.primitives.views import Concat, Expand, Reshape, Slide, Transpose
from tickwise.plan.fuse import Group, fuse, is_view, renames
from tickwise.targets.cpu.kernels import attend, dense, pointwise, reduce, take
from tickwise.targets.cpu.kernels.pointwise import Tail
from tickwise.targets.cpu.places import Buffer, Place, Space
from tickwise.targets.cpu.steps import Call, Loop, Mend, Step
from tickwise.targets.cpu.target import Batch, Target
from tickwise.targets.cpu.writer import Kernel

_RING = np.dtype([("base", np.uintp), ("head", np.uintp)])
_NARROW_FRAME = 4  # below this, a producer is better off with vectors along time, and a copy


@dataclass
class Storage:
    """What the graphs of one build share."""

    target: Target
    batch: Batch
    buffers: dict[Tensor, Buffer] = field(default_factory=dict)  # of constants and variables
    loops: int = 0

    def buffer(self, x: Tensor) -> Buffer:
        if x not in self.buffers:
            space = Space.WEIGHTS if x.kind is Kind.CONSTANT else Space.STATE
            self.buffers[x] = Buffer(space, x.dtype, x.frame_size, x.value, tensor=x)
        return self.buffers[x]

    def ring(self, node: Node) -> Buffer:
        past, x = node.inputs
        if past not in self.buffers:
            frames = past.rows + self.batch.ticks * x.rows
            cursor = Buffer(Space.SCRATCH, _RING, self.batch.items if self.batch.pooled else 1)
            self.buffers[past] = Buffer(
                Space.RING, x.dtype, frames * x.frame_size, None, x.frame_size, cursor
            )
        return self.buffers[past]


class Lowering:
    def __init__(self, storage: Storage, batch: Batch, items: int, rows: int = 1) -> None:
        self.storage, self.batch, self.items = storage, batch, items
        self.rows = rows  # of a scan's body, whose tensors stand for that many frames
        self.places: dict[Tensor, Place] = {}
        self.wanted: dict[Tensor, Place] = {}
        self.steps: list[Step] = []

    def shape(self, x: Tensor) -> tuple[int, ...]:
        return (self.items, self.rows if x.frames is None else x.rows, *x.frame)

    def scratch(self, x: Tensor, shape: Sequence[int] | None = None) -> Place:
        shape = shape or self.shape(x)
        return Place.dense(Buffer(Space.SCRATCH, x.dtype, math.prod(shape), tensor=x), shape)

    def place(self, x: Tensor) -> Place:
        if x not in self.places:
            place = Place.dense(self.storage.buffer(x), (1, 1, *x.frame)).broadcast(self.shape(x))
            if (scalar := x.scalar) is not None:
                place = replace(place, strides=(0,) * len(place.shape), literal=scalar)
            self.places[x] = place
        return self.places[x]

    def destination(self, y: Tensor) -> Place:
        if y not in self.places:
            self.places[y] = self.wanted.get(y) or self.scratch(y)
        return self.places[y]

    def kernel(self) -> Kernel:
        return Kernel(self.storage.target, self.batch, self.items)

    def call(
        self,
        nodes: Sequence[Node],
        write: Callable[[Kernel], None],
        tail: Tail | None = None,
        operands: Sequence[Place] = (),
    ) -> None:
        """With a `tail`, `operands` are all that the kernel reads besides."""
        write(k := self.kernel())
        arguments = tuple(argument for _, _, argument in k.parameters.values())
        working = tuple(node for node in nodes if not renames(node)) or tuple(nodes)
        elementwise, others = tuple(tail.places if tail else ()), tuple(x.buffer for x in operands)
        self.steps.append(Call(k.text(), arguments, working, k.note, elementwise, others))

    def copy(self, source: Place, destination: Place, node: Node) -> Place:
        source = source.broadcast(destination.shape)
        if not source.holds_same(destination):
            tail = pointwise.copy(source, destination)
            self.call([node], lambda k: pointwise.pointwise(k, tail), tail)
        return destination

    def copied(self, x: Tensor, node: Node) -> Place:
        return self.copy(self.place(x), self.scratch(x), node)

    def run(self, graph: Graph, outputs: Sequence[Place]) -> tuple[Step, ...]:
        """`self.places` must hold the graph's inputs."""
        for y, place in zip(graph.outputs, outputs, strict=True):
            self.wanted.setdefault(y, place)
        for node in reversed(graph.nodes):
            self.pass_wishes_back(node)
        readers = graph.readers()
        for group in fuse(graph):
            inside = set(group.nodes)
            escaping = [
                y
                for node in group.nodes
                for y in node.outputs
                if y in graph.outputs or not inside.issuperset(readers.get(y, ()))
            ]
            self.lower(group, escaping)
        last = {y: node for node in graph.nodes for y in node.outputs}
        for y, place in zip(graph.outputs, outputs, strict=True):
            self.copy(self.place(y), place, last.get(y) or Node(Concat(0), (), (), "output"))
        return tuple(self.steps)

    def pass_wishes_back(self, node: Node) -> None:
        if isinstance(node.op, Remember):
            if node.inputs[1].frame_size >= _NARROW_FRAME:
                self.wanted.setdefault(node.inputs[1], self.newest_frames(node))
        elif isinstance(node.op, Concat):
            self.wanted.setdefault(node.output, self.scratch(node.output))
            for x, part in self.parts(node):
                if part.is_lanes(len(part.shape) - 1):
                    self.wanted.setdefault(x, part)
        elif isinstance(node.op, Reshape) and node.output in self.wanted:
            place = self.wanted[node.output].reshaped(self.shape(node.inputs[0]))
            if place is not None and not any(map(place.wraps, range(2, len(place.shape)))):
                self.wanted.setdefault(node.inputs[0], place)

    def history(self, node: Node) -> Place:
        x = node.inputs[1]
        place = Place.dense(self.storage.ring(node), self.shape(node.output))
        return replace(place, strides=(x.rows * x.frame_size, *place.strides[1:]))

    def newest_frames(self, node: Node) -> Place:
        return self.history(node).narrowed(1, node.inputs[0].rows, node.inputs[1].rows)

    def parts(self, node: Node) -> list[tuple[Tensor, Place]]:
        axis, start, parts = node.op.axis, 0, []
        for x in node.inputs:
            parts.append((x, self.wanted[node.output].narrowed(axis + 1, start, x.frame[axis - 1])))
            start += x.frame[axis - 1]
        return parts

    def lower(self, group: Group, escaping: Sequence[Tensor]) -> None:
        node = group.head
        if node is None:
            tail = self.tail(group, escaping)
            self.call(group.nodes, lambda k: pointwise.pointwise(k, tail), tail)
        elif is_view(node):
            self.places[node.output] = self.view(node)
        elif isinstance(node.op, Dense):
            self.dense(node, group, self.tail(group, escaping))
        elif isinstance(node.op, Reduce):
            frame = np.broadcast_shapes(*(x.frame for x in node.inputs))
            shape = (*self.shape(node.output)[:2], *frame)
            factors, tail = (
                [self.place(x).broadcast(shape) for x in node.inputs],
                self.tail(group, escaping),
            )
            self.call(group.nodes, lambda k: reduce.reduce(k, node, factors, tail), tail, factors)
        elif isinstance(node.op, Concat):
            self.destination(node.output)
            for x, part in self.parts(node):
                self.copy(self.place(x), part, node)
        elif isinstance(node.op, Remember):
            self.copy(self.place(node.inputs[1]), self.newest_frames(node), node)
            self.places[node.output] = self.history(node)
            if node.op.fill is not None:
                self.steps.append(Mend(self.storage.ring(node), node))
        elif isinstance(node.op, Take):
            table, index = (self.per_row(self.place(x), node.output) for x in node.inputs)
            self.call([node], lambda k: take.take(k, table, index, self.destination(node.output)))
        elif isinstance(node.op, Attend):
            self.attend(node)
        else:
            self.scan(node)

    def per_row(self, place: Place, y: Tensor) -> Place:
        return place.broadcast((*self.shape(y)[:2], *place.shape[2:]))

    def view(self, node: Node) -> Place:
        x, shape = self.place(node.inputs[0]), self.shape(node.output)
        if isinstance(node.op, Transpose):
            return x.picked([0, *(axis + 1 for axis in node.op.order)])
        if isinstance(node.op, Expand):
            return x.broadcast(shape)
        if isinstance(node.op, Slide):
            axis = node.op.axis + 1
            return x.windows(axis, node.op.window, shape[axis])
        if isinstance(node.op, Taps):
            taps = x.windows(1, node.op.window, shape[1])
            return taps if taps.shape == shape else taps.picked([0, 1, *range(3, len(taps.shape))])
        if (place := x.reshaped(shape)) is not None:
            return place
        target = self.wanted.get(node.inputs[0]) or self.scratch(node.inputs[0])
        if target.reshaped(shape) is None:
            target = self.scratch(node.inputs[0])
        place = self.copy(x, target, node).reshaped(shape)
        assert place is not None
        return place

    def tail(self, group: Group, escaping: Sequence[Tensor]) -> Tail:
        shape = self.shape(group.nodes[0].output)
        own = {node.output for node in group.nodes}

        def fitted(place: Place, y: Tensor) -> Place:
            renamed = place.broadcast(self.shape(y)).reshaped(shape)
            assert renamed is not None
            return renamed

        loads = {}
        for node in group.tail:
            for x in (x for x in node.inputs if x not in own):
                loads[node, x] = fitted(self.place(x), node.output)
                if (
                    group.head is not None
                    and len(shape) > 2
                    and loads[node, x].wraps(len(shape) - 1)
                ):
                    loads[node, x] = fitted(self.copied(x, node), node.output)
        # Tensors that differ only by axes of size 1 are stored once, where one of them is wanted.
        twins: dict[Tensor, list[Tensor]] = {}
        origin: dict[Tensor, Tensor] = {}
        for node in group.nodes:
            is_rename = isinstance(node.op, Reshape) and node.inputs[0] in own
            origin[node.output] = origin[node.inputs[0]] if is_rename else node.output
            if node.output in escaping:
                twins.setdefault(origin[node.output], []).append(node.output)
        stores = []
        for value, tensors in twins.items():
            chosen = next((y for y in tensors if y in self.wanted), tensors[0])
            stores.append((value, fitted(self.destination(chosen), chosen)))
            for y in tensors:
                self.places[y] = self.places[chosen].reshaped(self.shape(y)) or self.places[y]
        return Tail(None if group.head is None else group.head.output, group.tail, loads, stores)

    def dense(self, node: Node, group: Group, tail: Tail) -> None:
        x = self.per_row(self.place(node.inputs[0]), node.output)
        if x.literal is not None or dense.wants_copy(self.kernel(), node, x):
            x = self.copied(node.inputs[0], node)
        self.call(group.nodes, lambda k: dense.dense(k, node, x, tail), tail, [x])

    def attend(self, node: Node) -> None:
        def contiguous(place: Place) -> bool:
            last = len(place.shape) - 1
            return place.is_lanes(last) and (place.strides[last] == 1 or place.shape[last] == 1)

        operands = [self.per_row(self.place(x), node.output) for x in node.inputs]
        for index, x in enumerate(node.inputs[:3]):
            if not contiguous(operands[index]):
                operands[index] = self.per_row(self.copied(x, node), node.output)
        if node.output in self.wanted and not contiguous(self.wanted[node.output]):
            self.places[node.output] = self.scratch(node.output)
        self.call([node], lambda k: attend.attend(k, operands, self.destination(node.output)))

    def scan(self, node: Node) -> None:
        """A loop around the body. Each pass writes the new carries to the outputs, then back."""
        body: Graph = node.op.body
        count = len(node.inputs) - len(node.outputs)
        sequences = [self.per_row(self.place(x), node.outputs[0]) for x in node.inputs[:count]]
        for index, place in enumerate(sequences):
            if place.buffer.space is not Space.SCRATCH:
                sequences[index] = self.copy(
                    place, self.scratch(node.inputs[index], place.shape), node
                )
        self.places.update({y: self.scratch(y) for y in node.outputs})
        self.storage.loops += 1
        counter = f"i{self.storage.loops}"

        if node.op.axis == 0:
            inner = Lowering(self.storage, self.batch, self.batch.streams)
            rows = node.outputs[0].rows
            header = f"for (size_t {counter} = 0; {counter} < ticks * {rows}; {counter}++)"
            declarations: tuple[str, ...] = ("const size_t items = streams;",) * self.batch.pooled

            def item(place: Place) -> Place:
                tick, row = place.strides[:2]
                shift = f"{counter} / {rows} * streams * {tick} + {counter} % {rows} * {row}"
                return replace(place, shape=(inner.items, 1, *place.shape[2:]), shift=shift)

            carries = [inner.place(x) for x in node.inputs[count:]]
        else:
            inner = Lowering(self.storage, self.batch, self.items, self.shape(node.outputs[0])[1])
            steps = node.outputs[0].frame[0]
            header, declarations = (
                f"for (size_t {counter} = 0; {counter} < {steps}; {counter}++)",
                (),
            )
            at = f"({steps - 1} - {counter})" if node.op.reverse else counter

            def item(place: Place) -> Place:
                return replace(
                    place.picked([0, 1, *range(3, len(place.shape))]),
                    shift=f"{at} * {place.strides[2]}",
                )

            carries = [
                self.copy(self.place(first), inner.scratch(carry), node)
                for first, carry in zip(node.inputs[count:], body.inputs[count:], strict=True)
            ]
        inner.places.update(zip(body.inputs, [*map(item, sequences), *carries], strict=True))
        results = [item(self.places[y]) for y in node.outputs]
        inner.run(replace(body, outputs=body.outputs[node.op.carries :]), results)
        for result, carry in zip(results, carries, strict=True):
            inner.copy(result, carry, node)
        self.steps.append(Loop(header, declarations, tuple(inner.steps)))


@dataclass(frozen=True)
class Function:
    inputs: list[Buffer]
    steps: tuple[Step, ...]
    outputs: list[Buffer]


def lower(storage: Storage, batch: Batch, graph: Graph, into: Sequence[Tensor] = ()) -> Function:
    """The outputs go to the variables `into`, if given, else to scratch buffers."""
    lowering = Lowering(storage, batch, batch.items)
    inputs = [lowering.destination(x).buffer for x in graph.inputs]
    results = [*map(lowering.place, into)] or [*map(lowering.scratch, graph.outputs)]
    return Function(inputs, lowering.run(graph, results), [place.buffer for place in results])
