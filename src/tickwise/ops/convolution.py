"""Convolution and transposed convolution: windows, then a product."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tickwise.ir import Length, Size, Window
from tickwise.ops.array import Array, Operand, known_value
from tickwise.ops.builder import current
from tickwise.ops.linear import contract
from tickwise.ops.patches import patches, per_axis
from tickwise.ops.table import aten
from tickwise.ops.windows import shifted, window_count


def _without_dead_taps(window: Window, count: Size, size: Size) -> tuple[Window, slice]:
    """Drop the outer taps that only ever see padding, as on an axis shorter than the kernel."""
    if isinstance(size, Length) or isinstance(count, Length):
        return window, slice(None)
    starts = window.start + window.dilation * np.arange(window.size)
    live = np.flatnonzero((starts + (count - 1) * window.stride >= 0) & (starts < size))
    if not len(live):
        return window, slice(None)
    kept = Window(len(live), window.stride, window.dilation, int(starts[live[0]]), window.fill)
    return kept, slice(live[0], live[-1] + 1)


def _correlate(
    x: Array,
    weight: np.ndarray,
    bias: np.ndarray | None,
    geometry: Sequence[Window],
    counts: Sequence[Size],
    groups: int,
) -> Array:
    rank = len(geometry)
    trimmed = [
        _without_dead_taps(*side) for side in zip(geometry, counts, x.shape[-rank:], strict=True)
    ]
    weight = np.moveaxis(weight[(slice(None), slice(None), *(kept for _, kept in trimmed))], 1, -1)
    taps = range(x.rank, x.rank + rank)
    taken = patches(x, [window for window, _ in trimmed], counts, 0.0)
    # The time taps go first, because the others often merge with the channels into one run.
    order = sorted(range(rank), key=lambda i: x.rank - rank + i != x.time_axis)
    weight = weight.transpose(0, *(i + 1 for i in order), rank + 1)
    axes = [*(taps[i] for i in order), x.rank - rank - 1]
    return contract(taken, axes, weight, bias, groups).squeeze(*taps)


def _parameters(weight: Operand, bias: Operand | None) -> tuple[np.ndarray, np.ndarray | None]:
    return known_value(weight, "a kernel"), None if bias is None else known_value(bias, "a bias")


@aten("conv1d", "conv2d", "conv3d")
def conv(
    x: Array,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: str | Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Array:
    kernel, offsets = _parameters(weight, bias)
    rank = kernel.ndim - 2
    geometry, counts = [], []
    for i, (step, gap) in enumerate(
        zip(per_axis(stride, rank), per_axis(dilation, rank), strict=True)
    ):
        taps = kernel.shape[2 + i]
        if isinstance(padding, str):
            total = (taps - 1) * gap if padding == "same" else 0
        else:
            total = 2 * per_axis(padding, rank)[i]
        geometry.append(Window(taps, step, gap, -(total // 2), 0.0))
        counts.append(window_count(x.shape[i - rank], geometry[-1], total - total // 2))
    return _correlate(x, kernel, offsets, geometry, counts, groups)


@aten("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Array,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Array:
    """In polyphase form: an ordinary convolution that gives `stride` outputs per input."""
    kernel, offsets = _parameters(weight, bias)
    rank = kernel.ndim - 2
    strides, crops, extras, gaps = (
        per_axis(values, rank) for values in (stride, padding, output_padding, dilation)
    )
    geometry, counts, sizes = [], [], []
    for i, (step, crop, extra, gap) in enumerate(zip(strides, crops, extras, gaps, strict=True)):
        size, span = x.shape[i - rank], (kernel.shape[2 + i] - 1) * gap + 1
        # Taps that no phase uses are skipped, so that a dilated kernel stays sparse.
        skip = gap // step if gap % step == 0 else 1
        taps = (span - 1) // (step * skip) + 1
        geometry.append(Window(taps, 1, skip, -(taps - 1) * skip, 0.0))
        sizes.append((size - 1) * step + span - 2 * crop + extra)
        counts.append(size + max(0, -((crop - span - extra) // step) - 1))
        current().require(sizes[-1] - 1, "enough frames for one output", too_short=True)
    phased = _phases(kernel, groups, strides, gaps, geometry)
    if offsets is not None:
        offsets = np.broadcast_to(
            offsets.reshape(groups, 1, -1), (groups, math.prod(strides), kernel.shape[1])
        ).ravel()
    y = _correlate(x, phased, offsets, geometry, counts, groups)
    channel = x.rank - rank - 1
    y = y.split(channel, groups, *strides, -1)
    spatial = [(channel + rank + 2 + i, channel + 1 + i) for i in range(rank)]
    y = y.permute([*range(channel + 1), channel + rank + 1, *(a for pair in spatial for a in pair)])
    for axis in range(channel, x.rank):
        y = y.merge(axis, axis + 1)
    for i, (crop, size) in enumerate(zip(crops, sizes, strict=True)):
        y = shifted(y, channel + 1 + i, crop, size)
    return y


def _phases(
    kernel: np.ndarray,
    groups: int,
    strides: Sequence[int],
    gaps: Sequence[int],
    geometry: Sequence[Window],
) -> np.ndarray:
    """A transposed kernel as an ordinary one whose outputs are [group, *phases, channel]."""
    inputs, outputs, *size = kernel.shape
    taps = [window.size for window in geometry]
    phased = np.zeros((groups, *strides, outputs, inputs // groups, *taps), kernel.dtype)
    grouped = kernel.reshape(groups, inputs // groups, outputs, *size).swapaxes(1, 2)
    for index in np.ndindex(*size):
        places = [divmod(k * gap, step) for k, gap, step in zip(index, gaps, strides, strict=True)]
        phase = [phase for _, phase in places]
        tap = [
            w.size - 1 - back // w.dilation for (back, _), w in zip(places, geometry, strict=True)
        ]
        phased[(slice(None), *phase, ..., *tap)] = grouped[(..., *index)]
    return phased.reshape(-1, inputs // groups, *taps)


@aten("convolution")
def convolution(x: Array, weight: Operand, bias: Operand | None, *options: Any) -> Array:
    stride, padding, dilation, transposed, output_padding, groups = options
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


@aten("im2col")
def im2col(x: Array, *options: Sequence[int]) -> Array:
    geometry = [
        Window(size, step, gap, -pad, 0.0)
        for size, gap, pad, step in zip(*(per_axis(option, 2) for option in options), strict=True)
    ]
    counts = [window_count(n, w, -w.start) for n, w in zip(x.shape[-2:], geometry, strict=True)]
    taken = patches(x, geometry, counts, 0.0)
    return taken.move(-1, -4).move(-1, -4).merge(-5, -3).merge(-2, -1)
