"""Frames at computed indices: other spellings of `unfold`, resampling and overlap-add."""

import numpy as np

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.ir import Size, Tensor, Window, length
from tickwise.ops.array import Array, Operand, lift
from tickwise.ops.builder import current
from tickwise.ops.composites.attention.masks import PairMask
from tickwise.ops.composites.elementwise.pointwise import add, scaled
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.composites.indexing.writes import index_copy
from tickwise.ops.composites.sliding.resample import copy_frames, shift_of
from tickwise.ops.composites.sliding.windows import shifted, windows
from tickwise.ops.composites.spectral.stft import overlap_add
from tickwise.ops.primitives.pointwise import Cast, Pointwise
from tickwise.ops.primitives.time import Position, Repeat, TimeWindow
from tickwise.ops.primitives.views import Expand, Reshape, Transpose
from tickwise.ops.table import aten

_LEAST_TRIED, _MOST_TRIED = 1 << 12, 1 << 22  # frames; beyond the most, float32 indices round
_SHORT_FRAMES = 8


def _irregular() -> Refusal:
    return not_streamable(
        "picks frames from all of time", "index with `start + step * arange(n)`, or slice"
    )


def _as_line(index: Tensor) -> tuple[int, np.ndarray]:
    """`step` and `offsets`, where frame `j` of the index is `j * step + offsets`."""
    if index.value is not None and index.dtype.kind == "i":
        return 0, index.value[0]
    node = current().producers.get(index)
    if node is None or index.dtype.kind != "i":
        raise _irregular()
    match node.op, [_as_line(x) for x in node.inputs]:
        case (Position(), []):
            return 1, np.zeros((), int)
        case (Pointwise(name="add"), [(a, first), (b, second)]):
            return a + b, first + second
        case (Pointwise(name="sub"), [(a, first), (b, second)]):
            return a - b, first - second
        case (Pointwise(name="mul"), [(step, offsets), (0, by)] | [(0, by), (step, offsets)]) if (
            np.ptp(by) == 0
        ):
            return step * int(by.flat[0]), offsets * by
        case (Reshape(), [(step, offsets)]):
            return step, offsets.reshape(index.frame)
        case (Transpose(order), [(step, offsets)]):
            return step, offsets[None].transpose(order)[0, ...]
        case (TimeWindow(window), [(step, offsets)]) if window.fill is None:
            taps = step * (window.start + window.dilation * np.arange(window.size))
            return step * window.stride, np.add.outer(taps, offsets).reshape(index.frame)
        case (Expand() | Repeat() | Cast(), [(step, offsets)]):
            return step, np.broadcast_to(offsets, index.frame)
    raise _irregular()


def take_frames(x: Array, axis: int, index: Array) -> Array:
    """Replace the time axis by the axes of an index that moves along it at an even pace."""
    step, offsets = _as_line(index.tensor)
    if step <= 0 or offsets.min() < 0:
        raise _irregular()
    first, reach = int(offsets.min()), int(np.ptp(offsets))
    gap = int(np.gcd.reduce((offsets - first).ravel())) or 1
    window, count = Window(reach // gap + 1, step, gap, first), index.frames
    spare = x.shape[axis] - first - (count - 1) * step - window.span
    current().require(spare, "enough frames for its indices", too_short=True)
    y, taps = windows(x, axis, window, count), (offsets - first) // gap
    if np.array_equal(taps.ravel(), np.arange(window.size)):
        y = y.split(-1, *taps.shape)
    else:
        y = take(y, x.rank, lift(taps))
    # The index's own axes are now `axis`, for its time, and the last ones.
    sources = [y.axes[axis], *y.axes[x.rank :]]
    replaced = [sum((sources[physical] for physical in group), ()) for group in index.axes]
    return Array(y.tensor, (*y.axes[:axis], *replaced, *y.axes[axis + 1 : x.rank]))


@aten("index_add", takes="self dim index source alpha")
def index_add(x: Operand, dim: int, index: Operand, source: Operand, alpha: float) -> Array:
    """Along time, only an overlap-add: runs of neighbouring frames that start at an even pace."""
    x, index, source = lift(x), lift(index), lift(source)
    axis = x.axis(dim)
    if axis != x.time_axis and index.time_axis is None:
        return index_copy(x, axis, index, scaled(source, alpha), adds=True)
    step, offsets = _as_line(index.tensor) if index.time_axis == 0 else (0, np.zeros(()))
    in_order = index.axes == (tuple(range(offsets.ndim + 1)),)
    first, run = int(offsets.min()), offsets.size
    if step <= 0 or not in_order or (offsets.ravel() != first + np.arange(run)).any():
        raise unsupported("adds at indices that are no overlap-add on time", "use `F.fold`")
    added = overlap_add(source.move(axis, -1).split(-1, index.frames, run), step).move(-1, axis)
    added = shifted(added, axis, -first, x.shape[axis], 0.0)
    return add(x, added, alpha)


def take_resampled(x: Array, axis: int, index: PairMask, count: Size) -> Array:
    """Frames at `count` indices that depend on the length alone, and are clamped at both ends."""
    x = x.isolated(axis)
    size, factor = x.frames, length.rate(count) / x.frames.rate
    if factor <= 0:
        raise _irregular()
    long = index.total_to_try(size, _LEAST_TRIED, int(_MOST_TRIED / max(float(factor), 1)))
    sources = index.at(long).ravel()
    middle = np.arange(len(sources) // 4, len(sources) // 2 + 1)
    first, shift = int(sources[0]), shift_of(sources[middle], middle, factor)
    if not 0 <= first < _SHORT_FRAMES:
        raise _irregular()
    short = [length.shortest_total(size, first + n + 1) for n in range(_SHORT_FRAMES)]
    for total in (long, *short):
        at = np.arange(length.value_at(count, total))
        even = (at * factor.denominator + shift) // factor.numerator
        last = length.value_at(size, total) - 1
        if len(at) and not np.array_equal(index.at(total).ravel(), even.clip(first, last)):
            raise _irregular()
    current().require(size - first - 1, f"at least {first + 1} frames")
    x = shifted(x, axis, first, size - first)
    return copy_frames(x, axis, factor, shift - first * factor.numerator, count)
