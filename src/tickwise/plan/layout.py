"""Gives every tensor a place, and turns each group into a call that has no kernel yet.

Views cost nothing, and producers write straight into the ring, concatenation or output that
needs their result. A copy is made only where strides cannot express that.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tickwise.ir import FLOAT, INDEX, Kind, Node, Role, Tensor, constant
from tickwise.ir.storage import Values
from tickwise.ops.primitives import loops
from tickwise.ops.primitives.history import Remember, Taps
from tickwise.ops.primitives.products import Dense
from tickwise.ops.primitives.replicas import ReplicaIndex, Replicas
from tickwise.ops.primitives.tables import Put
from tickwise.ops.primitives.views import Concat, Contiguous, Expand, Reshape, Slide, Transpose
from tickwise.plan.fuse import Fused, Group
from tickwise.plan.places import Buffer, Counter, Place, Space
from tickwise.plan.schedule import Call, Function, Loop, Mend, Schedule, State, Statement, Tail
from tickwise.plan.target import Batch, Target
from tickwise.stream.machine import History, Machine

_CURSOR = np.dtype([("base", np.uintp), ("head", np.uintp)])
_NARROW_FRAME = 4  # below this, a producer is better off with vectors along time, and a copy


def lay_out(machine: Machine, step: Fused, setup: Fused, adjust: Fused, target: Target) -> Schedule:
    kept = _Kept(target.batch, machine.replicas, _tied(machine))
    stepping = _Layout(kept, target.batch.items, machine.replicas)
    inputs = tuple(stepping.destination(x).buffer for x in machine.step.inputs)
    outputs = [(y, stepping.scratch(y)) for y in machine.outputs]
    new_values = machine.step.outputs[len(outputs) :]
    stepping.run(step, outputs, zip(new_values, map(stepping.place, machine.updated), strict=True))
    starts = _storing(kept, setup, machine.others), _storing(kept, adjust, machine.settings)
    waits = machine.timing.tick > 1
    queues = (Buffer(Space.STATE, x.dtype, x.rows * x.frame_size * waits) for x in machine.inputs)
    held = {x: buffer for x, buffer in kept.buffers.items() if x.kind is Kind.VARIABLE}
    return Schedule(
        machine,
        target,
        Function(inputs, tuple(stepping.statements), tuple(y.buffer for _, y in outputs)),
        *starts,
        State(tuple(queues), held, {held[each.past]: each for each in machine.histories}),
        flushes_denormals=not _has_denormal_literal(machine),
    )


def _storing(kept: _Kept, fused: Fused, variables: Sequence[Tensor]) -> Function:
    """From the fixed inputs to these variables."""
    layout = _Layout(kept, 1, kept.replicas)
    fixed = tuple(layout.destination(x).buffer for x in fused.graph.inputs)
    places = map(layout.place, variables)
    layout.run(fused, [*zip(fused.graph.outputs, places, strict=True)], (), "first state")
    return Function(fixed, tuple(layout.statements), ())


def _has_denormal_literal(machine: Machine) -> bool:
    """An epsilon that small must not be flushed to zero."""
    nodes = (*machine.step.walk(), *machine.setup.walk())
    literals = (x.scalar for node in nodes for x in node.inputs if x.dtype == FLOAT)
    return any(value and abs(value) < np.finfo(FLOAT).tiny for value in literals)


def _tied(machine: Machine) -> set[Values]:
    nodes = (*machine.step.walk(), *machine.setup.walk())
    uses = collections.Counter(x.values for node in nodes for x in node.inputs)
    matrices = (node.inputs[1] for node in nodes if node.op == Dense(groups=1))
    return {x.held for x in matrices if uses[x.values] > 1}


@dataclass
class _Kept:
    """The buffers of constants and variables, which all graphs of a machine share."""

    batch: Batch
    replicas: int
    tied: set[Values]
    buffers: dict[Tensor, Buffer] = field(default_factory=dict)

    def place(self, x: Tensor) -> Place:
        rows = 1 if x.kind is Kind.CONSTANT else self.replicas
        if x not in self.buffers:
            self.buffers[x] = (
                Buffer.of_constant(x, tied=x.held in self.tied)
                if x.kind is Kind.CONSTANT
                else Buffer(Space.STATE, x.dtype, rows * x.frame_size, x, pooled=self.batch.pooled)
            )
        place = Place.dense(self.buffers[x], (1, rows, *x.frame))
        if (scalar := x.scalar) is not None:
            return replace(place, strides=(0,) * len(place.shape), literal=scalar)
        return place

    def ring(self, history: History) -> Buffer:
        batch, past, x = self.batch, history.past, history.new
        if past not in self.buffers:
            self.buffers[past] = Buffer(
                Space.RING,
                x.dtype,
                (past.rows + batch.ticks * x.rows) * x.frame_size,
                pooled=batch.pooled,
                frame=x.frame_size,
                is_mended_late=isinstance(history.op.fill, str),
                cursor=Buffer(Space.SCRATCH, _CURSOR, batch.items) if batch.pooled else None,
            )
        return self.buffers[past]


class _Layout:
    """Of one graph. Its static tensors stand for `rows` replicas, or frames of an outer graph."""

    def __init__(self, kept: _Kept, items: int, rows: int) -> None:
        self.kept, self.items, self.rows = kept, items, rows
        self.places: dict[Tensor, Place] = {}
        self.wanted: dict[Tensor, Place] = {}
        self.statements: list[Statement] = []

    def shape(self, x: Tensor) -> tuple[int, ...]:
        return (self.items, self.rows if x.frames is None else x.rows, *x.frame)

    def scratch(self, x: Tensor, shape: Sequence[int] | None = None) -> Place:
        return Place.scratch(x.dtype, shape or self.shape(x), x)

    def place(self, x: Tensor) -> Place:
        if x not in self.places:
            self.places[x] = self.kept.place(x).broadcast(self.shape(x))
        return self.places[x]

    def destination(self, y: Tensor) -> Place:
        if y not in self.places:
            self.places[y] = self.wanted.get(y) or self.scratch(y)
        return self.places[y]

    def operands(self, node: Node) -> tuple[Place, ...]:
        """Each with as many rows as the result."""
        rows = self.shape(node.outputs[0])[:2]
        return tuple(self.place(x).broadcast((*rows, *x.frame)) for x in node.inputs)

    def copy(self, source: Place, destination: Place, layer: str) -> Place:
        source = source.broadcast(destination.shape)
        if not source.holds_same(destination):
            self.statements.append(Call.copy(source, destination, layer))
        return destination

    def copied(self, x: Tensor, layer: str) -> Place:
        return self.copy(self.place(x), self.scratch(x), layer)

    def run(
        self,
        fused: Fused,
        results: Sequence[tuple[Tensor, Place]],
        updates: Iterable[tuple[Tensor, Place]],
        layer: str = "output",
    ) -> None:
        """Store each result. Only then store the updates, whose places the graph may also read."""
        updates, stored = list(updates), dict(results)
        pending = {y: self.scratch(y) for y, _ in updates if y not in stored}
        for y, place in (*results, *pending.items()):
            self.wanted.setdefault(y, place)
        for node in reversed(fused.graph.nodes):
            self.pass_wishes_back(node)
        for group in fused.groups:
            self.add(group)
        sources = {y: node.source for node in fused.graph.nodes for y in node.outputs}
        for y, place in (*results, *pending.items()):
            self.copy(self.place(y), place, sources.get(y, layer))
        for y, place in updates:
            self.copy(pending.get(y) or stored[y], place, sources.get(y, layer))

    def pass_wishes_back(self, node: Node) -> None:
        if isinstance(node.op, Remember):
            if node.inputs[1].frame_size >= _NARROW_FRAME:
                self.wanted.setdefault(node.inputs[1], self.newest_frames(node))
        elif isinstance(node.op, Concat):
            self.wanted.setdefault(node.output, self.scratch(node.output))
            for x, part in self.parts(node, node.op.axis):
                if part.is_lanes(len(part.shape) - 1):
                    self.wanted.setdefault(x, part)
        elif isinstance(node.op, Reshape) and node.output in self.wanted:
            place = self.wanted[node.output].reshaped(self.shape(node.inputs[0]))
            if place is not None and not any(map(place.wraps, range(2, len(place.shape)))):
                self.wanted.setdefault(node.inputs[0], place)

    def history(self, node: Node) -> Place:
        x = node.inputs[1]
        place = Place.dense(self.kept.ring(History.of(node)), self.shape(node.output))
        return replace(place, strides=(x.rows * x.frame_size, *place.strides[1:]))

    def newest_frames(self, node: Node) -> Place:
        return self.history(node).narrowed(1, node.inputs[0].rows, node.inputs[1].rows)

    def parts(self, node: Node, axis: int) -> list[tuple[Tensor, Place]]:
        start, parts = 0, []
        for x in node.inputs:
            parts.append((x, self.wanted[node.output].narrowed(axis + 1, start, x.frame[axis - 1])))
            start += x.frame[axis - 1]
        return parts

    def add(self, group: Group) -> None:
        if (node := group.head) is None:
            self.statements.append(Call(None, (), self.tail(group)))
            return
        layer, y = node.source, node.outputs[0]
        match node.op:
            case op if op.role is Role.VIEW:
                self.places[y] = self.view(node)
            case Contiguous():
                x = self.place(node.inputs[0])
                is_fit = x.is_lanes(len(x.shape) - 1)
                self.places[y] = x if is_fit else self.copied(node.inputs[0], layer)
            case ReplicaIndex():
                numbers = self.kept.place(constant(np.arange(self.rows, dtype=INDEX)))
                self.places[y] = numbers.picked([0, 2])
            case Concat(axis):
                self.destination(y)
                for part, place in self.parts(node, axis):
                    self.copy(self.place(part), place, layer)
            case Remember(fill):
                self.copy(self.place(node.inputs[1]), self.newest_frames(node), layer)
                self.places[y] = self.history(node)
                if fill is not None:
                    self.statements.append(Mend(self.places[y].buffer))
            case loops.Scan() as op:
                self.scan(op, node, group)
            case loops.Loop():
                self.loop(node, group)
            case Put():  # it changes its table, so it gets a copy; `drop_copies` may save that
                table, *others = self.operands(node)
                self.places[y] = table = self.copy(table, self.scratch(y), layer)
                self.statements.append(Call(node, (table, *others), Tail((), {}, [(y, table)])))
            case _:
                self.statements.append(Call(node, self.operands(node), self.tail(group)))

    def view(self, node: Node) -> Place:
        (source,), shape = node.inputs, self.shape(node.output)
        x = self.place(source)
        match node.op:
            case Transpose(order):
                return x.picked([0, *(axis + 1 for axis in order)])
            case Expand():
                return x.broadcast(shape)
            case Slide(axis, window):
                return x.windows(axis + 1, window, shape[axis + 1])
            case Taps(window):
                taps = x.windows(1, window, shape[1])
                return taps if taps.shape == shape else taps.without(2)
            case Replicas():
                return x.picked([0, None, *range(1, len(x.shape))]).broadcast(shape)
            case Reshape():
                if x.reshaped(shape) is None:
                    wanted = self.wanted.get(source)
                    fits = wanted is not None and wanted.reshaped(shape) is not None
                    x = self.copy(
                        x, self.wanted[source] if fits else self.scratch(source), node.source
                    )
                place = x.reshaped(shape)
                assert place is not None
                return place
        raise NotImplementedError(f"the strides of the view `{node.op.name}`")

    def tail(self, group: Group) -> Tail:
        shape = self.shape(group.nodes[0].output)
        own = {node.output for node in group.nodes}

        def fitted(place: Place, y: Tensor) -> Place:
            renamed = place.broadcast(self.shape(y)).reshaped(shape)
            assert renamed is not None
            return renamed

        loads, has_lanes = {}, group.head is not None and len(shape) > 2
        for node in group.tail:
            for x in (x for x in node.inputs if x not in own):
                loads[node, x] = fitted(self.place(x), node.output)
                if has_lanes and loads[node, x].wraps(len(shape) - 1):
                    loads[node, x] = fitted(self.copied(x, node.source), node.output)
        # Tensors that differ only by axes of size 1 are stored once, where one of them is wanted.
        twins: dict[Tensor, list[Tensor]] = {}
        origin: dict[Tensor, Tensor] = {}
        for node in group.nodes:
            is_rename = isinstance(node.op, Reshape) and node.inputs[0] in own
            origin[node.output] = origin[node.inputs[0]] if is_rename else node.output
            if node.output in group.escaping:
                twins.setdefault(origin[node.output], []).append(node.output)
        stores = []
        for value, tensors in twins.items():
            chosen = next((y for y in tensors if y in self.wanted), tensors[0])
            stores.append((value, fitted(self.destination(chosen), chosen)))
            for y in tensors:
                self.places[y] = self.places[chosen].reshaped(self.shape(y)) or self.places[y]
        return Tail(group.tail, loads, stores)

    def scan(self, op: loops.Scan, node: Node, group: Group) -> None:
        """Loops around the body, whose places shift from pass to pass."""
        assert group.body is not None
        batch, body, layer = self.kept.batch, group.body.graph, node.source
        sequences, firsts, captured = op.split(self.operands(node))
        for at, place in enumerate(sequences):
            if place.buffer.space is not Space.SCRATCH:
                sequences[at] = self.copy(place, self.scratch(node.inputs[at], place.shape), layer)
        self.places.update({y: self.scratch(y) for y in group.escaping})
        shape = self.shape(node.outputs[0])
        if op.axis == 0:
            inner = _Layout(self.kept, batch.streams, 1)
            nest = [(Counter("tick", over_streams=batch.pooled), 0), (Counter("frame"), 1)]
            carries, captured = ([*map(inner.place, own)] for own in op.split(node.inputs)[1:])
        else:
            inner, nest = _Layout(self.kept, self.items, shape[1]), [(Counter("pass"), 2)]
            pairs = zip(firsts, op.split(body.inputs)[1], strict=True)
            carries = [self.copy(first, inner.scratch(x), layer) for first, x in pairs]
        nest = [(each, axis) for each, axis in nest if (shape[axis] if axis else batch.ticks) > 1]

        def item(x: Place) -> Place:
            shifts = ((counter, x.strides[axis]) for counter, axis in nest if x.strides[axis])
            x = replace(x, shifts=(*x.shifts, *shifts))
            return x.without(2) if op.axis else replace(x, shape=(inner.items, 1, *x.shape[2:]))

        inner.places.update(
            zip(body.inputs, [*map(item, sequences), *carries, *captured], strict=True)
        )
        results = zip(
            body.outputs[op.carries :], (item(self.places[y]) for y in group.escaping), strict=True
        )
        inner.run(group.body, [*results], zip(body.outputs, carries, strict=False), layer)
        statements = inner.statements
        for counter, axis in reversed(nest):
            trips = shape[axis] if axis else None
            statements = [Loop(counter, trips or "ticks", tuple(statements), layer, op.reverse)]
        self.statements += statements

    def loop(self, node: Node, group: Group) -> None:
        assert group.body is not None
        body, layer = group.body.graph, node.source
        count, *operands = map(self.place, node.inputs)
        pairs = zip(operands, node.outputs, strict=False)
        carries = [self.copy(first, self.scratch(y), layer) for first, y in pairs]
        self.places.update(zip(node.outputs, carries, strict=True))
        inner = _Layout(self.kept, self.items, self.rows)
        inner.places.update(zip(body.inputs, [*carries, *operands[len(carries) :]], strict=True))
        inner.run(group.body, (), zip(body.outputs, carries, strict=True), layer)
        if count.literal == 1:
            self.statements += inner.statements
        elif count.literal is None or count.literal > 1:
            trips = count.literal or count
            self.statements.append(Loop(Counter("trip"), trips, tuple(inner.statements), layer))
