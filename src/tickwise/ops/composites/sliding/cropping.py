"""Moves a crop on time up to the edge pad whose frames it drops.

Copies of the first frames have to wait for them. If they are only cropped again, as in an
upsampler that pads, filters and trims, that wait would delay the whole stream for nothing.
"""

import dataclasses
import functools
from collections.abc import Callable

from tickwise.ir import Role, Size, Tensor, Window
from tickwise.ops import primitives
from tickwise.ops.builder import current
from tickwise.ops.primitives.base import primitive_of
from tickwise.ops.primitives.time import TimeWindow, Unfold

_MOST_STEPS = 16
_FRAMEWISE = (Role.POINTWISE, Role.VIEW, Role.JOIN, Role.TILED)

Reader = Callable[[Tensor, Window, Size], Tensor]


def _is_edge_pad(x: Tensor) -> bool:
    if (found := primitives.window_behind(x)) is None:
        return False
    window = found[0]
    return window.size == window.stride == 1 and window.start < 0 and isinstance(window.fill, str)


def cropped_early(x: Tensor, start: int, count: Size, read: Reader) -> Tensor | None:
    """These frames of `x`, computed without the others; None if no edge pad gains by it.

    `read` takes windows of a tensor, through the pad that produced it where it can.
    """
    producers = current().producers

    @functools.cache
    def follows_edge_pad(y: Tensor, steps: int) -> bool:
        if (node := producers.get(y)) is None or not steps:
            return False
        if isinstance(node.op, TimeWindow):
            return _is_edge_pad(node.inputs[0])
        timed = [source for source in node.inputs if source.frames is not None]
        passes = isinstance(node.op, Unfold) or node.op.role in _FRAMEWISE
        return passes and bool(timed) and all(follows_edge_pad(z, steps - 1) for z in timed)

    @functools.cache
    def crop(y: Tensor, first: int, frames: Size) -> Tensor:
        node = producers[y]
        if isinstance(node.op, TimeWindow):
            window = node.op.window
            later = dataclasses.replace(window, start=window.start + first * window.stride)
            return read(node.inputs[0], later, frames)
        if isinstance(node.op, Unfold):
            parts = node.inputs[0].frame[0]
            whole, rest = divmod(first, parts)
            coarse = crop(node.inputs[0], whole, (frames + rest + parts - 1) // parts)
            return primitives.window(primitives.unfold(coarse), Window(start=rest), frames)
        sources = [z if z.frames is None else crop(z, first, frames) for z in node.inputs]
        return primitives.framewise(primitive_of(node), sources, y.frame, y.dtype)

    return crop(x, start, count) if follows_edge_pad(x, _MOST_STEPS) else None
