"""Sorting within a frame, by counting the entries that come before each. It suits short axes."""

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import INDEX
from tickwise.ops.array import Array, lift
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.gather import gather
from tickwise.ops.composites.products.reductions import amax, total
from tickwise.ops.table import aten

_MOST_ENTRIES = 1024


def _entries(x: Array, dim: int) -> int:
    count = x.with_rank(1).shape[dim]
    if not isinstance(count, int):
        raise not_streamable(
            "needs all of time at once", "apply it per frame, or to windows from `unfold`"
        )
    if count > _MOST_ENTRIES:
        raise unsupported(f"sorts {count} entries", f"sort at most {_MOST_ENTRIES}, or use `max`")
    return count


def _ranked(x: Array, dim: int, ranks: np.ndarray, descending: bool = False) -> list[Array]:
    """The values at these places of the sorted axis, and their indices.

    NaN is the largest, and equal entries keep their order.
    """
    if not x.rank:
        return [x, lift(np.zeros((), INDEX))]
    at, x = np.arange(_entries(x, dim)), x.move(dim, -1)
    own, other = x.unsqueeze(-1), x.unsqueeze(-2)
    low, high = (own, other) if descending else (other, own)
    less = p.logical_or(low < high, p.logical_and(p.eq(low, low), p.ne(high, high)))
    more = p.logical_or(low > high, p.logical_and(p.ne(low, low), p.eq(high, high)))
    before = p.logical_or(less, p.logical_and(p.logical_not(more), at < at[:, None]))
    rank = total(p.cast(before, INDEX), [-1]).unsqueeze(-2)
    index = total(p.where(p.eq(rank, ranks[:, None]), at, 0), [-1])
    return [y.move(-1, dim) for y in (gather(x, -1, index), index)]


@aten("sort", takes="self dim descending", ignores="stable")
def sort(x: Array, dim: int, descending: bool) -> list[Array]:
    return _ranked(x, dim, np.arange(_entries(x, dim)), descending)


aten("argsort", takes="self dim descending", ignores="stable")(lambda *given: sort(*given)[1])


@aten("topk", takes="self k dim largest sorted")
def topk(x: Array, count: int, dim: int, largest: bool, in_order: bool) -> list[Array]:
    if not in_order:
        raise unsupported("leaves the order open", "pass `sorted=True`")
    return _ranked(x, dim, np.arange(count), largest)


@aten("median.dim", takes="self dim keepdim")
def median(x: Array, dim: int, keep: bool) -> list[Array]:
    y, _ = _ranked(x, dim, np.array([(_entries(x, dim) - 1) // 2]))
    if x.dtype.kind == "f":
        y = p.where(amax(p.ne(x, x), [dim], True), np.nan, y)
    return [y if keep else y.squeeze(dim)]


aten("median.default")(lambda x: median(x.merge(0, -1), 0, False)[0])
