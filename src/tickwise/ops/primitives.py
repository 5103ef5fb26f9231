"""The primitives that are not pointwise, each with its shape rule.

They work on IR tensors, whose axis 0 is time. Axis numbers count that axis.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tickwise.ir import FLOAT, INDEX, Graph, Length, Node, Size, Tensor, Window, constant
from tickwise.ops.builder import current
from tickwise.ops.table import Role, primitive

RESHAPE = primitive("reshape", Role.VIEW)
TRANSPOSE = primitive("transpose", Role.VIEW)
EXPAND = primitive("expand", Role.VIEW)
SLIDE = primitive("slide", Role.VIEW)
CONCAT = primitive("concat", Role.JOIN)
DENSE = primitive("dense", Role.TILED)
REDUCE = primitive("reduce", Role.TILED)
TAKE = primitive("take", Role.OPAQUE)
ATTEND = primitive("attend", Role.OPAQUE)
WINDOW = primitive("window", Role.WINDOW)
UNFOLD = primitive("unfold", Role.UNFOLD)
SCAN = primitive("scan", Role.SCAN)
POSITION = primitive("position", Role.SOURCE)
REPEAT = primitive("repeat", Role.SOURCE)
REMEMBER = primitive("remember", Role.STATE)
TAPS = primitive("taps", Role.STATE)

Reduction: TypeAlias = Literal["sum", "max", "min"]


def producer(x: Tensor, op: str) -> Node | None:
    node = current().producers.get(x)
    return node if node is not None and node.op == op else None


def unreshaped(x: Tensor) -> Tensor:
    node = producer(x, RESHAPE)
    return x if node is None else node.inputs[0]


def joint_frames(inputs: Sequence[Tensor]) -> Size | None:
    """The length of a result that needs the same frame of every input."""
    lengths = [x.frames for x in inputs if x.frames is not None]
    for other in lengths[1:]:
        current().require_equal(lengths[0], other, "branches of equal length")
    return lengths[0] if lengths else None


def _shared_edge_pad(inputs: Sequence[Tensor]) -> Node | None:
    """The reflect or replicate pad on time that every input with a time axis comes from."""
    pads = [producer(x, WINDOW) for x in inputs if x.frames is not None]
    forms = {pad and (pad.attrs["window"], pad.inputs[0].frames, pad.output.frames) for pad in pads}
    if len(forms) != 1 or (pad := pads[0]) is None:
        return None
    geometry = pad.attrs["window"]
    return pad if geometry.size == geometry.stride == 1 and isinstance(geometry.fill, str) else None


def framewise(
    op: str, inputs: Sequence[Tensor], frame: Sequence[int], dtype: np.dtype[Any], /, **attrs: Any
) -> Tensor:
    if (pad := _shared_edge_pad(inputs)) is not None:
        # Copies of frames can as well be made afterwards. The pad then meets the next window,
        # which absorbs it; left on its own, it would delay the stream by its width.
        unpadded = [x if x.frames is None else current().producers[x].inputs[0] for x in inputs]
        y = framewise(op, unpadded, frame, dtype, **attrs)
        return window(y, pad.attrs["window"], pad.output.frames or 0)
    return current().emit(op, inputs, Tensor(joint_frames(inputs), tuple(frame), dtype), **attrs)


def reshape(x: Tensor, frame: Sequence[int]) -> Tensor:
    if x.frame == tuple(frame):
        return x
    if x.value is not None:
        return constant(x.value.reshape(frame))
    x = unreshaped(x)
    return x if x.frame == tuple(frame) else framewise(RESHAPE, [x], frame, x.dtype)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """`order` lists every axis but time."""
    frame = [x.frame[axis - 1] for axis in order]
    moved = [axis for axis in order if x.frame[axis - 1] != 1]
    if moved == sorted(moved):
        return reshape(x, frame)
    if x.value is not None:
        return constant(x.value.transpose(0, *order)[0])
    return framewise(TRANSPOSE, [x], frame, x.dtype, order=(0, *order))


def expand(x: Tensor, frame: Sequence[int]) -> Tensor:
    if x.frame == tuple(frame):
        return x
    if x.value is not None:
        return constant(np.broadcast_to(x.value[0], frame))
    return framewise(EXPAND, [x], frame, x.dtype)


def slide(x: Tensor, axis: int, window: Window, count: int) -> Tensor:
    """Replace a static axis by two: `count` windows, and the taps of each."""
    frame = (*x.frame[: axis - 1], count, window.size, *x.frame[axis:])
    if x.value is not None:
        starts = window.start + window.stride * np.arange(count)[:, None]
        return constant(x.value.take(starts + window.dilation * np.arange(window.size), axis)[0])
    if count * window.size == x.frame[axis - 1] and 1 in (count, window.size):
        return reshape(x, frame)
    if window.size == window.stride == 1 and (part := _joined_part(x, axis, window.start, count)):
        return reshape(part, frame)
    return framewise(SLIDE, [x], frame, x.dtype, axis=axis, window=window)


def _joined_part(x: Tensor, axis: int, start: int, count: int) -> Tensor | None:
    """The input of a concatenation that is exactly this range of its result."""
    node = producer(unreshaped(x), CONCAT)
    if node is None:
        return None
    at, whole = node.attrs["axis"] - 1, node.output.frame
    if (math.prod(whole[:at]), whole[at]) != (math.prod(x.frame[: axis - 1]), x.frame[axis - 1]):
        return None
    for part in node.inputs:
        if (0, part.frame[at], part.frames) == (start, count, x.frames):
            return part
        start -= part.frame[at]
    return None


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    frame = list(parts[0].frame)
    frame[axis - 1] = sum(part.frame[axis - 1] for part in parts)
    return framewise(CONCAT, parts, frame, parts[0].dtype, axis=axis)


def dense(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    """`x[..., *taps, channels]` times a constant `weight[outputs, *taps, channels / groups]`."""
    outputs, *depth = weight.frame
    frame = (*x.frame[: len(x.frame) - len(depth)], outputs)
    return framewise(DENSE, [x, weight, bias], frame, FLOAT, groups=groups)


def reduce(how: Reduction, factors: Sequence[Tensor], axes: Sequence[int]) -> Tensor:
    """Reduce one tensor, or the broadcast product of two, over static axes."""
    full = np.broadcast_shapes(*(x.frame for x in factors))
    frame = [size for axis, size in enumerate(full, 1) if axis not in axes]
    return framewise(REDUCE, factors, frame, factors[0].dtype, how=how, axes=tuple(sorted(axes)))


def take(table: Tensor, index: Tensor) -> Tensor:
    """Rows of `table[entries, ...]`. An index out of range gives NaN, or 0 in other dtypes."""
    return framewise(TAKE, [table, index], (*index.frame, *table.frame[1:]), table.dtype)


def attend(query: Tensor, keys: Tensor, values: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    """Softmax attention of `query[heads, sharing, d]` over `keys[first:stop, heads, d]`."""
    frame = (*query.frame[:2], values.frame[2])
    return framewise(ATTEND, [query, keys, values, first, stop], frame, FLOAT)


def window(x: Tensor, geometry: Window, frames: Size) -> Tensor:
    """`frames` windows over time. Their taps form a new axis 1, unless there is only one."""
    if geometry == Window() and frames == x.frames:
        return x
    frame = x.frame if geometry.size == 1 else (geometry.size, *x.frame)
    return current().emit(WINDOW, [x], Tensor(frames, frame, x.dtype), window=geometry)


def unfold(x: Tensor) -> Tensor:
    """Merge axis 1 into time."""
    assert x.frames is not None
    if x.frame[0] == 1:
        return reshape(x, x.frame[1:])
    return current().emit(UNFOLD, [x], Tensor(x.frames * x.frame[0], x.frame[1:], x.dtype))


def scan(
    body: Graph, sequences: Sequence[Tensor], carries: Sequence[Tensor], axis: int, reverse: bool
) -> list[Tensor]:
    """Run `body(*items, *carries) -> carries` along time or axis 1, and stack each carry."""
    frames = joint_frames([*sequences, *carries])
    steps = sequences[0].frame[:axis]
    outputs = [Tensor(frames, (*steps, *carry.frame), carry.dtype) for carry in carries]
    current().add(SCAN, [*sequences, *carries], outputs, body=body, axis=axis, reverse=reverse)
    return outputs


def position(frames: Length) -> Tensor:
    """The index of each frame."""
    return current().emit(POSITION, [], Tensor(frames, (), INDEX))


def repeat(x: Tensor, frames: Size) -> Tensor:
    """A static tensor, in every frame."""
    return current().emit(REPEAT, [x], Tensor(frames, x.frame, x.dtype))
