"""Reverse-mode gradients. The rules are the primitives' own, so a composite needs none."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np

from tickwise.ir import Node, Tensor
from tickwise.ops import primitives
from tickwise.ops.array import Array, from_order, lift
from tickwise.ops.builder import Builder
from tickwise.ops.composites.elementwise import pointwise
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.composites.indexing.scatter import put
from tickwise.ops.composites.indexing.shapes import expand, narrow
from tickwise.ops.composites.products.contraction import sum_of_products
from tickwise.ops.composites.products.reductions import reduce
from tickwise.ops.composites.sliding.windows import filled, pad_axis
from tickwise.ops.primitives.base import primitive_of
from tickwise.ops.primitives.views import Reshape


def summed_to(g: Array, x: Array) -> Array:
    """Undo the broadcasting of `x`."""
    return reduce("sum", [g], [axis for axis, size in enumerate(g.shape) if size != x.shape[axis]])


# What a primitive's `gradient` is written with: every pointwise op, and these.
_OTHERS = (expand, filled, lift, narrow, pad_axis, put, reduce, sum_of_products, summed_to, take)
_COMPOSITES = SimpleNamespace(**vars(pointwise) | {each.__name__: each for each in _OTHERS})


def _physical_order(x: Array) -> list[int]:
    return [number - 1 for group in x.axes for number in group]


def _replay(nodes: Sequence[Node], values: dict[Tensor, Tensor]) -> None:
    """Add the nodes to the current graph, which shares those that it has already."""
    for node in nodes:
        inputs, y = [values.get(x, x) for x in node.inputs], node.output
        if isinstance(node.op, Reshape):
            values[y] = primitives.reshape(inputs[0], y.frame)
        else:
            values[y] = primitives.framewise(primitive_of(node), inputs, y.frame, y.dtype)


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
        rule = primitive_of(node).gradient
        for position, x in enumerate(node.inputs):
            if x in active and (part := rule(_COMPOSITES, position, g, y, *xs)) is not None:
                gradients[x] = gradients[x] + part if x in gradients else part
    if leaf.tensor not in gradients:
        return filled(leaf.shape, 0, leaf.dtype)
    return gradients[leaf.tensor].permute(_physical_order(leaf)).reshape(leaf.shape)
