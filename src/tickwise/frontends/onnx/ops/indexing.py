"""Reading and writing entries by index."""

import math
from typing import Any

import numpy as np

from tickwise.errors import Refusal, unsupported
from tickwise.frontends.onnx.call import (
    Call,
    check,
    check_size,
    checked_axes,
    lowers,
    same_size,
    shown,
)
from tickwise.frontends.onnx.values import Positional
from tickwise.ir import INDEX, Length
from tickwise.ops import pointwise as p
from tickwise.ops import shapes
from tickwise.ops.array import Array, known_value, length_as_value, lift, static
from tickwise.ops.framing import take_frames, take_resampled
from tickwise.ops.gather import gather as gather_entries
from tickwise.ops.gather import take


def _wrapped(index: np.ndarray, size: Any) -> np.ndarray:
    check(((-size <= index) & (index < size)).all(), f"has an index outside {size} entries")
    return np.asarray(index % size)


def _taken(x: Array, axis: int, index: Array) -> Array:
    size = x.shape[axis]
    check_size([*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]])
    if isinstance(size, Length):
        is_single = index.time_axis is None and not any(index.axes)
        return shapes.select(x, axis, 0) if is_single else take_frames(x, axis, index)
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


@lowers("ScatterND")
def scatter_nd(call: Call) -> Array:
    x, updates = call.array(0, 1), call.array(2)
    if call["reduction"] is not None:
        call.choice("reduction", "none")
    index = call.constant(1, "an index")
    check(index.ndim and 0 < index.shape[-1] <= x.rank, f"has indices of {shown(index.shape)}")
    depth, lead = index.shape[-1], index.ndim - 1
    expected = (*index.shape[:-1], *x.shape[depth:])
    check(updates.rank == len(expected), f"needs updates of shape {shown(expected)}")
    for found, wanted in zip(updates.shape, expected, strict=True):
        same_size(found, wanted, "its data and updates")
    sizes = static(x.shape[:depth])
    entries = _wrapped(index.reshape(-1, depth), np.array(sizes))
    order = np.arange(math.prod(sizes))
    order[np.ravel_multi_index(tuple(entries.T), sizes)] = len(order) + np.arange(len(entries))
    both = shapes.cat([x.merge(0, depth - 1), updates.unsqueeze(0).merge(0, lead)], 0)
    return _taken(both, 0, lift(order)).split(0, *sizes)


@lowers("OneHot")
def one_hot(call: Call) -> Array:
    index, depth = p.cast(call.array(), INDEX).unsqueeze(-1), call.integer("depth")
    values = call.constant("values", "a value")
    check(depth > 0 and values.shape == (2,), "needs a positive depth and two values")
    check_size([*index.shape, depth])
    chosen = p.eq(p.where(index < 0, index + depth, index), np.arange(depth))
    y = p.where(chosen, values[1:], values[:1])
    return y.move(-1, checked_axes([call["axis"]], y.rank)[0])
