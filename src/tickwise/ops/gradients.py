"""Reverse-mode gradients. Only primitives have rules, so every composite has its gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import Node, Tensor
from tickwise.ops import primitives, routines
from tickwise.ops.array import Array, from_order, lift, static
from tickwise.ops.builder import Builder
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.composites.indexing.shapes import expand, narrow
from tickwise.ops.composites.products.contraction import sum_of_products
from tickwise.ops.composites.products.reductions import reduce
from tickwise.ops.composites.sliding.windows import filled, pad_axis


def _share(g: Array, wins: Array, ties: Array) -> Array:
    return p.where(wins, g, p.where(ties, g * 0.5, 0))


# From the output's gradient, the output and the operands; one rule for each operand.
_POINTWISE: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda g, *_: g, lambda g, *_: g),
    "sub": (lambda g, *_: g, lambda g, *_: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "neg": (lambda g, *_: -g,),
    "abs": (lambda g, y, x: p.where(x > 0, g, p.where(x < 0, -g, 0)),),
    "maximum": (
        lambda g, y, a, b: _share(g, a > b, p.eq(a, b)),
        lambda g, y, a, b: _share(g, b > a, p.eq(a, b)),
    ),
    "at_least": (lambda g, y, x, low: p.where(x >= low, g, 0), None),
    "at_most": (lambda g, y, x, high: p.where(x <= high, g, 0), None),
    "sqrt": (lambda g, y, x: g / (y + y),),
    "exp": (lambda g, y, x: g * y,),
    "log": (lambda g, y, x: g / x,),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "erf": (lambda g, y, x: g * p.exp(-(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": (lambda g, y, x: g * p.cos(x),),
    "cos": (lambda g, y, x: -g * p.sin(x),),
    "pow": (
        lambda g, y, a, b: p.where(p.eq(b, 0), 0, g * b * p.general_pow(a, b - 1)),
        lambda g, y, a, b: p.where(p.eq(a, 0), 0, g * y * p.log(a)),
    ),
    "fmod": (lambda g, *_: g, lambda g, y, a, b: -g * p.trunc(a / b)),
    routines.ROUND_TO_HALF: (lambda g, *_: g,),
    "floor": (None,),
    "ceil": (None,),
    "trunc": (None,),
    p.WHERE: (
        None,
        lambda g, y, mask, *_: p.where(mask, g, 0),
        lambda g, y, mask, *_: p.where(mask, 0, g),
    ),
    p.CAST: (lambda g, y, x: p.cast(g, x.dtype),),
}


def _broadcast_axes(shape: Sequence[Any], x: Array) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != x.shape[axis]]


def _summed_to(g: Array, x: Array) -> Array:
    return reduce("sum", [g], _broadcast_axes(g.shape, x))


def _of_reduce(node: Node, position: int, g: Array, y: Array, *xs: Array) -> Array:
    axes, x = [axis - 1 for axis in node.attrs["axes"]], xs[position]
    for axis in axes:
        g, y = g.unsqueeze(axis), y.unsqueeze(axis)
    if node.attrs["how"] != "sum":
        winners = p.cast(p.eq(x, y), g.dtype)
        return p.mul(winners, g / reduce("sum", [winners], axes))
    if len(xs) == 2:
        full = np.broadcast_shapes(*(tensor.frame for tensor in node.inputs))
        g = sum_of_products(g, xs[1 - position], _broadcast_axes(full, x))
    return expand(g, x.shape)


def _of_slide(node: Node, _position: int, g: Array, _y: Array, x: Array) -> Array:
    axis, window = node.attrs["axis"] - 1, node.attrs["window"]
    count, size = static([g.shape[axis], x.shape[axis]])
    if window.size == window.stride == 1:
        return pad_axis(g.squeeze(axis + 1), axis, window.start, size - count - window.start, 0.0)
    starts = window.start + window.stride * np.arange(count)[:, None]
    index = lift(starts + window.dilation * np.arange(window.size))
    return routines.put(filled(x.shape, 0, x.dtype), axis, index, g, "sum")


def _of_concat(node: Node, position: int, g: Array, _y: Array, *xs: Array) -> Array:
    axis = node.attrs["axis"] - 1
    sizes = static([x.shape[axis] for x in xs])
    return narrow(g, axis, sum(sizes[:position]), sizes[position])


def _of_put(
    node: Node, position: int, g: Array, y: Array, x: Array, index: Array, values: Array
) -> Array:
    how, (entries,) = node.attrs["how"], static(x.shape[:1])

    def taken(table: Array) -> Array:
        found = p.logical_and(index >= 0, index < entries)
        return p.where(found.reshape([*index.shape, *[1] * (x.rank - 1)]), take(table, 0, index), 0)

    if how == "sum":
        return taken(g) if position else g
    if how == "set":
        if not position:
            return routines.put(g, 0, index, filled(values.shape, 0, g.dtype))
        order = lift(np.arange(index.tensor.frame_size).reshape(static(index.shape)))
        last = take(routines.put(filled([entries], -1, order.dtype), 0, index, order), 0, index)
        return p.where(p.eq(last, order).reshape([*index.shape, *[1] * (x.rank - 1)]), taken(g), 0)
    old, new = p.cast(p.eq(x, y), g.dtype), p.cast(p.eq(values, taken(y)), g.dtype)
    share = g / routines.put(old, 0, index, new, "sum")
    return p.mul(new, taken(share)) if position else p.mul(old, share)


# From the node, the operand's position, and then as above.
_RULES: dict[str, Callable[..., Array]] = {
    primitives.RESHAPE: lambda node, _, g, y, x: g.reshape(x.shape),
    primitives.TRANSPOSE: lambda node, _, g, y, x: g.permute(
        np.argsort(node.attrs["order"][1:]).tolist()
    ),
    primitives.EXPAND: lambda node, _, g, y, x: _summed_to(g, x),
    primitives.SLIDE: _of_slide,
    primitives.CONCAT: _of_concat,
    primitives.REDUCE: _of_reduce,
    primitives.TAKE: lambda node, _, g, y, x, index: routines.put(
        filled(x.shape, 0, x.dtype), 0, index, g, "sum"
    ),
    routines.PUT: _of_put,
    routines.CONTIGUOUS: lambda node, _, g, y, x: g,
}


def _through(node: Node, position: int, g: Array, y: Array, xs: Sequence[Array]) -> Array | None:
    if node.op not in _RULES and node.op not in _POINTWISE:
        raise unsupported(f"uses the primitive `{node.op}`, which has no gradient", "detach it")
    if node.op in _RULES:
        return _RULES[node.op](node, position, g, y, *xs)
    rule = _POINTWISE[node.op][position]
    return None if rule is None else _summed_to(rule(g, y, *xs), xs[position])


def _physical_order(x: Array) -> list[int]:
    return [number - 1 for group in x.axes for number in group]


def _replay(nodes: Sequence[Node], values: dict[Tensor, Tensor]) -> None:
    """Add the nodes to the current graph, which shares those that it has already."""
    for node in nodes:
        inputs, y = [values.get(x, x) for x in node.inputs], node.output
        if node.op == primitives.RESHAPE:
            values[y] = primitives.reshape(inputs[0], y.frame)
        else:
            values[y] = primitives.framewise(node.op, inputs, y.frame, y.dtype, **node.attrs)


def pull_back(
    function: Callable[..., Array], operands: Sequence[Array], seed: Array, wanted: int
) -> Array:
    """The gradient of operand number `wanted`, given that of the result. All arrays are static."""
    # Traced apart, on stand-ins: real operands may be constants, or views of one another.
    with Builder().active() as traced:
        leaves = [Array(Tensor(None, x.tensor.frame, x.dtype), x.axes) for x in operands]
        result = function(*leaves)
    values = {leaf.tensor: x.tensor for leaf, x in zip(leaves, operands, strict=True)}
    _replay(traced.nodes, values)
    leaf = leaves[wanted]
    active = {leaf.tensor}
    for node in traced.nodes:
        if node.output.dtype.kind == "f" and active.intersection(node.inputs):
            active.add(node.output)

    order = _physical_order(result)
    split = seed.reshape([result.tensor.frame[axis] for axis in order])
    gradients = {result.tensor: split.permute(np.argsort(order).tolist())}
    for node in reversed(traced.nodes):
        if (g := gradients.get(node.output)) is None:
            continue
        y, *xs = (from_order(values.get(x, x), None) for x in (node.output, *node.inputs))
        for position, x in enumerate(node.inputs):
            if x in active and (part := _through(node, position, g, y, xs)) is not None:
                gradients[x] = gradients[x] + part if x in gradients else part
    if leaf.tensor not in gradients:
        return filled(leaf.shape, 0, leaf.dtype)
    return gradients[leaf.tensor].permute(_physical_order(leaf)).reshape(leaf.shape)
