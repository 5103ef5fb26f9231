"""Ops that move, cut and join elements without computing."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tickwise.errors import NotStreamable, Refusal, not_streamable, unsupported
from tickwise.ir import BOOL, INDEX, Length, Size, Window, length
from tickwise.ops import primitives
from tickwise.ops.array import Array, Operand, along, known_value, lift, static, wrap
from tickwise.ops.broadcast import common_dtype, two_time_axes
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise.pointwise import (
    at_most,
    cast,
    eq,
    logical_and,
    logical_xor,
    remainder,
    sub,
    where,
)
from tickwise.ops.composites.indexing.gather import arange, gather, positions, take
from tickwise.ops.composites.indexing.join import join_static
from tickwise.ops.composites.indexing.sequences import Joined, OneAfterAnother, parts_of
from tickwise.ops.composites.sliding.windows import (
    filled,
    fixed_offset,
    pad_axis,
    pad_with,
    repeated_value,
    shifted,
    windows,
)
from tickwise.ops.primitives.time import Unfold
from tickwise.ops.primitives.views import Reshape
from tickwise.ops.table import ATEN, aten, aten_table

_NO_END = 2**62  # `x[a:]` is exported with the largest int64 as its end


class FirstFrames(Refusal):
    """The start of a sequence. It cannot stream by itself, but `cat` can put it before another."""

    def __init__(self, source: Array, axis: int, count: int, repeats: int = 1) -> None:
        super().__init__(NotStreamable, "keeps only the first frames", "return every frame")
        self.source, self.axis, self.count, self.repeats = source, axis, count, repeats


class _FirstFrame(FirstFrames):
    """The same without its time axis, which `unsqueeze` gives back."""

    def __init__(self, source: Array, axis: int) -> None:
        super().__init__(source, axis, 1)


def _keeps_the_end() -> Refusal:
    return not_streamable(
        "keeps the last frames, which are only known at the end",
        "return every frame and keep the latest one yourself",
    )


class LastFrame(FirstFrames):
    """The last few, or copies of one, held back likewise: `cat` can put them after a sequence."""

    def __init__(self, source: Array, axis: int, repeats: Any = 1, count: int = 1) -> None:
        super().__init__(source, axis, count, repeats)  # which may vary with the length here
        Refusal.__init__(self, NotStreamable, _keeps_the_end().reason, _keeps_the_end().fix)


def _on_last_frame(op: str, *arguments: Any) -> Array:
    match op, arguments:
        case ("repeat" | "expand", (LastFrame(repeats=1, count=1) as tail, sizes, *_)):
            if _grows_only(op, tail, sizes) and length.rate(sizes[tail.axis]) == 0:
                raise LastFrame(tail.source, tail.axis, sizes[tail.axis])
        case ("cat" | "concat" | "concatenate", ([*rest, Array() as x, LastFrame() as tail], dim)):
            is_own = (x.tensor, x.axes) == (tail.source.tensor, tail.source.axes)
            if x.axis(dim) == tail.axis and not rest and (y := _last_window(x, tail)) is not None:
                return y
            if is_own and x.axis(dim) == tail.axis and tail.count == 1:
                parts = [*rest, pad_axis(x, tail.axis, 0, tail.repeats, "replicate")]
                if any(isinstance(part, FirstFrames) for part in rest):
                    return on_first_frames(op, parts, dim)
                return cat(parts, dim)
    raise _keeps_the_end()


def _last_window(x: Array, tail: LastFrame) -> Array | None:
    """After windows of a sequence, one more that is moved back so as to end with that sequence."""
    source, size, tensor = tail.source, tail.count, x.isolated(tail.axis).tensor
    while (node := current().producers.get(tensor)) and isinstance(node.op, Reshape | Unfold):
        tensor = node.inputs[0]
    window, read = primitives.window_behind(tensor) or (Window(), None)
    if read is not source.tensor or x.isolated(tail.axis).axes != source.axes or tail.repeats != 1:
        return None
    count, step = (tensor.frames or 0) + 1, window.stride
    beyond = length.late_values(window.start + (count - 1) * step + size - source.frames)
    is_next = window.start >= step - 1 and 0 <= beyond.min() <= beyond.max() < step
    if not is_next or (window.size, window.dilation) != (size, 1) or step == 1:
        return None
    current().require(source.frames - size - 1 - window.start + step, "a longer input")
    wide = Window(size + step - 1, step, start=window.start - step + 1, fill=0.0)
    arrived = windows(filled([source.frames], 1, INDEX), 0, wide, count)
    first = ATEN["sum"](arrived, [1], True) - size
    blocks = windows(source.move(tail.axis, 0), 0, wide, count)
    index = (first + np.arange(size)).reshape([count, *[1] * (source.rank - 1), size])
    y = gather(blocks, -1, expand(index, [*blocks.shape[:-1], size]))
    return y.move(-1, 1).merge(0, 1).move(0, tail.axis)


def on_joined(op: str, *arguments: Any) -> Any:
    """Lower an op that has `Joined` sequences among its arguments; None if it is for each part."""
    match op, arguments:
        case ("slice", (Joined() as x, dim, start, end, 1)) if dim % x.rank == x.time_axis:
            size = x.shape[dim]
            return x.between(
                _clamped(start, size, 0), length.minimum(_clamped(end, size, size), size)
            )
        case ("cat" | "concat" | "concatenate", (parts, dim)):
            first = next(x for x in parts if isinstance(x, Joined))
            if dim % first.rank == first.time_axis:
                return cat([part for x in parts for part in parts_of(x)], dim)
    return None


def _grows_only(op: str, frame: FirstFrames, sizes: Sequence[Size]) -> bool:
    """Whether a `repeat` or `expand` of one frame leaves its other axes as they are."""
    kept = [1] * len(sizes) if op == "repeat" else frame.source.shape
    changed = [a for a, (n, own) in enumerate(zip(sizes, kept, strict=False)) if n not in (own, -1)]
    return len(sizes) == frame.source.rank and changed == [frame.axis]


def on_first_frames(op: str, *arguments: Any) -> Array:
    """Lower an op that has `FirstFrames` among its arguments."""
    if op == "diff" and isinstance(arguments[0], Array):
        x, order, dim, before, after = arguments
        parts = [part for part in (before, x, after) if part is not None]
        return diff(on_first_frames("cat", parts, dim) if order else x, order, dim, None, None)
    flat = [x for item in arguments for x in (item if isinstance(item, list | tuple) else [item])]
    if any(isinstance(x, LastFrame) for x in flat):
        return _on_last_frame(op, *arguments)
    match op, arguments:
        case ("unsqueeze", (_FirstFrame() as head, dim)) if head.source.axis(dim) == head.axis:
            raise FirstFrames(head.source, head.axis, 1)
        case (_, (_FirstFrame(), *_) | ([_FirstFrame(), *_], *_)):
            pass
        case ("cat" | "concat" | "concatenate", ([FirstFrames() as head, *rest], dim)) if (
            head.count
        ):
            if (
                rest
                and head.source.axis(dim) == head.axis
                and not any(isinstance(x, Refusal) for x in rest)
            ):
                return _after_first_frames(head, cat(rest, dim))
        case ("repeat" | "expand", (FirstFrames(count=1) as head, sizes, *_)):
            if _grows_only(op, head, sizes) and isinstance(sizes[head.axis], int):
                raise FirstFrames(head.source, head.axis, 1, head.repeats * sizes[head.axis])
    raise not_streamable(
        "uses the first frames of a sequence on their own",
        "return every frame; to extend an edge, use `F.pad` with mode='replicate'",
    )


def _after_first_frames(head: FirstFrames, x: Array) -> Array:
    axis, count = head.axis, head.count * head.repeats
    if length.rate(x.shape[axis]) != length.rate(head.source.shape[axis]):
        raise not_streamable("joins sequences of different rates", "use `F.pad`")
    current().require(head.source.shape[axis] - head.count, f"at least {head.count} frames")
    pad = primitives.window_behind(x.tensor)
    is_extended = pad is not None and pad[0] == Window(fill="replicate")
    own = pad[1] if pad is not None and is_extended else x.tensor
    if head.count == 1 and (own, x.axes) == (head.source.tensor, head.source.axes):
        return pad_axis(x, axis, count, 0, "replicate")  # which the next window absorbs
    x = pad_axis(x, axis, count, 0, 0.0).isolated(axis)
    start = shifted(
        head.source, axis, 1 - head.repeats, x.frames, "replicate" if head.repeats > 1 else 0.0
    )
    return where(along(positions(x.frames) < count, axis, x.rank), start, x)


@aten("transpose", "swapaxes", "swapdims", takes="self dim0|axis0 dim1|axis1")
def transpose(x: Array, a: int, b: int) -> Array:
    order = list(range(x.rank))
    if order:
        order[a], order[b] = order[b], order[a]
    return x.permute(order)


@aten("movedim", "moveaxis", takes="self source destination")
def movedim(x: Array, source: Any, destination: Any) -> Array:
    sources, destinations = ([x.axis(d) for d in np.atleast_1d(s)] for s in (source, destination))
    if not x.rank:
        return x
    order = [axis for axis in range(x.rank) if axis not in sources]
    for to, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(to, axis)
    return x.permute(order)


@aten("squeeze", takes="self dim?")
def squeeze(x: Array, dims: int | Sequence[int] | None = None) -> Array:
    return x.squeeze(*(range(x.rank) if dims is None else np.atleast_1d(dims).tolist()))


@aten("expand", "broadcast_to", takes="self size", ignores="implicit")
def expand(x: Operand, shape: Sequence[Size]) -> Array:
    x = lift(x).with_rank(len(shape))
    for axis, size in enumerate(shape):
        if x.axes[axis] or size in (1, -1):
            continue
        axes = list(x.axes)
        if isinstance(size, Length):
            if x.time_axis is not None:
                raise two_time_axes()
            axes[axis] = (0,)
            x = Array(primitives.repeat(x.tensor, size), tuple(axes))
        else:
            # Outermost, so that whatever was contiguous stays so.
            axes = x.renumbered([None, *x.others()])
            axes[axis] = (1,)
            single = primitives.reshape(x.tensor, (1, *x.tensor.frame))
            x = wrap(primitives.expand(single, (size, *x.tensor.frame)), axes)
    return x


def _stretch(x: Array, axis: int, times: Size, inner: bool) -> Array:
    """Repeat each entry of an axis, or the axis as a whole."""
    new = axis + inner
    shape: list[Size] = [-1] * (x.rank + 1)
    shape[new] = times
    return expand(x.unsqueeze(new), shape).merge(axis, axis + 1)


@aten("repeat", "tile", takes="self repeats|dims")
def repeat(x: Operand, times: Sequence[Size]) -> Array:
    x = lift(x).with_rank(len(times))
    for axis, count in enumerate(times, x.rank - len(times)):
        is_batch = axis == 0 and x.rank > 1  # whose copies a reshape may yet part again
        if count != 1 and axis == x.time_axis and not is_batch:
            raise not_streamable("repeats the whole sequence", "use `repeat_interleave`")
        x = _stretch(x, axis, count, inner=False)
    return x


@aten("repeat_interleave", takes="self repeats dim", ignores="output_size")
def repeat_interleave(x: Array, times: Any = None, dim: int | None = None) -> Array:
    if not isinstance(times, int):
        raise unsupported("repeats each entry a different number of times", "pass one int")
    if dim is None:
        x, dim = x.merge(0, -1), 0
    return _stretch(x, x.axis(dim), times, inner=True)


def _clamped(index: Size | None, size: Size, default: Size) -> Size:
    """Python's rules for the ends of a slice."""
    if index is None:
        return default
    if isinstance(index, int) and abs(index) >= _NO_END:
        return size if index > 0 else 0
    if length.rate(index) < 0 or (length.rate(index) == 0 and length.late_values(index).max() < 0):
        return length.maximum(size + index, 0)
    if length.rate(index) == 0 and length.late_values(index).min() < 0:
        raise not_streamable(
            "slices up to `-n` where n can be 0, which would keep nothing", "slice to `length - n`"
        )
    return index


