"""The short-time Fourier transform, its inverse, and the overlap-add behind it and `F.fold`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import Size, Window
from tickwise.ops.array import Array, Operand, known_value, static
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.elementwise.complex import Complex, is_complex, view_as_real
from tickwise.ops.composites.indexing.shapes import expand, select
from tickwise.ops.composites.sliding.patches import per_axis
from tickwise.ops.composites.sliding.windows import pad_axis, shifted, unfold
from tickwise.ops.composites.spectral.fourier import fft, irfft
from tickwise.ops.table import aten

_FRAMING = "self n_fft hop_length win_length window"
_SPECTRUM = "normalized onesided return_complex align_to_window"


def overlap_add(x: Array, hop: int) -> Array:
    """Adds up `x[..., frames, size]`, each frame `hop` after the last."""
    frames, size = x.shape[-2], x.static_size(-1, "overlaps")
    blocks = -(-size // hop)
    x = shifted(x, x.rank - 1, 0, blocks * hop, 0.0).split(-1, blocks, hop)
    late = (
        shifted(select(x, -2, block), x.rank - 3, -block, frames + blocks - 1, 0.0)
        for block in range(blocks)
    )
    y = functools.reduce(p.add, late).merge(-2, -1)
    return shifted(y, y.rank - 1, 0, (frames - 1) * hop + size)


def _taper(window: Operand | None, size: int | None, n: int, dtype: np.dtype[Any]) -> np.ndarray:
    """The window, in the middle of `n` samples."""
    if is_complex(window):
        raise unsupported("has a complex window", "use a real one")
    values = np.ones(size or n) if window is None else known_value(window, "a window")
    left = (n - len(values)) // 2
    return np.pad(values, (left, n - len(values) - left)).astype(dtype)


@aten("stft.default", takes=f"{_FRAMING} {_SPECTRUM}")
def stft(
    x: Array | Complex,
    n: int,
    hop: int | None,
    window_size: int | None,
    window: Operand | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Array | Complex:
    if align_to_window:
        raise unsupported("uses `align_to_window`", "pad the input yourself")

    def framed(signal: Array) -> Array:
        frames = unfold(signal, -1, n, hop or n // 4)
        return p.mul(frames, _taper(window, window_size, n, signal.dtype))

    is_real = isinstance(x, Array)
    count = n // 2 + 1 if (is_real if onesided is None else onesided) else n
    frames = framed(x) if isinstance(x, Array) else x.map(framed)
    y = fft(frames, n, n**-0.5 if normalized else 1, count).map(lambda part: part.move(-1, -2))
    return y if (not is_real if return_complex is None else return_complex) else view_as_real(y)


@aten("stft.center", takes=f"{_FRAMING} center pad_mode {_SPECTRUM}")
def _centred_stft(x: Array, n: int, hop: Any, size: Any, window: Any, *options: Any) -> Any:
    center, mode, *rest = options
    if center:
        x = pad_axis(x, x.rank - 1, n // 2, n // 2, 0.0 if mode == "constant" else mode)
    return stft(x, n, hop, size, window, *rest)


@aten("istft", takes=f"{_FRAMING} center normalized onesided length return_complex")
def istft(
    z: Complex,
    n: int,
    hop: int | None,
    window_size: int | None,
    window: Operand | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    wanted: Size | None,
    return_complex: bool,
) -> Array | Complex:
    z, scale = z.map(lambda part: part.move(-2, -1)), n**-0.5 if normalized else 1 / n
    taper, hop = _taper(window, window_size, n, z.real.dtype), hop or n // 4
    # Fewer windows overlap near both ends, so their weight is added up like the signal.
    weight = overlap_add(expand(taper * taper, [z.shape[-2], n]), hop)
    start = n // 2 * center
    count = weight.shape[0] - 2 * start if wanted is None else wanted
    current().require(count - 1, "enough frames for one output", too_short=True)

    def joined(frames: Array) -> Array:
        y = overlap_add(frames * taper, hop) / weight
        return shifted(y, y.rank - 1, start, count, 0.0)

    return fft(z, n, scale, sign=1).map(joined) if return_complex else joined(irfft(z, n, scale))


@aten("col2im", takes="self output_size kernel_size dilation padding stride")
def fold(x: Array, sizes: Sequence[Size], *options: Sequence[int]) -> Array:
    geometry = [
        Window(size, step, gap, -pad)
        for size, gap, pad, step in zip(*(per_axis(option, 2) for option in options), strict=True)
    ]
    counts = [w.count(size, -w.start) for size, w in zip(sizes, geometry, strict=True)]
    x = x.split(-1, *counts).split(-3, -1, *static([w.size for w in geometry]))
    for size, window in zip(sizes, geometry, strict=True):
        # [taps 0, taps 1, count 0, count 1], and then [taps 1, count 1, size 0]
        x = x.move(-2, -1).move(-4 if window is geometry[0] else -3, -1)
        spread = shifted(x.unsqueeze(-1), x.rank, 0, window.dilation, 0.0).merge(-2, -1)
        x = overlap_add(spread, window.stride)
        x = shifted(x, x.rank - 1, -window.start, size, 0.0)
    return x
