"""Convolution and transposed convolution: windows, then a product."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.ir import Length, Size, Window
from tickwise.ops.array import Array, Operand, known_value
from tickwise.ops.builder import current
from tickwise.ops.composites.indexing.join import join_static
from tickwise.ops.composites.indexing.shapes import expand
from tickwise.ops.composites.products.linear import contract
from tickwise.ops.composites.sliding.patches import patches, per_axis
from tickwise.ops.composites.sliding.windows import shifted, window_count
from tickwise.ops.table import aten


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


@aten("conv1d", "conv2d", "conv3d", takes="self weight bias stride padding dilation groups")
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


@aten(
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    takes="self weight bias stride padding output_padding groups dilation",
)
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
    """In polyphase form: ordinary convolutions that give `stride` outputs per input."""
    kernel, offsets = _parameters(weight, bias)
    rank = kernel.ndim - 2
    strides, crops, extras, gaps = (
        per_axis(values, rank) for values in (stride, padding, output_padding, dilation)
    )
    runs, counts, sizes = [], [], []
    for i, (step, crop, extra, gap) in enumerate(zip(strides, crops, extras, gaps, strict=True)):
        size, span = x.shape[i - rank], (kernel.shape[2 + i] - 1) * gap + 1
        runs.append(_phase_runs(kernel.shape[2 + i], step, gap))
        sizes.append((size - 1) * step + span - 2 * crop + extra)
        counts.append(size + max(0, -((crop - span - extra) // step) - 1))
        current().require(sizes[-1] - 1, "enough frames for one output", too_short=True)
    channel = x.rank - rank - 1
    kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
    offsets = None if offsets is None else offsets.reshape(groups, -1)

    def phases(chosen: Sequence[_Phases]) -> Array:
        """[..., group, *phases, channel, *counts]"""
        if len(chosen) == rank:
            return _convolve_phases(x, kernel, offsets, chosen, counts)
        parts = [phases([*chosen, run]) for run in runs[len(chosen)]]
        return parts[0] if len(parts) == 1 else join_static(parts, channel + 1 + len(chosen))

    y = phases([])
    spatial = [(channel + rank + 2 + i, channel + 1 + i) for i in range(rank)]
    y = y.permute([*range(channel + 1), channel + rank + 1, *(a for pair in spatial for a in pair)])
    for axis in range(channel, x.rank):
        y = y.merge(axis, axis + 1)
    for i, (crop, size) in enumerate(zip(crops, sizes, strict=True)):
        y = shifted(y, channel + 1 + i, crop, size)
    return y


@dataclass(frozen=True)
class _Phases:
    """Neighbouring outputs of a stride that read the same inputs along one axis."""

    window: Window
    taps: np.ndarray  # [phase, tap of the window]: an index into the kernel


def _phase_runs(size: int, step: int, gap: int) -> list[_Phases]:
    """Each reads only the inputs that reach it: a weight of zero would still pass a NaN on."""
    back, phase = np.divmod(np.arange(size) * gap, step)
    taps = [np.flatnonzero(phase == own)[::-1] for own in range(step)]
    apart = gap // math.gcd(gap, step)
    return [
        _Phases(Window(len(reads), 1, apart, -max(reads, default=0), 0.0), np.array([*alike]))
        for reads, alike in itertools.groupby(taps, lambda own: back[own].tolist())
    ]


def _convolve_phases(
    x: Array,
    kernel: np.ndarray,
    bias: np.ndarray | None,
    runs: Sequence[_Phases],
    counts: Sequence[Size],
) -> Array:
    """`kernel[group, output, input, *size]` and `bias[group, output]`, for one run of each axis."""
    rank, (groups, outputs, inputs) = len(runs), kernel.shape[:3]
    channels = (groups, *(len(run.taps) for run in runs), outputs)
    offsets = None if bias is None else np.expand_dims(bias, tuple(range(1, rank + 1)))
    if not all(run.window.size for run in runs):
        value = np.zeros(()) if offsets is None else offsets.reshape(*offsets.shape, *[1] * rank)
        return expand(value.astype(x.dtype), [*x.shape[: -rank - 1], *channels, *counts])
    for i, run in enumerate(runs):
        kernel = np.moveaxis(kernel.take(run.taps, 3 + 2 * i), 3 + 2 * i, 1 + i)
    weight = kernel.reshape(-1, inputs, *kernel.shape[-rank:])
    offsets = None if offsets is None else np.broadcast_to(offsets, channels).ravel()
    y = _correlate(x, weight, offsets, [run.window for run in runs], counts, groups)
    return y.split(-rank - 1, *channels)


@aten(
    "convolution", takes="self weight bias stride padding dilation transposed output_padding groups"
)
def convolution(x: Array, weight: Operand, bias: Operand | None, *options: Any) -> Array:
    stride, padding, dilation, transposed, output_padding, groups = options
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


@aten("im2col", takes="self kernel_size dilation padding stride")
def im2col(x: Array, *options: Sequence[int]) -> Array:
    geometry = [
        Window(size, step, gap, -pad, 0.0)
        for size, gap, pad, step in zip(*(per_axis(option, 2) for option in options), strict=True)
    ]
    counts = [window_count(n, w, -w.start) for n, w in zip(x.shape[-2:], geometry, strict=True)]
    taken = patches(x, geometry, counts, 0.0)
    return taken.move(-1, -4).move(-1, -4).merge(-5, -3).merge(-2, -1)
