"""Sliding windows, padding and cropping along any one axis, be it time or not."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import BOOL, Fill, Length, Role, Size, Tensor, Window, constant, length
from tickwise.ops import primitives
from tickwise.ops.array import Array, along, lift, static, wrap
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise.pointwise import where
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.composites.indexing.join import join_static
from tickwise.ops.composites.sliding.cropping import cropped_early
from tickwise.ops.primitives.time import Repeat
from tickwise.ops.table import aten


def fixed_offset(offset: Size, doing: str) -> int:
    """An offset from the start of time, which must be the same for every long input."""
    late = length.late_values(offset)
    if length.rate(offset) != 0 or late.min() != late.max():
        raise not_streamable(
            f"{doing} at a point that depends on where the input ends",
            "count from the start, and put whatever varies on the right",
        )
    current().require_equal(offset, int(late[0]), "a longer input")
    return int(late[0])


def _overhang(window: Window, count: Size, size: Size) -> Size:
    """How far the last window reaches past the end."""
    return window.start + (count - 1) * window.stride + window.span - size


def _pads(window: Window, count: Size, size: Size) -> bool:
    if window.start < 0:
        return True
    # A length that gives no window reads nothing, however far one would reach.
    return not length.never_negative(-length.minimum(_overhang(window, count, size), count))


def _fold_into(x: Tensor, window: Window, count: Size) -> tuple[Tensor, Window]:
    """Read through a pad or crop that produced `x`, which then needs no history of its own."""
    assert x.frames is not None
    if not _pads(window, count, x.frames):
        window = dataclasses.replace(window, fill=None)
    if (found := primitives.window_behind(x)) is None or not found[0].size == found[0].stride == 1:
        return x, window
    inner, source = found
    assert source.frames is not None
    if _pads(window, count, x.frames):
        keeps_all = inner.start <= 0 and length.never_negative(
            _overhang(inner, x.frames, source.frames)
        )
        if not (keeps_all and isinstance(window.fill, float) and window.fill == inner.fill):
            return x, window
    merged = dataclasses.replace(window, start=window.start + inner.start, fill=inner.fill)
    return _fold_into(source, merged, count)


def _read(x: Tensor, window: Window, count: Size) -> Tensor:
    x, window = _fold_into(x, window, count)
    is_crop = window.size == window.stride == 1 and window.start > 0 and window.fill is None
    early = cropped_early(x, window.start, count, _read) if is_crop else None
    return primitives.window(x, window, count) if early is None else early


def windows(x: Array, axis: int, window: Window, count: Size) -> Array:
    """Replace an axis by `count` windows, and add their taps as a new last axis."""
    x = x.isolated(axis)
    if axis == x.time_axis:
        if length.rate(count) * window.stride != x.frames.rate:
            raise not_streamable(
                "keeps only a part of the sequence", "crop a fixed number of frames off each end"
            )
        tensor = _read(x.tensor, window, count)
        if window.size == 1:
            return Array(tensor, (*x.axes, ()))
        return Array(tensor, (*x.renumbered([None, *x.others()]), (1,)))
    size, count = static([x.shape[axis], count])
    left = max(0, -window.start)
    (right,) = static([length.maximum(_overhang(window, count, size), 0)])
    x = _pad_static(x, axis, left, right, window.fill)
    window = dataclasses.replace(window, start=window.start + left, fill=None)
    if not x.axes[axis]:
        return x.unsqueeze(-1)
    (physical,) = x.axes[axis]
    order: list[int | None] = [*x.others()]
    order.insert(physical, None)
    axes = [*x.renumbered(order), (physical + 1,)]
    return wrap(primitives.slide(x.tensor, physical, window, count), axes)


def shifted(
    x: Array, axis: int, start: int, count: Size, fill: Fill = None, step: int = 1
) -> Array:
    """`count` entries from `start` on, with `fill` outside: a pad, a crop, or both."""
    return windows(x, axis, Window(stride=step, start=start, fill=fill), count).squeeze(-1)


def _pad_static(x: Array, axis: int, left: int, right: int, fill: Fill) -> Array:
    if not left and not right:
        return x
    (size,) = static([x.shape[axis]])
    parts = []
    for outside in (np.arange(-left, 0), np.arange(size, size + right)):
        if isinstance(fill, str):
            mirrored = np.where(outside < 0, -outside, 2 * (size - 1) - outside)
            index = mirrored if fill == "reflect" else outside
            parts.append(take(x, axis, lift(index.clip(0, size - 1))) if len(index) else None)
        else:
            shape = [len(outside) if other == axis else 1 for other in range(x.rank)]
            parts.append(lift(np.full(shape, fill, x.dtype)) if len(outside) else None)
    return join_static([part for part in (parts[0], x, parts[1]) if part is not None], axis)


def before_time_pad(x: Array, fill: Fill) -> tuple[Array, Any]:
    """Undo a pad on time that commutes with padding other axes by `fill`; also a redo function.

    A layer that pads space and slides over time then keeps one history, not two.
    """
    if (found := primitives.window_behind(x.tensor)) is not None:
        (inner, source), axis, frames = found, x.time_axis, x.frames
        commutes = not isinstance(inner.fill, float) or inner.fill == fill
        if inner.size == 1 and commutes and axis is not None and x.axes[axis] == (0,):

            def redo(y: Array) -> Array:
                return Array(primitives.window(y.tensor, inner, frames), y.axes)

            return Array(source, x.axes), redo
    return x, lambda y: y


def pad_axis(x: Array, axis: int, left: Size, right: Size, fill: Fill) -> Array:
    if left == 0 and right == 0:
        return x
    size = x.shape[axis]
    if isinstance(size, Length):
        left = fixed_offset(left, "pads on the left")
        if length.rate(right) != 0:
            raise not_streamable("pads to a length of its own", "pad by a bounded amount")
        for side in (left, right) if fill == "reflect" else ():
            current().require(size - side - 1, "more frames than it reflects", too_short=True)
        current().require(size + left + right, "more frames than it crops", too_short=True)
    return shifted(x, axis, -static([left])[0], size + left + right, fill)


def pad_with(x: Array, axis: int, left: Size, right: Size, value: float) -> Array:
    """By a constant. A window's fill is a float, which does not hold every int64."""
    if x.dtype.kind in "biu":
        value = np.asarray(value).astype(x.dtype).item()
    if not isinstance(value, int) or float(value) == value:
        return pad_axis(x, axis, left, right, float(value))
    inside = along(filled([x.shape[axis]], True, BOOL), axis, x.rank)
    inside, x = (pad_axis(y, axis, left, right, 0.0) for y in (inside, x))
    return where(inside, x, value)


