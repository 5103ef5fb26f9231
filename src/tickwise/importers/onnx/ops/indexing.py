"""Reading and writing entries by index."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.importers.onnx.call import (
    Call,
    check,
    check_size,
    checked_axes,
    frozen,
    lowers,
    same_size,
    shown,
)
from tickwise.importers.onnx.values import Positional, computed_dtype
from tickwise.ir import INDEX, Length, Size, length
from tickwise.ops.array import Array, known_value, length_as_value, lift, static
from tickwise.ops.builder import current
from tickwise.ops.composites.attention.masks import PairMask
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing import shapes, writes
from tickwise.ops.composites.indexing.gather import flat_index, take
from tickwise.ops.composites.indexing.gather import gather as gather_entries
from tickwise.ops.composites.sliding.framing import take_frames, take_resampled
from tickwise.ops.composites.sliding.windows import shifted


def _wrapped(index: np.ndarray, size: Any) -> np.ndarray:
    check(((-size <= index) & (index < size)).all(), f"has an index outside {size} entries")
    return np.asarray(index % size)


def _taken(x: Array, axis: int, index: Array) -> Array:
    size = x.shape[axis]
    check_size([*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]])
    if isinstance(size, Length):
        if index.tensor.value is not None and any(index.axes):
            raise frozen(int(index.tensor.value.max()) + 1, "it indexes time with constants")
        if (rounds := current().rounds) and index.tensor.value is None and not any(index.axes):
            frame: Array = rounds.frames_of(x, index)
            return frame.reshape([*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]])
        if not any(index.axes):
            raise not_streamable(
                "keeps a single frame of the whole sequence",
                "return every frame and keep the one you need yourself",
            )
        return take_frames(x, axis, index)
    if index.tensor.value is None:
        return take(x, axis, index, from_end=True)
    entries = _wrapped(known_value(index, "an index"), size)
    flat = entries.ravel().tolist()
    step = flat[1] - flat[0] if len(flat) > 1 else 1
    if step > 0 and flat == list(range(flat[0], flat[-1] + 1, step)):  # a view moves no data
        return shapes.slice_axis(x, axis, flat[0], flat[-1] + 1, step).split(axis, *entries.shape)
    return take(x, axis, lift(entries))


def _by_index(call: Call, x: Array, axis: int, rank: int) -> Array:
    """Takes the index that is input 1, with its first `rank` axes."""
    given, shape = call[1], call[1].shape[:rank]
    try:
        if isinstance(given, Positional):
            raise length_as_value()
        return _taken(x, axis, call.array(1).squeeze(*range(rank, len(given.shape))))
    except Refusal:
        long = [size for size in shape if size != 1]
        if axis != x.time_axis or len(long) != 1 or (index := call.by_length(1)) is None:
            raise
        return take_resampled(x, axis, index, long[0]).split(axis, *shape)


@lowers("Gather")
def gather(call: Call) -> Array:
    x = call.array(0, 1)
    return _by_index(call, x, call.axis(x.rank), len(call[1].shape))


@lowers("GatherND")
def gather_nd(call: Call) -> Array:
    x, shape = call.array(0, 1), call[1].shape
    check(shape, "has a scalar as its indices")
    (depth,) = static(shape[-1:])
    check(depth <= x.rank, f"indexes {depth} axes of shape {shown(x.shape)}")
    if call["batch_dims"]:
        raise unsupported("has `batch_dims`", "use `Gather`")
    if depth == 1:
        return _by_index(call, x, 0, len(shape) - 1)
    # An axis of size 1 has only one index, whatever computes it.
    indexed = [axis for axis in range(depth) if x.axes[axis]] or [0]
    x = x.squeeze(*(axis for axis in range(depth) if axis not in indexed))
    if len(indexed) == 1:
        return _taken(x, 0, shapes.select(call.array(1), -1, indexed[0]))
    sizes = static(x.shape[: len(indexed)])
    entries = _wrapped(call.constant(1, "an index on several axes")[..., indexed], np.array(sizes))
    flat = np.ravel_multi_index(tuple(np.moveaxis(entries, -1, 0)), sizes)
    return _taken(x.merge(0, len(indexed) - 1), 0, lift(np.asarray(flat)))


@lowers("GatherElements")
def gather_elements(call: Call) -> Array:
    x, index = call.array(0, 1), call.array(1)
    check(index.rank == x.rank, f"indexes {shown(x.shape)} with {shown(index.shape)}")
    axis = call.axis(x.rank)
    size = x.static_size(axis, "picks frames from")
    for other, (own, wanted) in enumerate(zip(x.shape, index.shape, strict=True)):
        takes_part = isinstance(own, int) and isinstance(wanted, int) and wanted < own
        if other != axis and not takes_part:
            same_size(own, wanted, "its data and indices")
    if index.tensor.value is not None:
        return gather_entries(x, axis, _wrapped(known_value(index, "an index"), size))
    return gather_entries(x, axis, p.where(index < 0, index + size, index))


def _scattered(x: Array, index: np.ndarray, updates: Array) -> Array:
    depth, lead = index.shape[-1], index.ndim - 1
    sizes = static(x.shape[:depth])
    entries = _wrapped(index.reshape(math.prod(index.shape[:-1]), depth), np.array(sizes, int))
    order = np.arange(math.prod(sizes)).reshape(sizes)
    order[(*entries.T, ...)] = (order.size + np.arange(len(entries)))[slice(None) if depth else -1]
    both = [y.unsqueeze(0).merge(0, count) for y, count in ((x, depth), (updates, lead))]
    return _taken(shapes.cat(both, 0), 0, lift(order))


def _assigned_frames(x: Array, index: PairMask, shape: Sequence[Size], updates: Array) -> Array:
    """Where the indices are a run of frames, with the same entries in each: `x[:, 1:, :4] = y`."""
    depth, lead, own, other = static(shape[-1:])[0], len(shape) - 1, x.time_axis, updates.time_axis
    irregular = unsupported("assigns to single frames", "build the result with `Concat`")
    if own is None or other is None or own >= depth or other >= lead:
        raise irregular
    count, seen = updates.isolated(other).frames, []
    for total in (length.shortest_total(count, 4), index.total_to_try(count, 100, 1 << 14)):
        at = np.moveaxis(index.at(total), other, -2).copy()
        at[..., own] -= np.arange(at.shape[-2])
        seen.append(at)
    first = seen[0][..., :1, :]
    start = int(first[..., own].min())
    if start < 0 or (first[..., own] != start).any() or any((at != first).any() for at in seen):
        raise irregular
    current().require(x.shape[own] - start - count, "frames to assign to", too_short=True)
    x, entries = x.move(own, depth - 1), np.delete(first[..., 0, :], own, -1)
    before = shifted(x, depth - 1, start, count)
    after = _scattered(before, entries, updates.move(other, lead - 1))
    return shapes.slice_scatter(x, after, depth - 1, start, None, 1).move(depth - 1, own)


def _adds(call: Call) -> bool:
    return call["reduction"] is not None and call.choice("reduction", "none", "add") == "add"


@lowers("ScatterND")
def scatter_nd(call: Call) -> Array:
    x, shape, updates, adds = call.array(0, 1), call[1].shape, call.array(2), _adds(call)
    check(shape and 0 < static(shape[-1:])[0] <= x.rank, f"has indices of shape {shown(shape)}")
    expected = (*shape[:-1], *x.shape[shape[-1] :])
    check(updates.rank == len(expected), f"needs updates of shape {shown(expected)}")
    for found, wanted in zip(updates.shape, expected, strict=True):
        same_size(found, wanted, "its data and updates")
    is_timed = any(isinstance(size, Length) for size in shape)
    if is_timed and not adds and (index := call.by_length(1)):
        return _assigned_frames(x, index, shape, updates)
    if adds or (0 not in shape and call.array(1).tensor.value is None):
        return writes.index_put(x, shapes.unbind(call.array(1), -1), updates, adds)
    return _scattered(x, call.constant(1, "an index"), updates)


@lowers("ScatterElements")
def scatter_elements(call: Call) -> Array:
    x, index, updates = call.array(0, 1), call.array(1), call.array(2)
    check(index.rank == updates.rank == x.rank, f"indexes {shown(x.shape)} with another rank")
    axis = call.axis(x.rank)
    for other, (own, wanted) in enumerate(zip(x.shape, index.shape, strict=True)):
        same_size(updates.shape[other], wanted, "its indices and updates")
        takes_part = isinstance(own, int) and isinstance(wanted, int) and wanted < own
        if other != axis and not takes_part:
            same_size(own, wanted, "its data and indices")
    return writes.scatter(x, axis, flat_index(x, {axis: index}), updates, _adds(call))


@lowers("OneHot")
def one_hot(call: Call) -> Array:
    index, depth = p.cast(call.array(), INDEX).unsqueeze(-1), call.integer("depth")
    values = call.constant("values", "a value")
    check(depth > 0 and values.shape == (2,), "needs a positive depth and two values")
    check_size([*index.shape, depth])
    computed_dtype(values.dtype)
    chosen = p.eq(p.where(index < 0, index + depth, index), np.arange(depth))
    y = p.where(chosen, values[1:], values[:1])
    return y.move(-1, checked_axes([call["axis"]], y.rank)[0])
