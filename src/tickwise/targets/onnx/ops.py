"""Each primitive without state in ONNX. Axis 0 may hold the frames of any number of ticks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tickwise.ir import INDEX, Node
from tickwise.ops import primitives
from tickwise.ops.composites.elementwise.pointwise import CAST
from tickwise.targets.onnx.writer import Value, Writer


def _dense(w: Writer, node: Node, x: Value) -> Value:
    _, weight, bias = node.inputs
    assert weight.value is not None and bias.value is not None
    groups, (outputs, *taps, channels) = node.attrs["groups"], weight.frame
    matrices = weight.value.reshape(groups, outputs // groups, -1).swapaxes(1, 2)
    depth = matrices.shape[1]
    if groups == 1:
        y = w.matmul(w.reshape(x, (-1, depth)), w.constant(matrices[0]))
    else:
        grouped = w.move_axis(w.reshape(x, (-1, math.prod(taps), groups, channels)), 2, 0)
        y = w.matmul(w.reshape(grouped, (groups, -1, depth)), w.constant(matrices))
        y = w.reshape(w.move_axis(y, 0, 1), (-1, outputs))
    return w.reshape(w.each("Add", y, w.constant(bias.value[0])), (-1, *node.output.frame))


def _reduce(w: Writer, node: Node, *factors: Value) -> Value:
    x, axes = functools.reduce(functools.partial(w.each, "Mul"), factors), node.attrs["axes"]
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    y = w.op(f"Reduce{node.attrs['how'].title()}", [w.widened(x), axes], shape, keepdims=0)
    return w.cast(y, x.dtype)


def _take(w: Writer, _node: Node, table: Value, index: Value) -> Value:
    (rows, entries, *rest), index = table.shape, w.cast(index, INDEX)
    found = w.each("And", w.each("GreaterOrEqual", index, 0), w.each("Less", index, entries))
    starts = entries * np.arange(rows, dtype=INDEX).reshape(-1, *[1] * (len(index.shape) - 1))
    at = w.each("Add", w.each("Where", found, index, 0), w.constant(starts))
    taken = w.gather(w.reshape(table, (-1, *rest)), 0, at)
    missing = math.nan if table.dtype.kind == "f" else 0
    return w.each("Where", w.reshape(found, (*found.shape, *[1] * len(rest))), taken, missing)


def _attend(
    w: Writer, _node: Node, query: Value, keys: Value, values: Value, first: Value, stop: Value
) -> Value:
    taps = w.constant(np.arange(keys.shape[1], dtype=INDEX))
    first, stop = (w.reshape(x, (-1, 1, 1, 1)) for x in (first, stop))
    seen = w.each("And", w.each("GreaterOrEqual", taps, first), w.each("Less", taps, stop))
    scores = w.each("Where", seen, w.matmul(query, w.move_axis(keys, 1, 3)), -math.inf)
    values = w.each("Where", w.move_axis(seen, 3, 2), w.move_axis(values, 1, 2), 0)
    return w.matmul(w.op("Softmax", [scores], scores.shape, axis=-1), values)


def _slide(w: Writer, node: Node, x: Value) -> Value:
    axis = node.attrs["axis"]
    return w.windows(x, axis, node.attrs["window"], node.output.frame[axis - 1])


FORMS: dict[str, Callable[..., Value]] = {
    CAST: lambda w, node, x: w.cast(x, node.output.dtype),
    primitives.RESHAPE: lambda w, node, x: w.reshape(x, (-1, *node.output.frame)),
    primitives.TRANSPOSE: lambda w, node, x: w.transpose(x, node.attrs["order"]),
    primitives.EXPAND: lambda w, node, x: w.expand(x, (x.shape[0], *node.output.frame)),
    primitives.SLIDE: _slide,
    primitives.CONCAT: lambda w, node, *parts: w.concat(w.same_rows(parts), node.attrs["axis"]),
    primitives.DENSE: _dense,
    primitives.REDUCE: _reduce,
    primitives.TAKE: _take,
    primitives.ATTEND: _attend,
}
