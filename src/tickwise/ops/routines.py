"""The primitives that only a `Routine` has, each with its shape rule."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tickwise.ir import FLOAT, INDEX, Graph, Tensor
from tickwise.ops.array import Array, from_order, wrap
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise.pointwise import cast
from tickwise.ops.primitives import framewise
from tickwise.ops.table import Role, primitive

_primitive = functools.partial(primitive, streams=False)

LOOP = _primitive("loop", Role.OPAQUE)
PUT = _primitive("put", Role.OPAQUE)
ARGSORT = _primitive("argsort", Role.OPAQUE)
NOISE = _primitive("noise", Role.OPAQUE)
CONTIGUOUS = _primitive("contiguous", Role.OPAQUE)
REPLICAS = _primitive("replicas", Role.VIEW)
REPLICA_INDEX = _primitive("replica_index", Role.OPAQUE)
ROUND_TO_HALF = _primitive(
    "round_to_half", Role.POINTWISE, c="tw_to_half(tw_splat({0}))[0]", vector="tw_to_half({0})"
)

Combination: TypeAlias = Literal["set", "sum", "max", "min"]


def loop(
    body: Graph, count: Tensor, carries: Sequence[Tensor], invariants: Sequence[Tensor]
) -> list[Tensor]:
    """Run `body(*carries, *invariants) -> carries`, as often as the first replica's `count` says.

    A count of 0 or 1 makes this a branch.
    """
    outputs = [Tensor(None, carry.frame, carry.dtype) for carry in carries]
    current().add(LOOP, [count, *carries, *invariants], outputs, body=body)
    return outputs


def put(x: Array, axis: int, index: Array, values: Array, how: Combination = "set") -> Array:
    """The reverse of `take`. Indices out of range are skipped, and of equal ones the last wins."""
    moved = values.permute(
        [*range(axis, axis + index.rank), *range(axis), *range(axis + index.rank, values.rank)]
    )
    operands = [x.move(axis, 0).in_order(), cast(index, INDEX).in_order(), moved.in_order()]
    y = framewise(PUT, operands, operands[0].frame, x.dtype, how=how)
    return from_order(y, None).move(0, axis)


def argsort(x: Array, axis: int, descending: bool) -> Array:
    """Stable. NaN counts as the largest value."""
    keys = x.move(axis, -1).in_order()
    order = framewise(ARGSORT, [keys], keys.frame, INDEX, descending=descending)
    return from_order(order, None).move(-1, axis)


def noise(seed: Array, count: int, dtype: np.dtype[Any] = FLOAT) -> Array:
    """SplitMix64 from two uint32 words: floats in [0, 1), or random uint32."""
    return from_order(framewise(NOISE, [seed.in_order()], (count,), dtype), None)


def contiguous(x: Tensor) -> Tensor:
    """The same value, with neighbours along its last axis next to each other in memory."""
    return framewise(CONTIGUOUS, [x], x.frame, x.dtype)


def replicas(x: Array, count: int) -> Array:
    """Every replica's `x`, on a new first axis."""
    tensor = framewise(REPLICAS, [x.tensor], (count, *x.tensor.frame), x.dtype)
    return wrap(tensor, [(1,), *x.renumbered([None, *x.others()])])


def replica_index() -> Array:
    return Array(framewise(REPLICA_INDEX, [], (), INDEX), ())


def round_to_half(x: Array) -> Array:
    """The nearest float16, held in a float32."""
    return Array(framewise(ROUND_TO_HALF, [x.tensor], x.tensor.frame, FLOAT), x.axes)