def _pad_circular(x: Array, axis: int, left: Size, right: Size) -> Array:
    if axis == x.time_axis:
        raise not_streamable(
            "pads the start with the end (circular padding)",
            "use zeros, reflect or replicate padding",
        )
    size, left, right = static([x.shape[axis], left, right])
    kept = np.arange(max(-left, 0), size + min(right, 0))  # PyTorch crops first, then wraps
    if max(left, right) > len(kept):
        raise unsupported("wraps more entries than its crop leaves", "pad first, then slice")
    return take(x, axis, lift(np.pad(kept, (max(left, 0), max(right, 0)), "wrap")))


def pad(x: Array, amounts: Sequence[Size], mode: str = "constant", value: Any = None) -> Array:
    sides = {x.rank - 1 - i: (amounts[2 * i], amounts[2 * i + 1]) for i in range(len(amounts) // 2)}
    # Time goes last, so that a window that follows can absorb its padding.
    for axis in sorted(sides, key=lambda axis: axis == x.time_axis):
        if mode == "constant":
            x = pad_with(x, axis, *sides[axis], value or 0)
        elif mode != "circular":
            fill: Any = mode
            x = pad_axis(x, axis, *sides[axis], fill)
        elif sides[axis] != (0, 0):
            x = _pad_circular(x, axis, *sides[axis])
    return x


# The first takes its value as a double, even for integers.
aten("pad", takes="self pad mode value")(lambda x, n, mode, v: pad(x, n, mode, float(v or 0)))
aten("constant_pad_nd", takes="self pad value")(lambda x, n, value: pad(x, n, "constant", value))
for _rank in "123":
    aten(f"reflection_pad{_rank}d", takes="self padding")(lambda x, n: pad(x, n, "reflect"))
    aten(f"replication_pad{_rank}d", takes="self padding")(lambda x, n: pad(x, n, "replicate"))


def window_count(size: Size, window: Window, right: Size = 0) -> Size:
    """How many whole windows fit, given `right` entries of padding."""
    count: Size = window.count(size, right)
    current().require(count - 1, "enough frames for one window", too_short=True)
    return count


@aten("unfold", takes="self dimension size step")
def unfold(x: Array, dim: int, size: Size, step: Size) -> Array:
    if not x.rank:
        return x.unsqueeze(0)
    window = Window(*static([size, step]))
    return windows(x, x.axis(dim), window, window_count(x.shape[dim], window))


def repeated_value(x: Array) -> Any:
    """The value of an array that holds a single one, as `zeros(n)` does; else None."""
    tensor = x.tensor
    while node := current().producers.get(tensor):
        if not isinstance(node.op, Repeat) and node.op.role is not Role.VIEW:
            break
        tensor = node.inputs[0]
    return tensor.scalar


def filled(shape: Sequence[Size], value: Any, dtype: np.dtype[Any]) -> Array:
    timed = [axis for axis, size in enumerate(shape) if isinstance(size, Length)]
    frame = static([size for axis, size in enumerate(shape) if axis not in timed[:1]])
    tensor = constant(np.broadcast_to(np.asarray(value).astype(dtype), frame))
    axes = [[axis + 1] for axis in range(len(frame))]
    if timed:
        tensor = primitives.repeat(tensor, shape[timed[0]])
        axes.insert(timed[0], [0])
    return wrap(tensor, axes)
