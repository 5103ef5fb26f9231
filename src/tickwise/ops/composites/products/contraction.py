"""Sums of products of two tensors that are both known only at run time."""

import math
from collections.abc import Sequence

from tickwise.ir import FLOAT
from tickwise.ops import primitives
from tickwise.ops.array import Array, from_order, static
from tickwise.ops.composites.products.reductions import reduce

_LANES = 16
_MOVE_COST = 2  # of transposing one element, in vector multiply-adds


def _own_axes(x: Array, other: Array, summed: Sequence[int]) -> list[int]:
    """The kept axes along which only `x` varies, in its memory order."""
    own = [a for a in range(x.rank) if x.axes[a] and not other.axes[a] and a not in summed]
    return sorted(own, key=lambda axis: x.axes[axis])


def _cost(rows: Array, lanes: Array, summed: Sequence[int]) -> float:
    """With the outputs that belong to `lanes` alone lying across the vectors."""
    columns = _own_axes(lanes, rows, summed)
    width = math.prod(static(lanes.shape)[axis] for axis in columns)
    work = math.prod(map(max, static(rows.shape), static(lanes.shape))) / width
    last = len(lanes.tensor.frame)
    physical = [number for axis in columns for number in lanes.axes[axis]]
    in_place = physical == list(range(last + 1 - len(physical), last + 1))
    return work * -(-width // _LANES) + (not in_place) * _MOVE_COST * lanes.tensor.frame_size


def sum_of_products(a: Array, b: Array, summed: Sequence[int]) -> Array:
    """`reduce("sum", [a, b], summed)` for operands of one rank, laid out for register tiles."""
    is_matrix_product = _own_axes(a, b, summed) and _own_axes(b, a, summed)
    if a.dtype != FLOAT or not is_matrix_product or not any(a.axes[axis] for axis in summed):
        return reduce("sum", [a, b], summed)
    sizes = list(map(max, static(a.shape), static(b.shape)))
    outputs = math.prod(size for axis, size in enumerate(sizes) if axis not in summed)
    if max(_own_axes(a, b, summed)) > max(_own_axes(b, a, summed)):
        a, b = b, a
    # Lanes along `a` leave the result transposed, which its reader will pay for.
    if _cost(b, a, summed) + _MOVE_COST * outputs < _cost(a, b, summed):
        a, b = b, a
    rows, columns = _own_axes(a, b, summed), _own_axes(b, a, summed)
    depth = sorted(summed, key=lambda axis: a.axes[axis])
    batch = [axis for axis in range(a.rank) if axis not in (*rows, *columns, *depth)]
    groups = [*([axis] for axis in (*batch, *rows, *depth)), columns]
    left, right = (
        x.arrange([[number for axis in group for number in x.axes[axis]] for group in groups])
        for x in (a, b)
    )
    first = len(batch) + len(rows) + 1
    right = primitives.contiguous(right)
    y = primitives.reduce("sum", [left, right], range(first, first + len(depth)))
    order = [*batch, *rows, *columns, *depth]
    shape = [1 if axis in summed else sizes[axis] for axis in order]
    return from_order(y, None).reshape(shape).permute([order.index(a) for a in range(len(order))])
