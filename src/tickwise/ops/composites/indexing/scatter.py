"""Writing into tables and sorting them, for PopXL and for gradients."""

from tickwise.ir import INDEX
from tickwise.ops.array import Array, from_order
from tickwise.ops.composites.elementwise.pointwise import cast
from tickwise.ops.primitives import framewise
from tickwise.ops.primitives.tables import Argsort, Combination, Put


def put(x: Array, axis: int, index: Array, values: Array, how: Combination = "set") -> Array:
    moved = values.permute(
        [*range(axis, axis + index.rank), *range(axis), *range(axis + index.rank, values.rank)]
    )
    operands = [x.move(axis, 0).in_order(), cast(index, INDEX).in_order(), moved.in_order()]
    y = framewise(Put(how), operands, operands[0].frame, x.dtype)
    return from_order(y, None).move(0, axis)


def argsort(x: Array, axis: int, descending: bool) -> Array:
    keys = x.move(axis, -1).in_order()
    order = framewise(Argsort(descending), [keys], keys.frame, INDEX)
    return from_order(order, None).move(-1, axis)