def _static_range(size: int, start: Size | None, end: Size | None, step: int) -> range:
    first, stop = static([start or 0, size if end is None else end])
    return range(size)[first:stop:step]


@aten("slice", takes="self dim start end step")
def slice_axis(x: Operand, dim: int, start: Size | None, end: Size | None, step: int = 1) -> Array:
    x = lift(x)
    axis, size = x.axis(dim), x.shape[dim]
    if not start and step == 1 and _clamped(end, size, size) == size:
        return x
    if isinstance(size, int) and isinstance(end, Length) and not isinstance(start, Length):
        return take(x, axis, arange(_clamped(start, size, 0), end, step))
    if isinstance(size, int):
        kept = _static_range(size, start, end, step)
        if not kept:
            raise unsupported("makes an empty tensor", "remove the branch that has no elements")
        return shifted(x, axis, kept.start, len(kept), step=step)
    first, last = _clamped(start, size, 0), _clamped(end, size, size)
    if length.rate(first) > 0:
        count = length.eventual(size - first)
        if length.minimum(last, size) != size or step != 1 or not isinstance(count, int):
            raise _keeps_the_end()
        raise LastFrame(x, axis, count=count)
    if length.rate(last) == 0:
        raise FirstFrames(
            x, axis, last if first == 0 and step == 1 and isinstance(last, int) else 0
        )
    first = fixed_offset(first, "crops")
    count = length.maximum((length.minimum(last, size) - first + step - 1) // step, 0)
    return shifted(x, axis, first, count, step=step)


@aten("narrow.default", takes="self dim start length")
def narrow(x: Operand, dim: int, start: Size, count: Size) -> Array:
    first = _clamped(start, lift(x).shape[dim], 0)
    return slice_axis(x, dim, first, first + count)


@aten("select", takes="self dim index")
def select(x: Array, dim: int, index: Size) -> Array:
    if x.axis(dim) == x.time_axis:
        if index == 0:
            raise _FirstFrame(x, x.axis(dim))
        raise not_streamable(
            "keeps a single frame of the whole sequence",
            "return every frame and keep the one you need yourself",
        )
    return narrow(x, dim, index, 1).squeeze(dim)


@aten("split_with_sizes", "unsafe_split_with_sizes", takes="self split_sizes dim")
def split_with_sizes(x: Array, sizes: Sequence[Size], dim: int) -> list[Any]:
    return _parts(x, dim, itertools.pairwise(itertools.accumulate([0, *sizes])))


def _parts(x: Array, dim: int, ends: Iterable[tuple[Size, Size]]) -> list[Any]:
    """A part that cannot stream is its refusal, which matters only if it is used."""
    parts: list[Any] = []
    for start, stop in ends:
        try:
            parts.append(slice_axis(x, dim, start, stop))
        except Refusal as refusal:
            parts.append(refusal)
    return parts


@aten("split", "unsafe_split", takes="self split_size dim")
def split(x: Array, size: int | Sequence[int], dim: int) -> list[Array]:
    if not isinstance(size, Sequence):
        whole, rest = divmod(x.static_size(dim, "splits"), size)
        size = [size] * whole + [rest] * bool(rest)
    return split_with_sizes(x, size, dim)


@aten("tensor_split", takes="self sections|indices|tensor_indices_or_sections dim")
def tensor_split(x: Array, cuts: Any, dim: int) -> list[Any]:
    if isinstance(cuts, Array | np.ndarray):
        cuts = known_value(cuts, "places to split at").tolist()
    if isinstance(frames := x.shape[dim], Length) and not isinstance(cuts, int):
        ends = [length.minimum(_clamped(cut, frames, 0), frames) for cut in cuts]
        return _parts(x, dim, itertools.pairwise([0, *ends, frames]))
    size = x.static_size(dim, "splits")
    if isinstance(cuts, int):
        cuts = [n * (size // cuts) + min(n, size % cuts) for n in range(1, cuts)]
    parts = (range(size)[a:b] for a, b in itertools.pairwise([0, *static(cuts), size]))
    # The importer knows an empty part from its shape.
    return [narrow(x, dim, part.start, len(part)) if part else np.empty(0) for part in parts]


@aten("chunk", "unsafe_chunk", takes="self chunks dim")
def chunk(x: Array, chunks: int, dim: int) -> list[Array]:
    return split(x, -(-x.static_size(dim, "splits") // chunks), dim)


@aten("unbind", takes="self dim")
def unbind(x: Array, dim: int) -> list[Array]:
    return [select(x, dim, index) for index in range(x.static_size(dim, "loops"))]


@aten("cat", "concat", "concatenate", takes="tensors dim")
def cat(operands: Sequence[Operand], dim: int) -> Array:
    dtype = common_dtype(operands)
    parts = [cast(x, dtype) for x in operands if not isinstance(x, np.ndarray) or x.size]
    axis = parts[0].axis(dim)
    if all(part.time_axis != axis for part in parts):
        return join_static(parts, axis)
    growing = [index for index, part in enumerate(parts) if length.rate(part.shape[axis]) > 0]
    if len(growing) != 1:
        is_plain = all(part.time_axis == axis and part.axes[axis][0] == 0 for part in parts)
        is_plain &= len(growing) == len(parts)
        raise OneAfterAnother([part.isolated(axis) for part in parts] if is_plain else ())
    x = parts[growing[0]]
    for part in parts[growing[0] + 1 :]:
        if (value := repeated_value(part)) is None:
            raise unsupported("appends frames that differ from each other", "pad with one value")
        x = pad_with(x, axis, 0, part.shape[axis], value)
    for part in reversed(parts[: growing[0]]):
        value = repeated_value(part)
        x = pad_with(x, axis, part.shape[axis], 0, value or 0)
        if value is None:
            x = _overwrite_start(x.isolated(axis), axis, part)
    return x


def _overwrite_start(x: Array, axis: int, prefix: Array) -> Array:
    count, at = prefix.static_size(axis, "prepends"), positions(x.frames)
    return where(along(at < count, axis, x.rank), take(prefix, axis, at_most(at, count - 1)), x)


@aten("stack", takes="tensors dim")
def stack(operands: Sequence[Operand], dim: int) -> Array:
    return cat([lift(x).unsqueeze(dim) for x in operands], dim)


def _assign_frames(x: Array, new: Array, axis: int, first: int, step: int) -> Array:
    size, count, value = x.shape[axis], new.shape[axis], repeated_value(new)
    if value is not None and isinstance(count, int):
        at = arange(0, size, 1)
        inside = logical_and(at >= first, at < first + count * step)
    elif length.rate(count) * step == length.rate(size):
        inside = shifted(filled([count * step], True, BOOL), 0, -first, size, 0.0)
    else:
        raise unsupported("assigns to single frames", "build the result with `torch.cat`")
    if step > 1:
        inside = logical_and(inside, eq(remainder(arange(0, size, 1), step), first % step))
    if value is None:
        new = shifted(_stretch(new, axis, step, inner=True), axis, -first, size, 0.0)
    else:  # which needs no wait for a whole step
        new = lift(np.asarray(value, x.dtype))
    return where(along(inside, axis, x.rank), new, x)


@aten("slice_scatter", takes="self src dim start end step")
def slice_scatter(
    x: Operand, new: Operand, dim: int, start: Size | None, end: Size | None, step: int
) -> Array:
    x, new = lift(x), cast(new, x.dtype if isinstance(x, Array | np.ndarray) else np.dtype(float))
    axis, size = x.axis(dim), x.shape[dim]
    if length.same(new.shape[axis], size):
        return new
    if isinstance(size, Length):
        return _assign_frames(x, new, axis, fixed_offset(_clamped(start, size, 0), "assigns"), step)
    replaced = _static_range(size, start, end, step)
    order = np.arange(size)
    order[replaced] = size + np.arange(len(replaced))
    return take(cat([x, new], axis), axis, lift(order))


@aten("select_scatter", takes="self src dim index")
def select_scatter(x: Operand, new: Operand, dim: int, index: int) -> Array:
    lift(x).static_size(dim, "assigns to one frame")
    return slice_scatter(x, lift(new).unsqueeze(dim), dim, index, index + 1 or None, 1)


@aten("diff", takes="self n dim prepend append")
def diff(x: Array, order: int, dim: int, before: Operand | None, after: Operand | None) -> Array:
    if order:
        x = cat([part for part in (before, x, after) if part is not None], dim)
    minus = logical_xor if x.dtype == BOOL else sub
    for _ in range(order):
        x = minus(slice_axis(x, dim, 1, None), slice_axis(x, dim, None, -1))
    return x


@aten("pixel_shuffle", takes="self upscale_factor")
def pixel_shuffle(x: Array, factor: int) -> Array:
    x = x.split(-3, -1, factor, factor)
    return x.move(-3, -1).move(-4, -3).merge(-4, -3).merge(-2, -1)


@aten("pixel_unshuffle", takes="self downscale_factor")
def pixel_unshuffle(x: Array, factor: int) -> Array:
    x = x.split(-1, -1, factor).split(-3, -1, factor)
    return x.move(-3, -4).move(-1, -3).merge(-5, -3)


@aten("channel_shuffle", takes="self groups")
def channel_shuffle(x: Array, groups: int) -> Array:
    return x.split(1, groups, -1).move(1, 2).merge(1, 2)


# The importer casts each result to the dtype that it had offline.
aten("to", "_to_copy", "type_as", ignores="dtype other copy")(lift)
_ONE_LINERS: dict[str, Any] = {
    "alias clone contiguous detach lift_fresh_copy": lift,
    "view.default reshape _unsafe_view: self size|shape": lambda x, shape: x.reshape(shape),
    "view_as reshape_as: self other": lambda x, other: lift(x).reshape(other.shape),
    "expand_as: self other": lambda x, other: expand(x, other.shape),
    "copy: self src": lambda x, new: expand(new, x.shape),
    "flatten: self start_dim end_dim": lambda x, first, last: x.merge(first, last),
    "unflatten: self dim sizes": lambda x, dim, sizes: x.split(dim, *sizes),
    "unsqueeze: self dim": lambda x, dim: x.unsqueeze(dim),
    "permute: self dims": lambda x, order: x.permute(order),
    "t numpy_T": lambda x: x.permute(range(x.rank)[::-1]),
    "mT": lambda x: transpose(x, -1, -2),
}
aten_table(_ONE_LINERS)
