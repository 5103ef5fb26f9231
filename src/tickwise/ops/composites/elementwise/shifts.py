"""Bit shifts, as products and quotients in int64."""

import numpy as np

from tickwise.ir import INDEX
from tickwise.ops.array import Array, Operand, lift
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.table import aten

_POWERS = np.left_shift(1, np.arange(64, dtype=INDEX))  # the last one wraps, as a shift does


def _widened(x: Operand, count: Operand, most: int) -> tuple[Array, Array, Array]:
    """`x` in int64, two to the power of `count`, and whether that shift is in range."""
    x, count = (p.cast(each, INDEX) for each in p.promoted(x, count))
    fits = p.logical_and(count >= 0, count <= most)
    return x, take(lift(_POWERS), 0, p.where(fits, count, 0)), fits


# The importer casts each result to the dtype that it had offline.
@aten("__lshift__", "bitwise_left_shift", takes="self other")
def shift_left(x: Operand, count: Operand) -> Array:
    x, power, fits = _widened(x, count, 63)
    return p.where(fits, x * power, 0)


@aten("__rshift__", "bitwise_right_shift", takes="self other")
def shift_right(x: Operand, count: Operand) -> Array:
    x, power, fits = _widened(x, count, 62)
    return p.where(fits, x // power, -p.cast(x < 0, INDEX))
