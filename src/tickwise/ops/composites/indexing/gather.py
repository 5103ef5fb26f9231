"""Table look-ups: embeddings, positions and indexing by tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import INDEX, Length, Size, Tensor, constant
from tickwise.ops import primitives
from tickwise.ops.array import Array, Operand, from_order, lift, static, wrap
from tickwise.ops.broadcast import two_time_axes
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise.pointwise import cast, logical_and, where
from tickwise.ops.primitives.pointwise import ADD, Cast
from tickwise.ops.primitives.time import Position, Unfold
from tickwise.ops.primitives.views import Expand, Reshape, Transpose
from tickwise.ops.table import aten


def positions(frames: Length) -> Array:
    return Array(primitives.position(frames), ((0,),))


def arange(start: Any, end: Size, step: Any) -> Array:
    if not all(isinstance(n, Length) or n == int(n) for n in (start, step)):
        raise unsupported("counts in fractions", "count in integers, then scale")
    start, step = (n if isinstance(n, Length) else int(n) for n in (start, step))
    frames = (end - start + step - 1) // step if isinstance(step, int) and step > 0 else None
    if not isinstance(frames, Length) or isinstance(start, Length):
        raise not_streamable("counts from the end of the input", "count up from a constant")
    counted = positions(frames) if step == 1 else positions(frames) * step
    return counted if start == 0 else counted + start


# The importer casts each result to the dtype that it had offline.
aten("arange", takes="start? end step?", ignores="dtype")(
    lambda start, end, step=1: arange(start or 0, end, step)
)


def note_range(index: Tensor, valid: range) -> None:
    """Where indices come straight from an input or from the position, check them beforehand."""
    builder, offset = current(), 0
    while (node := builder.producers.get(index)) is not None:
        if isinstance(node.op, Position):
            assert isinstance(index.frames, Length)
            cause = f"the table in {builder.source} has {valid.stop} entries"
            builder.bound(index.frames, valid.stop - offset, cause)
            return
        if node.op == ADD and node.inputs[1].scalar is not None:
            offset += node.inputs[1].scalar
        elif not (
            isinstance(node.op, Reshape | Transpose | Expand | Unfold)
            or (isinstance(node.op, Cast) and node.inputs[0].dtype.kind != "f")
        ):
            return
        index = node.inputs[0]
    known = builder.index_ranges.get(index, range(-(2**63), 2**63))
    low, high = valid.start - offset, valid.stop - offset
    builder.index_ranges[index] = range(max(known.start, low), min(known.stop, high))


def take(x: Array, axis: int, index: Array, from_end: bool = False) -> Array:
    """Replace an axis by the axes of `index`. With `from_end`, negative indices wrap."""
    entries = x.static_size(axis, "picks frames from")
    if x.time_axis is not None and index.time_axis is not None:
        raise two_time_axes()
    index = cast(index, INDEX)
    note_range(index.tensor, range(-entries * from_end, entries))
    if from_end and index.tensor.value is not None:
        index = Array(constant(index.tensor.value[0] % entries), index.axes)
    elif from_end:
        index = where(index < 0, index + entries, index)
    others = x.others(axis)
    tensor = primitives.take(x.arrange([x.axes[axis], *([a] for a in others)]), index.tensor)
    axes = x.renumbered([*[None] * len(index.tensor.frame), *others])
    axes[axis : axis + 1] = index.axes
    return wrap(tensor, axes)


@aten("embedding", takes="weight indices", ignores="padding_idx scale_grad_by_freq sparse")
def embedding(table: Operand, index: Operand) -> Array:
    return take(lift(table), 0, lift(index))


@aten("index_select", takes="self dim index")
def index_select(x: Operand, dim: int, index: Operand) -> Array:
    x = lift(x)
    y = take(x.with_rank(1), x.axis(dim), lift(index).with_rank(1))
    return y if x.rank else y.squeeze(0)


def tensors_of(indices: Sequence[Operand | None]) -> dict[int, Array]:
    """The index for each axis that has one."""
    given = {axis: lift(item) for axis, item in enumerate(indices) if item is not None}
    if any(index.dtype.kind != "i" for index in given.values()):  # uint8 is a mask too
        raise unsupported("indexes with a mask", "use `where`")
    return given


def flat_index(x: Array, given: Mapping[int, Array]) -> Array:
    """Into these axes when they are merged. It is -1 where any index is out of range."""
    flat, is_inside = lift(np.zeros((), INDEX)), lift(np.array(True))
    for axis, index in given.items():
        if not isinstance(size := x.shape[axis], int):
            raise unsupported("indexes time with a tensor", "slice it, or use `where`")
        index = cast(index, INDEX)
        note_range(index.tensor, range(-size, size))
        flat = flat * size + where(index < 0, index + size, index)
        is_inside = logical_and(is_inside, logical_and(index >= -size, index < size))
    return where(is_inside, flat, -1)


def gathered_axes(x: Array, axes: Sequence[int]) -> tuple[list[int], int]:
    """An order in which indexed axes are neighbours, and where: first, unless they already were."""
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [axis for axis in range(x.rank) if axis not in axes]
    return [*others[:place], *axes, *others[place:]], place


@aten("index", takes="self indices")
def index(source: Operand, indices: Sequence[Operand | None]) -> Array:
    x, given = lift(source), tensors_of(indices)
    if len(given) == 1:
        return take(x, *given.popitem(), from_end=True)
    flat, (order, place) = flat_index(x, given), gathered_axes(x, [*given])
    return take(x.permute(order).merge(place, place + len(given) - 1), place, flat)


@aten("gather", takes="self dim index", ignores="sparse_grad")
def gather(source: Operand, dim: int, picks: Operand) -> Array:
    """Entry by entry, from each frame as one flat table."""
    x, index = lift(source), cast(picks, INDEX)
    if not x.rank or not index.rank:
        return gather(x.with_rank(1), 0, index.with_rank(1)).reshape(index.shape)
    entries, time_axis = x.static_size(dim, "picks frames from"), x.time_axis
    if time_axis is not None and index.time_axis != time_axis:
        raise not_streamable("picks from a part of the sequence", "give the index every frame")
    sizes = static([1 if axis == time_axis else n for axis, n in enumerate(x.shape)])
    starts = np.arange(math.prod(sizes)).reshape(sizes)
    for axis, count in enumerate(index.shape):
        if isinstance(count, Length) and sizes[axis] > 1 and axis != x.axis(dim):
            raise unsupported("gathers from a table by position", "slice it to the length first")
        kept = 1 if axis == x.axis(dim) or isinstance(count, Length) else count
        starts = starts.take(np.arange(kept), axis)
    note_range(index.tensor, range(entries))
    flat = index * math.prod(sizes[x.axis(dim) + 1 :]) + starts
    flat = where(logical_and(index >= 0, index < entries), flat, -1)
    table = primitives.reshape(x.in_order(), [math.prod(sizes)])
    return from_order(primitives.take(table, flat.in_order()), flat.time_axis)


def _triangle(x: Array, diagonal: int, keeps: Callable[..., np.ndarray]) -> Array:
    rows, columns = np.indices(static(x.shape[-2:]))
    return where(keeps(columns - rows, diagonal), x, np.zeros((), x.dtype))


aten("tril", takes="self diagonal")(lambda x, diagonal: _triangle(x, diagonal, np.less_equal))
aten("triu", takes="self diagonal")(lambda x, diagonal: _triangle(x, diagonal, np.greater_equal))


@aten("one_hot", takes="self num_classes")
def one_hot(x: Array, classes: int) -> Array:
    if classes < 0:
        raise not_streamable("counts its classes over all time", "pass `num_classes`")
    return take(lift(np.eye(classes, dtype=INDEX)), 0, x)


@aten("flip", takes="self dims")
def flip(x: Array, dims: Sequence[int]) -> Array:
    for dim in dims if x.rank else ():
        if x.axis(dim) == x.time_axis:
            raise not_streamable("reverses time", "remove the backward pass over time")
        x = take(x, x.axis(dim), lift(np.arange(static([x.shape[dim]])[0])[::-1]))
    return x


@aten("roll", takes="self shifts dims")
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    if not dims and x.time_axis is None:
        return roll(x.merge(0, -1), shifts, [0]).reshape(x.shape)
    if not dims or x.time_axis in [x.axis(dim) for dim in dims]:
        raise not_streamable("rolls the end of time to the start", "pad and crop instead")
    for shift, dim in zip(shifts, dims, strict=True):
        x = take(x, x.axis(dim), lift(np.roll(np.arange(static([x.shape[dim]])[0]), shift)))
    return x
