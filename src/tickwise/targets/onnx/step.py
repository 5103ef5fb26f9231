"""A graph's nodes in ONNX, for a fixed number of ticks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import helper

from tickwise.errors import Unsupported
from tickwise.ir import INDEX, Graph, Length, Node, Size, Tensor
from tickwise.ops import primitives
from tickwise.stream.streamify import Edges
from tickwise.targets.onnx import pointwise
from tickwise.targets.onnx.ops import FORMS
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
    ticks: int
    tick: Value  # the first of them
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
            if x.value is not None and x not in self.values:
                self.values[x] = self.w.constant(x.value)
            return own[x] if x in own else self.values[x]

        for node in graph.nodes:
            self.w.source = node.source
            # A product lays its weights out itself.
            operands = [*map(value, node.inputs[: 1 if node.op == primitives.DENSE else None])]
            own.update(zip(node.outputs, self.evaluate(node, operands), strict=True))
        return [value(y) for y in graph.outputs]

    def evaluate(self, node: Node, operands: list[Value]) -> list[Value]:
        if node.op == primitives.SCAN:
            return self.scan(node, operands)
        w, y = self.w, node.output
        if node.op == primitives.REMEMBER:
            return [self.remember(node, *operands)]
        if node.op == primitives.TAPS:
            taps = w.windows(operands[0], 0, node.attrs["window"], y.rows * self.ticks)
            return [w.reshape(taps, (-1, *y.frame))]
        if node.op == primitives.EXPAND and y.frames is not None:
            return [w.expand(operands[0], (y.rows * self.ticks, *y.frame))]
        if node.op in FORMS:
            return [FORMS[node.op](w, node, *operands)]
        if pointwise.has_form(node.op):
            return [pointwise.pointwise(w, node.op, operands)]
        raise Unsupported(
            f"{node.source!r} uses `{node.op}`, which has no form in ONNX. Fix: use `export_c`."
        )

    def remember(self, node: Node, past: Value, new: Value) -> Value:
        w, depth = self.w, past.shape[0]
        edges: Edges = node.attrs["edges"]
        history = w.concat([past, new], 0) if depth else new
        if edges.fill is not None:
            index = self.frames(node.inputs[1].rows, -edges.delay - depth, history.shape[0])
            history = self.padded(history, index, edges)
        if depth:
            self.values[node.inputs[0]] = w.slice(history, 0, new.shape[0], depth)
        return history

    def padded(self, history: Value, index: Value, edges: Edges) -> Value:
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

    def scan(self, node: Node, operands: list[Value]) -> list[Value]:
        w, count, over_time = self.w, len(operands) - len(node.outputs), node.attrs["axis"] == 0
        operands = operands if over_time else w.same_rows(operands)
        sequences = [
            w.reshape(x, (x.shape[0], 1, *x.shape[1:])) if over_time else w.move_axis(x, 1, 0)
            for x in operands[:count]
        ]
        carries, stacked = self.loop(node, sequences, operands[count:])
        if not over_time:
            return [w.move_axis(y, 0, 1) for y in stacked]
        self.values.update(zip(node.inputs[count:], carries, strict=True))
        return [w.reshape(y, (-1, *y.shape[2:])) for y in stacked]

    def loop(
        self, node: Node, sequences: list[Value], carries: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """The last value of each carry, and all of its values."""
        w, steps, body = self.w, sequences[0].shape[0], node.attrs["body"]
        if steps == 1:
            results = self.run(body, [*(w.reshape(x, x.shape[1:]) for x in sequences), *carries])
            results = [w.expand(y, x.shape) for y, x in zip(results, carries, strict=True)]
            return results, [w.reshape(y, (1, *y.shape)) for y in results]
        inner = w.subgraph()
        before = [inner.fresh(x.shape, x.dtype) for x in carries]
        items = [inner.fresh(x.shape[1:], x.dtype) for x in sequences]
        results = replace(self, w=inner).run(body, [*items, *before])
        results = [inner.expand(y, x.shape) for y, x in zip(results, carries, strict=True)]
        outputs = [inner.op("Identity", [y], y.shape).info() for y in 2 * results]
        last = [w.fresh(x.shape, x.dtype) for x in carries]
        stacked = [w.fresh((steps, *x.shape), x.dtype) for x in carries]
        w.add(
            "Scan",
            [*carries, *sequences],
            [*last, *stacked],
            body=helper.make_graph(
                inner.nodes, "body", [x.info() for x in before + items], outputs
            ),
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(node.attrs["reverse"])] * len(sequences),
            scan_output_directions=[int(node.attrs["reverse"])] * len(carries),
        )
        return last, stacked
