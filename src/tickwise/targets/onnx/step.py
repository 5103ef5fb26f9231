"""A graph's nodes in ONNX, for a fixed number of ticks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import helper

from tickwise.errors import Unsupported
from tickwise.ir import INDEX, Graph, Length, Node, Size, Tensor
from tickwise.ops.primitives.base import primitive_of
from tickwise.ops.primitives.history import Remember
from tickwise.ops.primitives.loops import Scan
from tickwise.ops.primitives.pointwise import Pointwise
from tickwise.stream.machine import History
from tickwise.targets.onnx import pointwise
from tickwise.targets.onnx.writer import Value, Writer


@dataclass(frozen=True)
class _Integer:
    """A value with the arithmetic that evaluating a Length needs."""

    w: Writer
    value: Value

    def apply(self, op: str, other: _Integer | int) -> _Integer:
        right = other.value if isinstance(other, _Integer) else self.w.constant(other, INDEX)
        return _Integer(self.w, pointwise.pointwise(self.w, op, [self.value, right]))

    def __add__(self, other: _Integer | int) -> _Integer:
        return self if other == 0 else self.apply("add", other)

    def __mul__(self, other: int) -> _Integer:
        return self.apply("mul", other)

    def __floordiv__(self, other: int) -> _Integer:
        return self.apply("floor_divide", other)

    def maximum(self, other: _Integer | int) -> _Integer:
        # Not `Max`, which ONNX Runtime gets wrong for some large int64 values.
        right = other.value if isinstance(other, _Integer) else other
        is_less = self.w.each("Less", self.value, right)
        return _Integer(self.w, self.w.each("Where", is_less, right, self.value))


@dataclass
class Step:
    w: Writer
    tick: Value  # the first of those that the writer computes
    end: Value  # T, or a huge number while that is unknown
    values: dict[Tensor, Value] = field(default_factory=dict)  # of variables and constants
    lengths: dict[Size, Value] = field(default_factory=dict)

    def length(self, size: Size) -> Value:
        if size not in self.lengths:
            self.lengths[size] = (
                size.at(_Integer(self.w, self.end), _Integer.maximum).value
                if isinstance(size, Length)
                else self.w.constant(size, INDEX)
            )
        return self.lengths[size]

    def frames(self, per_tick: int, start: int, count: int) -> Value:
        """The indices of `count` frames, of which the first lies `start` past this tick's."""
        offsets = self.w.constant(np.arange(start, start + count, dtype=INDEX))
        return self.w.each("Add", self.w.each("Mul", self.tick, per_tick), offsets)

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        own = dict(zip(graph.inputs, inputs, strict=True))

        def value(x: Tensor) -> Value:
            if x.values is not None:
                return self.w.weight(x.values)
            return own[x] if x in own else self.values[x]

        for node in graph.nodes:
            self.w.source = node.source
            operands = [*map(value, node.inputs)]
            own.update(zip(node.outputs, self.evaluate(node, operands), strict=True))
        return [value(y) for y in graph.outputs]

    def evaluate(self, node: Node, operands: list[Value]) -> list[Value]:
        op = primitive_of(node)
        if isinstance(op, Scan):
            return self.scan(op, node, operands)
        if isinstance(op, Remember):
            return [self.remember(History.of(node), *operands)]
        if isinstance(op, Pointwise) and pointwise.has_form(op):
            return [pointwise.pointwise(self.w, op.name, operands)]
        if (y := op.to_onnx(self.w, node, *operands)) is None:
            raise Unsupported(
                f"{node.source!r} uses `{op.name}`, which has no form in ONNX. Fix: use `export_c`."
            )
        return [y]

    def remember(self, kept: History, past: Value, new: Value) -> Value:
        w, depth = self.w, past.shape[0]
        history = w.concat([past, new], 0) if depth else new
        if kept.op.fill is not None:
            index = self.frames(kept.new.rows, -kept.op.lag - depth, history.shape[0])
            history = self.padded(history, index, kept.op)
        if depth:
            self.values[kept.past] = w.slice(history, 0, new.shape[0], depth)
        return history

    def padded(self, history: Value, index: Value, edges: Remember) -> Value:
        w, count = self.w, history.shape[0]
        last = w.each("Sub", self.length(edges.frames), 1)
        before, after = w.each("Less", index, 0), w.each("Greater", index, last)
        if isinstance(edges.fill, float):
            outside = w.reshape(w.each("Or", before, after), (-1, *[1] * (len(history.shape) - 1)))
            return w.each("Where", outside, edges.fill, history)
        to_edge = w.each(
            "Sub", w.each("Where", before, 0, w.each("Where", after, last, index)), index
        )
        own = w.constant(np.arange(count, dtype=INDEX))
        source = w.each("Add", own, w.each("Mul", to_edge, 2 if edges.fill == "reflect" else 1))
        held = w.each("And", w.each("GreaterOrEqual", source, 0), w.each("Less", source, count))
        return w.gather(history, 0, w.each("Where", held, source, own))

    def scan(self, op: Scan, node: Node, operands: list[Value]) -> list[Value]:
        w, over_time = self.w, op.axis == 0
        sequences, carries, captured = op.split(operands if over_time else w.same_rows(operands))
        sequences = [
            w.reshape(x, (x.shape[0], 1, *x.shape[1:])) if over_time else w.move_axis(x, 1, 0)
            for x in sequences
        ]
        carries, stacked = self.loop(op, sequences, carries, captured)
        if not over_time:
            return [w.move_axis(y, 0, 1) for y in stacked]
        self.values.update(zip(op.split(node.inputs)[1], carries, strict=True))
        return [w.reshape(y, (-1, *y.shape[2:])) for y in stacked]

    def loop(
        self, op: Scan, sequences: list[Value], carries: list[Value], captured: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """The last value of each carry, and all values of each output."""
        w, (passes, rows, *_), count = self.w, sequences[0].shape, len(carries)

        def run_body(writer: Writer, inputs: list[Value]) -> list[Value]:
            results = replace(self, w=writer).run(op.body, [*inputs, *captured])
            return [writer.expand(y, (rows, *y.shape[1:])) for y in results]

        if passes == 1:
            results = run_body(w, [*(w.reshape(x, x.shape[1:]) for x in sequences), *carries])
            return results[:count], [w.reshape(y, (1, *y.shape)) for y in results[count:]]
        inner = w.subgraph()
        before = [inner.fresh(x.shape, x.dtype) for x in carries]
        items = [inner.fresh(x.shape[1:], x.dtype) for x in sequences]
        results = run_body(inner, [*items, *before])
        outputs = [inner.op("Identity", [y], y.shape).info() for y in results]
        last = [w.fresh(x.shape, x.dtype) for x in carries]
        stacked = [w.fresh((passes, *y.shape), y.dtype) for y in results[count:]]
        w.add(
            "Scan",
            [*carries, *sequences],
            [*last, *stacked],
            body=helper.make_graph(
                inner.nodes, "body", [x.info() for x in before + items], outputs
            ),
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(op.reverse)] * len(sequences),
            scan_output_directions=[int(op.reverse)] * len(stacked),
        )
        return last, stacked
