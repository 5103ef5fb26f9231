"""The primitives that change the time axis. Streamify replaces them, so they need no reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.ir import BOOL, INDEX, Length, Node, Role, Size, Tensor, Window, length
from tickwise.ops.builder import current
from tickwise.ops.primitives.base import Primitive, gives, joint_frames, need, producer


def check_window(window: Window, dtype: np.dtype[Any]) -> None:
    need(min(window.size, window.stride, window.dilation) > 0, "its window is empty")
    fill = window.fill
    if isinstance(fill, float):
        if dtype.kind == "f":
            fits = not math.isfinite(fill) or abs(fill) <= float(np.finfo(dtype).max)
        else:
            low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fits = low <= fill <= high
        need(fits, f"it pads {dtype} with {fill}")
    else:
        need(fill in (None, "reflect", "replicate"), "its padding is unknown")


@dataclass(frozen=True)
class TimeWindow(Primitive):
    """Pads, crops, strides and takes taps along time, all in one."""

    window: Window
    name, role, is_framewise = "window", Role.TIME, False

    def check(self, node: Node, x: Tensor) -> None:
        y, window = node.output, self.window
        check_window(window, x.dtype)
        rate = length.rate(y.frames or 0) * window.stride
        fits = isinstance(x.frames, Length) and rate == x.frames.rate
        need(fits, "its stride does not fit the rates")
        gives(y, x.frame if window.size == 1 else (window.size, *x.frame), x.dtype)

    def delay(self, node: Node, delays: Sequence[int], earliest: Callable[[], int]) -> int:
        return max((delays[0] + self.window.last_tap) // self.window.stride, earliest())

    def frames_read(self, node: Node, frames: np.ndarray) -> list[np.ndarray]:
        first = self.window.start + frames * self.window.stride
        return [first, first + self.window.span - 1]


def window(x: Tensor, geometry: Window, frames: Size) -> Tensor:
    """`frames` windows over time. Their taps form a new axis 1, unless there is only one."""
    if geometry == Window() and frames == x.frames:
        return x
    frame = x.frame if geometry.size == 1 else (geometry.size, *x.frame)
    return current().emit(TimeWindow(geometry), [x], Tensor(frames, frame, x.dtype))


def window_behind(x: Tensor) -> tuple[Window, Tensor] | None:
    """The window and its input, if one made `x`."""
    found = producer(x, TimeWindow)
    return found and (found[0].window, found[1].inputs[0])


def framewise(
    op: Primitive, inputs: Sequence[Tensor], frame: Sequence[int], dtype: np.dtype[Any]
) -> Tensor:
    """Add an op that needs the same frame of each input, and gives frames of this shape."""
    timed = [x for x in inputs if x.frames is not None]
    pads = [window_behind(x) for x in timed]
    forms = {pad and (pad[0], pad[1].frames, x.frames) for pad, x in zip(pads, timed, strict=True)}
    pad = pads[0][0] if len(forms) == 1 and pads[0] is not None else Window()
    if pad.size == pad.stride == 1 and isinstance(pad.fill, str):
        # Copies of frames can as well be made afterwards. The pad then meets the next window,
        # which absorbs it; left on its own, it would delay the stream by its width.
        unpadded = [x if x.frames is None else current().producers[x].inputs[0] for x in inputs]
        return window(framewise(op, unpadded, frame, dtype), pad, timed[0].frames or 0)
    return current().emit(op, inputs, Tensor(joint_frames(inputs), tuple(frame), dtype))


class Unfold(Primitive):
    """Merges axis 1 into time."""

    name, role, is_framewise = "unfold", Role.TIME, False

    def check(self, node: Node, x: Tensor) -> None:
        y = node.output
        fits = x.frames is not None and bool(x.frame) and y.frames == x.frames * x.frame[0]
        need(fits, "its output has the wrong length")
        gives(y, x.frame[1:], x.dtype)

    def delay(self, node: Node, delays: Sequence[int], earliest: Callable[[], int]) -> int:
        return delays[0] * node.inputs[0].frame[0]

    def frames_read(self, node: Node, frames: np.ndarray) -> list[np.ndarray]:
        return [frames // node.inputs[0].frame[0]]


class _Source(Primitive):
    """It waits for no input."""

    role = Role.TIME

    def delay(self, node: Node, delays: Sequence[int], earliest: Callable[[], int]) -> int:
        return earliest()


class Position(_Source):
    """The index of each frame."""

    name = "position"

    def check(self, node: Node) -> None:
        need(node.output.frames is not None, "its output needs a time axis")
        gives(node.output, (), INDEX)


def position(frames: Length) -> Tensor:
    return current().emit(Position(), [], Tensor(frames, (), INDEX))


class Repeat(_Source):
    """A static tensor, in every frame."""

    name = "repeat"

    def check(self, node: Node, x: Tensor) -> None:
        need(x.frames is None and node.output.frames is not None, "it must add a time axis")
        gives(node.output, x.frame, x.dtype)


def repeat(x: Tensor, frames: Size) -> Tensor:
    return current().emit(Repeat(), [x], Tensor(frames, x.frame, x.dtype))
