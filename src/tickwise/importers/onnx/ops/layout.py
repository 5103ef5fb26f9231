"""Ops that make, reshape, cut and join tensors without computing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tickwise.errors import CaptureError, Refusal, not_streamable, unsupported
from tickwise.importers.dispatch import held_back_lowering
from tickwise.importers.onnx import arithmetic
from tickwise.importers.onnx.call import (
    Call,
    as_array,
    check,
    check_broadcast,
    check_size,
    checked_axes,
    empty_tensor,
    frozen,
    lowers,
    same_size,
    shown,
    too_large,
)
from tickwise.importers.onnx.part import EXPORT_FIX
from tickwise.importers.onnx.values import Empty, Parts, Stacked, computed_dtype, shape_of
from tickwise.ir import FLOAT, INDEX, Length, Size
from tickwise.ops.array import Array, length_as_value, lift, static
from tickwise.ops.broadcast import two_time_axes
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise.pointwise import cast
from tickwise.ops.composites.indexing import shapes
from tickwise.ops.composites.indexing.gather import arange, take
from tickwise.ops.composites.sliding.windows import filled
from tickwise.ops.table import ATEN


@lowers("Constant")
def constant(call: Call) -> np.ndarray:
    check(len(call.named) == 1, "needs one value")
    ((name, value),) = call.named.items()
    if "string" in name:
        raise unsupported(f"holds a {name}", "store a tensor of numbers")
    return np.asarray(value, FLOAT if "float" in name else INDEX if "int" in name else None)


def _shape(call: Call) -> tuple[Size, ...]:
    x = call[0]
    if isinstance(x, shapes.FirstFrames):
        if not x.count:
            raise not_streamable(x.reason, x.fix)
        current().require(x.source.shape[x.axis] - x.count, f"at least {x.count} frames")
    return shape_of(x)


lowers("Shape")(lambda call: arithmetic.sizes(_shape(call)[call["start"] : call["end"]]))
lowers("Size")(lambda call: arithmetic.sizes(arithmetic.product(_shape(call))))


def _new_shape(call: Call, key: int) -> list[Size]:
    shape = call.sizes(key) or []
    check_size(shape)
    if sum(isinstance(size, Length) for size in shape) > 1:
        raise two_time_axes()
    return shape


@lowers("ConstantOfShape")
def constant_of_shape(call: Call) -> Array | Empty:
    shape, value = _new_shape(call, 0), call["value"]
    value = np.zeros(1, FLOAT) if value is None else value
    check(value.size == 1, "needs one value")
    dtype = computed_dtype(value.dtype)
    return Empty(tuple(shape), dtype) if 0 in shape else filled(shape, value.item(), dtype)


@lowers("Range")
def count_up(call: Call) -> Array:
    call.ignore("stash_type")  # for 16-bit floats
    ends = [call.sizes(index) or [] for index in range(3)]
    check(all(len(each) == 1 for each in ends), "needs three single numbers")
    (start,), (limit,), (step,) = ends
    finite = all(isinstance(n, Length) or math.isfinite(n) for n in (start, step))
    check(finite and step != 0, f"counts from {start} in steps of {step}")
    if isinstance(limit, float):
        raise length_as_value()
    return cast(arange(start, limit, step), computed_dtype(call[0].dtype))


def resolved_shape(call: Call, own: Sequence[Size]) -> list[Size]:
    """What `Reshape` asks for, with its zeros replaced."""
    asked, keeps_zeros = call.sizes(1) or [], call["allowzero"]
    copied = [axis for axis, size in enumerate(asked) if size == 0 and not keeps_zeros]
    check(max(copied, default=-1) < len(own), f"cannot reshape {shown(own)} to {shown(asked)}")
    return [own[axis] if axis in copied else size for axis, size in enumerate(asked)]


def reshaped(x: Array, shape: Sequence[Size]) -> Array:
    problem = f"cannot reshape {shown(x.shape)} to {shown(shape)}"
    fixed = [size for size in shape if isinstance(size, int) and size != -1]
    check(list(shape).count(-1) < 2 and min(fixed, default=1) > 0, problem)
    growing = [size for size in shape if isinstance(size, Length)]
    if x.time_axis is None:
        if growing:
            raise frozen(x.tensor.frame_size // math.prod(fixed), "it reshapes a fixed tensor")
        count, rest = divmod(x.tensor.frame_size, math.prod(fixed))
        check(not rest and (count == 1 or -1 in shape), problem)
        return x.reshape(shape)
    if not growing and -1 not in shape:
        frames = math.prod(fixed) // x.tensor.frame_size
        raise frozen(frames, f"it reshapes time to the constant shape {shown(shape)}")
    check_size(fixed)
    if len(growing) == 1 and growing[0].rate:
        left = x.tensor.frame_size * x.frames.rate / (growing[0].rate * math.prod(fixed))
        if left != 1 and (-1 not in shape or left.denominator > 1):
            raise Refusal(CaptureError, f"{problem} for every length T", EXPORT_FIX)
    elif len(growing) == 1:  # a padding's worth of frames
        check(-1 not in shape, problem)
    y = x.reshape(shape)
    for found, wanted in zip(y.shape, shape, strict=True):
        if wanted != -1:
            same_size(found, wanted, "its shapes")
    return y


lowers("Reshape")(lambda call: reshaped(call.array(), resolved_shape(call, call.array().shape)))


@lowers("Flatten")
def flatten(call: Call) -> Array:
    x, axis = call.array(), call["axis"]
    check(-x.rank <= axis <= x.rank, f"has an axis of {axis}")
    sides = x.axes[:axis], x.axes[axis:]
    return Array(x.tensor, tuple(sum(groups, ()) for groups in sides))


@lowers("Squeeze")
def squeeze(call: Call) -> Array:
    x = call.array()
    axes = call.distinct_axes(x.rank)
    for axis in axes:
        same_size(x.shape[axis], 1, "the axes that it drops")
    return shapes.squeeze(x, axes or None)


@lowers("Unsqueeze")
def unsqueeze(call: Call) -> Array:
    x, axes = call.array(), call.ints("axes") or []
    for axis in sorted(checked_axes(axes, x.rank + len(axes))):
        x = x.unsqueeze(axis)
    return x


@lowers("Transpose")
def transpose(call: Call) -> Array:
    x = call.array()
    order = call.axes(x.rank, "perm") or range(x.rank)[::-1]
    check(len(order) == x.rank, f"has a `perm` of {order} for shape {shown(x.shape)}")
    return x.permute(order)


@lowers("Expand")
def expand(call: Call) -> Array | Empty:
    x, shape = call.array(), _new_shape(call, 1)
    check_broadcast(x.shape, shape)
    rank = max(x.rank, len(shape))
    x, shape = x.with_rank(rank), [*[1] * (rank - len(shape)), *shape]
    if 0 in shape:
        return Empty(
            tuple(b if a == 1 else a for a, b in zip(x.shape, shape, strict=True)), x.dtype
        )
    return shapes.expand(x, shape)


@lowers("Tile")
def tile(call: Call) -> Array:
    x, times = call.array(), _new_shape(call, 1)
    check(len(times) == x.rank, f"repeats {shown(x.shape)} {shown(times)} times")
    if 0 in times:
        raise empty_tensor()
    check_size([*x.shape, *times])
    return shapes.repeat(x, times)


def _joined(values: Sequence[Any], axis: int) -> Any:
    found = [shape_of(x) for x in values]
    check(len(set(map(len, found))) == 1, "joins tensors that differ in their number of axes")
    (axis,) = checked_axes([axis], len(found[0]))
    kept = [x for x, shape in zip(values, found, strict=True) if 0 not in shape]
    for shape in found[1:]:
        for other, sizes in enumerate(zip(found[0], shape, strict=True)):
            if other != axis:
                same_size(*sizes, "its inputs")
    parts: list[Any] = [x if isinstance(x, shapes.FirstFrames) else as_array(x) for x in kept]
    if len(parts) < 2:
        return (parts or values)[0]
    return (held_back_lowering("cat", parts) or shapes.cat)(parts, axis)


lowers("Concat")(lambda call: _joined(call.inputs, call["axis"]))


def on_first_frames(call: Call) -> Any:
    if call.op == "Concat":
        return _joined(call.inputs, call["axis"])
    sizes = _new_shape(call, 1)
    if set(sizes) == {1} and len(sizes) == call[0].source.rank:
        return call[0]
    if call.op == "Tile":
        return shapes.on_first_frames("repeat", call[0], sizes)
    return shapes.on_first_frames("expand", call[0], [-1 if n == 1 else n for n in sizes])


def _without(x: Array, axis: int) -> Empty:
    return Empty((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype)


def _sliced(x: Array, axis: int, start: Size, end: Size, step: int) -> Array | Empty:
    size = x.shape[axis]
    check(step != 0, "has a step of 0")
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        # Going backwards, ONNX moves a start from before the first entry onto it.
        kept = range(size)[max(start, -size) : end : step]
        if not kept:
            return _without(x, axis)
        if step < 0:
            return take(x, axis, lift(np.array(kept)))
        return shapes.slice_axis(x, axis, kept.start, kept.stop, min(step, size))
    if step < 0:
        raise not_streamable("reverses time", "remove the backward pass over time")
    first, stop = (
        n if isinstance(n, Length) or abs(n) < arithmetic.NO_END else size if n > 0 else 0
        for n in (start, end)
    )
    if first == stop or stop == 0:
        return _without(x, axis)
    if isinstance(size, int) and isinstance(stop, Length) and stop.rate <= 0:
        raise length_as_value()
    return shapes.slice_axis(x, axis, first, stop, step)


@lowers("Slice")
def slice_axes(call: Call) -> Any:
    x: Any = call.array()
    if (rounds := current().rounds) and x.time_axis is not None and isinstance(call[1], Array):
        is_time = (call.axes(x.rank) or [0]) == [x.time_axis] and call.ints("steps") in (None, [1])
        if is_time and call[1].tensor.value is None:
            return rounds.frames_of(x, call.array(1), call.array(2))
    starts, ends = call.sizes("starts") or [], call.sizes("ends") or []
    axes = call.axes(x.rank) or checked_axes(range(len(starts)), x.rank)
    steps = call.ints("steps") or [1] * len(starts)
    check(len(starts) == len(ends) == len(axes) == len(steps), "has bounds of unequal counts")
    # Time goes last, since what is left of it may be held back.
    bounds = zip(axes, starts, ends, steps, strict=True)
    for axis, start, end, step in sorted(bounds, key=lambda each: each[0] == x.time_axis):
        x = _sliced(as_array(x), axis, start, end, step)
    return x


def _split(x: Array, axis: int, sizes: Sequence[Size]) -> list[Any]:
    same_size(sum(sizes), x.shape[axis], "its parts")
    check(all(isinstance(n, Length) or n >= 0 for n in sizes), f"splits into {shown(sizes)}")
    parts = iter(shapes.split_with_sizes(x, [n for n in sizes if n != 0], axis))
    return [_without(x, axis) if n == 0 else next(parts) for n in sizes]


def _pieces(total: int, each: int) -> list[Size]:
    check(each > 0, f"splits {total} entries into pieces of {each}")
    if total // each >= 1 << 12:
        raise too_large(f"a split into {total // each} pieces")
    return [min(each, total - start) for start in range(0, total, each)]


@lowers("Split")
def split(call: Call) -> list[Any]:
    x, count = call.array(), len(call.node.output)
    axis, sizes = call.axis(x.rank), call.sizes("split")
    if not sizes:
        total = x.static_size(axis, "splits")
        sizes = _pieces(total, -(-total // count))
    check(len(sizes) == count == (call["num_outputs"] or count), f"has {count} outputs")
    return _split(x, axis, sizes)


@lowers("SplitToSequence")
def split_to_sequence(call: Call) -> Parts:
    x = call.array()
    axis, sizes = call.axis(x.rank), call.sizes("split")
    if sizes is None or not call["split"].shape:
        sizes = _pieces(x.static_size(axis, "splits"), static(sizes or [1])[0])
    parts = _split(x, axis, sizes)
    drops_axis = not call["keepdims"] and call["split"] is None
    return Parts(y.squeeze(axis) if drops_axis else y for y in parts)


def _sequence(call: Call) -> Parts:
    check(isinstance(call[0], Parts), "needs a sequence")
    return Parts(call[0])


@lowers("SequenceAt")
def sequence_at(call: Call) -> Any:
    parts = _sequence(call)
    return parts[checked_axes([call.integer(1)], len(parts))[0]]


@lowers("SequenceInsert")
def sequence_insert(call: Call) -> Parts:
    parts = list(_sequence(call))
    position = call.integer(2, len(parts))
    check(abs(position) <= len(parts), f"inserts at {position} among {len(parts)} tensors")
    parts.insert(position, call[1])
    return Parts(parts)


@lowers("SequenceEmpty")
def sequence_empty(call: Call) -> Parts:
    call.ignore("dtype")
    return Parts()


lowers("SequenceConstruct")(lambda call: Parts(call.inputs))
lowers("SequenceLength")(lambda call: np.array(len(_sequence(call)), INDEX))


@lowers("ConcatFromSequence")
def concat_from_sequence(call: Call) -> Any:
    if isinstance(call[0], Stacked):
        x, is_new = call[0].array, call["new_axis"]
        axis = call.axis(x.rank - 1 + is_new)
        return x.move(0, axis) if is_new else x.move(0, axis).merge(axis, axis + 1)
    parts, axis = list(_sequence(call)), call["axis"]
    check(len({x.dtype for x in parts}) == 1, "needs tensors of one type")
    if call["new_axis"]:
        (axis,) = checked_axes([axis], len(parts[0].shape) + 1)
        parts = [as_array(x).unsqueeze(axis) for x in parts]
    return _joined(parts, axis)


@lowers("DepthToSpace", "SpaceToDepth")
def move_blocks(call: Call) -> Array:
    x, (size,) = call.array(), call.per_axis("blocksize", 1, 1)
    check(x.rank == 4, f"needs 4 axes, got shape {shown(x.shape)}")
    channels = x.static_size(1, "shuffles")
    depth_first = call["mode"] is None or call.choice("mode", "DCR", "CRD") == "DCR"
    if call.op == "DepthToSpace":
        check(channels % size**2 == 0, f"cannot spread {channels} channels over blocks of {size}")
        return shapes.pixel_shuffle(shapes.channel_shuffle(x, size**2) if depth_first else x, size)
    check(all(isinstance(n, Length) or n % size == 0 for n in x.shape[2:]), "has partial blocks")
    y = shapes.pixel_unshuffle(x, size)
    return shapes.channel_shuffle(y, channels) if depth_first else y


@lowers("Trilu")
def triangle(call: Call) -> Array:
    y: Array = ATEN["triu" if call["upper"] else "tril"](call.array(0, 2), call.integer("k"))
    return y
