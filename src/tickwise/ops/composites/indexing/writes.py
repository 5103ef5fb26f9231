"""Writes at computed indices, along axes other than time. Each entry looks for its writers."""

import math
from collections.abc import Sequence

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import BOOL, INDEX, Size
from tickwise.ops.array import Array, Operand, along, lift
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.gather import (
    flat_index,
    gather,
    gathered_axes,
    note_range,
    take,
    tensors_of,
)
from tickwise.ops.composites.indexing.shapes import expand, narrow, slice_scatter
from tickwise.ops.composites.products.reductions import amax, amin, total
from tickwise.ops.table import aten

_MOST_PAIRS = 1 << 24  # of an entry and an index, in one frame


def written(x: Array, axis: int, index: Array, new: Operand, adds: bool = False) -> Array:
    """`index` and `new` broadcast against `x` on the other axes. Of equal indices the last wins."""
    entries, count = x.shape[axis], index.shape[axis]
    if not isinstance(entries, int) or not isinstance(count, int):
        raise unsupported("writes at indices along time", "assign to a slice, or use `where`")
    index, new = p.cast(index, INDEX), p.cast(new, x.dtype).with_rank(x.rank)
    if entries * max(index.tensor.frame_size, new.tensor.frame_size * adds) > _MOST_PAIRS:
        raise unsupported("writes at too many indices", "assign to a slice, or use `where`")
    note_range(index.tensor, range(entries))
    hits = p.eq(index.unsqueeze(axis + 1), along(np.arange(entries), axis + 1, x.rank + 1))
    if adds:
        terms = p.where(hits, new.unsqueeze(axis + 1), np.zeros((), x.dtype))
        y = x + p.cast(total(terms, [axis]), x.dtype)
    elif count == 1:
        y = p.where(hits.squeeze(axis), new, x)
    else:
        last = amax(p.where(hits, along(np.arange(count), axis, x.rank + 1), -1), [axis])
        y = p.where(last >= 0, _picked(new, axis, p.at_least(last, 0), x.shape), x)
    is_inside = p.logical_and(amin(index, [axis], True) >= 0, amax(index, [axis], True) < entries)
    return p.where(is_inside, y, np.array(math.nan if x.dtype.kind == "f" else 0, x.dtype))


def _picked(x: Array, axis: int, index: Array, shape: Sequence[Size]) -> Array:
    if x.shape[axis] == 1:
        return x
    if not any(index.axes[:axis] + index.axes[axis + 1 :]):
        return take(x, axis, index.merge(0, -1))
    return gather(expand(x, [*shape[:axis], -1, *shape[axis + 1 :]]), axis, expand(index, shape))


def scatter(x: Array, dim: int, picks: Operand, source: Operand, adds: bool = False) -> Array:
    if not x.rank:
        return scatter(x.with_rank(1), 0, picks, source, adds).squeeze(0)
    index, new = lift(picks).with_rank(x.rank), lift(source).with_rank(x.rank)
    axis = x.axis(dim)
    for other, size in enumerate(index.shape):
        if new.shape[other] not in (1, size):
            new = narrow(new, other, 0, size)
    for other, size in enumerate(index.shape):
        if other != axis and size != x.shape[other]:  # the index covers only a corner
            corner = scatter(narrow(x, other, 0, size), axis, index, new, adds)
            return slice_scatter(x, corner, other, 0, size, 1)
    return written(x, axis, index, new, adds)


@aten("scatter.src", "scatter.value", takes="self dim index src|value")
def _scatter(x: Array, dim: int, index: Operand, source: Operand) -> Array:
    return scatter(x, dim, index, source)


@aten("scatter_add", takes="self dim index src")
def _scatter_add(x: Array, dim: int, index: Operand, source: Operand) -> Array:
    return scatter(x, dim, index, source, adds=True)


@aten("index_copy", takes="self dim index source")
def index_copy(x: Array, dim: int, index: Operand, new: Operand, adds: bool = False) -> Array:
    if not x.rank:
        return index_copy(x.with_rank(1), 0, index, new, adds).squeeze(0)
    return written(x, x.axis(dim), along(index, x.axis(dim), x.rank), new, adds)


@aten("index_fill", takes="self dim index value")
def index_fill(x: Array, dim: int, index: Operand, value: Operand) -> Array:
    y = index_put(x.with_rank(1), [*[None] * x.axis(dim), index], value, False)
    return y if x.rank else y.squeeze(0)


@aten("index_put", takes="self indices values accumulate")
def index_put(x: Array, indices: Sequence[Operand | None], new: Operand, adds: bool) -> Array:
    new, last = p.cast(new, x.dtype), indices[-1]
    is_single = sum(item is not None for item in indices) == 1 and not any(new.axes)
    if is_single and last is not None and (mask := lift(last)).dtype == BOOL:
        mask = Array(mask.tensor, mask.axes + ((),) * (x.rank + 1 - len(indices) - mask.rank))
        new = new.squeeze(*range(new.rank))
        return p.where(mask, x + new if adds else new, x)
    given = tensors_of(indices)
    index, (order, place) = flat_index(x, given), gathered_axes(x, [*given])
    trailing = x.rank - len(given) - place
    rank = place + index.rank + trailing
    new = new.squeeze(*range(new.rank - rank)).with_rank(rank)
    new = expand(new, [*[-1] * place, *index.shape, *[-1] * trailing])
    new = new.unsqueeze(place).merge(place, place + index.rank)
    flat = x.permute(order).merge(place, place + len(given) - 1)
    y = index_copy(flat, place, index.unsqueeze(0).merge(0, -1), new, adds)
    return y.split(place, *(x.shape[axis] for axis in given)).permute(np.argsort(order).tolist())
