"""Bicubic and antialiased resizing of static axes."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import FLOAT, Length, Size
from tickwise.ops.array import Array, lift
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.composites.products.reductions import reduce
from tickwise.ops.table import aten

# From the size, the outputs, the step between them and `align_corners`: sources and their weights.
Taps = Callable[[int, np.ndarray, np.float32, bool], tuple[np.ndarray, np.ndarray]]
_HALF = np.float32(0.5)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.where(np.abs(distance) < 1, 1 - np.abs(distance), 0)


def _cubic(distance: np.ndarray, a: float = -0.5) -> np.ndarray:
    """Keys' kernel."""
    d: np.ndarray = np.abs(distance).astype(float)
    near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2
    weights: np.ndarray = np.select([d < 1, d < 2], [near, far])
    return weights


def _bicubic(
    size: int, at: np.ndarray, step: np.float32, corners: bool
) -> tuple[np.ndarray, np.ndarray]:
    source = at * step if corners else (at + _HALF) * step - _HALF
    taps = np.floor(source).astype(int) + np.arange(-1, 3)
    return taps.clip(0, size - 1), _cubic(taps - source, -0.75)


def _antialiased(
    kernel: Callable[[np.ndarray], np.ndarray],
    radius: int,
    size: int,
    at: np.ndarray,
    step: np.float32,
    _: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel widens with the step, and is cut off at the edges."""
    width, centre = max(step, np.float32(1)), (at + _HALF) * step
    first, stop = ((centre + side * radius * width + 0.5).astype(int) for side in (-1, 1))
    first, stop = first.clip(min=0), stop.clip(max=size)
    taps = first + np.arange((stop - first).max())
    weights = kernel((taps - centre + 0.5) / width) * (taps < stop)
    return np.minimum(taps, stop - 1), weights / weights.sum(1, keepdims=True)


def _resize(
    taps: Taps,
    x: Array,
    sizes: Sequence[Size] | None,
    scales: Sequence[float | None] | None,
    corners: bool,
) -> Array:
    if x.dtype.kind != "f":
        raise unsupported("blends integers", "convert them with `.float()` first")
    for axis in (3, 2):
        size, scale = x.shape[axis], scales[axis - 2] if scales else None
        if isinstance(size, Length) or isinstance(wanted := sizes and sizes[axis - 2], Length):
            raise unsupported(
                "resizes time with a bicubic or antialiased kernel",
                "use a convolution, or 'linear'",
            )
        count = wanted or int(size * (scale or 1))
        assert isinstance(count, int)
        step = 1 / scale if scale else size / count
        if corners:
            step = (size - 1) / (count - 1) if count > 1 else 0
        if count == size and step != 1 and size > 1:  # some of its kernels then ignore the scale
            raise unsupported(f"keeps {size} entries with a scale of {scale}", "pass `size`")
        at = np.arange(count, dtype=FLOAT)[:, None]
        sources, weights = taps(size, at, np.float32(step), corners)
        shape = (*weights.shape, *[1] * (3 - axis))
        factor = lift(weights.astype(x.dtype).reshape(shape)).with_rank(5)
        x = reduce("sum", [take(x, axis, lift(sources)), factor], [axis + 1]).squeeze(axis + 1)
    return x


def _register(name: str, taps: Taps) -> None:
    aten(f"{name}.vec", takes="self output_size scale_factors align_corners")(
        functools.partial(_resize, taps)
    )
    aten(f"{name}.default", takes="self output_size align_corners scales_h scales_w")(
        lambda x, sizes, corners, *each: _resize(taps, x, sizes, each, corners)
    )


_register("upsample_bicubic2d", _bicubic)
_register("_upsample_bilinear2d_aa", functools.partial(_antialiased, _triangle, 1))
_register("_upsample_bicubic2d_aa", functools.partial(_antialiased, _cubic, 2))
