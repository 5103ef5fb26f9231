"""Nearest and linear interpolation."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import FLOAT, Length, Size, Window, length
from tickwise.ops.array import Array, lift
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise.pointwise import add, where
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.composites.indexing.shapes import repeat_interleave, select
from tickwise.ops.composites.products.reductions import mean
from tickwise.ops.composites.sliding.windows import shifted, windows
from tickwise.ops.table import aten

_CHECKED_FRAMES = 1 << 16


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.astype(FLOAT).reshape(-1, *[1] * (rank - 1 - axis))


def _uneven(factor: Fraction | float) -> Exception:
    return unsupported(
        f"resamples time by {float(factor):.8g}, which rounding makes irregular",
        "use `repeat_interleave` or a whole factor, then a stride or pooling",
    )


def _nearest(at: np.ndarray, step: float, mode: str) -> np.ndarray:
    """PyTorch's source indices, which it computes in float32."""
    centres = at.astype(FLOAT) + np.float32(0.5 * (mode == "nearest-exact"))
    return (centres * np.float32(step)).astype(int)


def time_factor(size: Length, wanted: Size | None, scale: float | None) -> Fraction:
    if scale is not None:
        factor, sizes = Fraction(float(scale)).limit_denominator(1000), np.arange(_CHECKED_FRAMES)
        rounded = np.floor(sizes.astype(np.result_type(scale, 1.0)) * scale)  # in its precision
        if not np.array_equal(rounded, sizes * factor.numerator // factor.denominator):
            raise _uneven(scale)
        return factor
    assert wanted is not None
    factor = length.rate(wanted) / size.rate
    if not factor or not length.same(wanted * factor.denominator, size * factor.numerator):
        raise not_streamable(
            "stretches time by a ratio that depends on the whole length",
            "pass `scale_factor`, then crop or pad",
        )
    return factor


def _resized_count(size: Size, factor: Fraction) -> Size:
    count = size * factor.numerator // factor.denominator
    current().require(count - 1, "enough frames for one output", too_short=True)
    return count


def shift_of(sources: np.ndarray, at: np.ndarray, factor: Fraction) -> int:
    """The `shift` with which `copy_frames` could take these sources for the outputs `at`."""
    return int((sources * factor.numerator - at * factor.denominator).max())


def copy_frames(x: Array, axis: int, factor: Fraction, shift: int, count: Size) -> Array:
    """Output `j` is input `(j * down + shift) // up`, or the nearest one, for `up / down`."""
    up, down = factor.as_integer_ratio()
    return shifted(repeat_interleave(x, up, axis), axis, shift, count, "replicate", down)


def nearest_in_time(
    x: Array, axis: int, factor: Fraction, source: Callable[[np.ndarray], np.ndarray]
) -> Array:
    """`source` tells which input each output copies, unless that lies beyond an end."""
    at = np.arange(_CHECKED_FRAMES)
    wanted = source(at).astype(int)
    shift = shift_of(wanted, at, factor)
    if not np.array_equal(wanted, (at * factor.denominator + shift) // factor.numerator):
        raise _uneven(factor)
    return copy_frames(x, axis, factor, shift, _resized_count(x.shape[axis], factor))


def linear_in_time(x: Array, axis: int, factor: Fraction, centred: bool = True) -> Array:
    """Frames are aligned at their centres, or else at their starts."""
    size, (up, down) = x.shape[axis], factor.as_integer_ratio()
    count = _resized_count(size, factor)
    if up == 1:  # each output lies on one frame, or midway between two
        window = Window(2 - down % 2, down, start=(down - 1) // 2) if centred else Window(1, down)
        return mean(windows(x, axis, window, count), -1)
    if down != 1:
        raise _uneven(factor)
    # Pair j makes the outputs that lie between frames j - 1 and j.
    pairs = windows(x, axis, Window(2, start=-1, fill="replicate"), size + 1)
    before, after = (select(pairs, -1, tap).unsqueeze(axis + 1) for tap in (0, 1))
    places = (np.arange(up) - up // 2 + 0.5) / up + 0.5 if centred else np.arange(1, up + 1) / up
    share = _along(places, axis + 1, x.rank + 1)
    between = add(before * (1 - share), after * share)
    if (share == 1).any():  # a weight of zero would still pass a NaN on
        between = where(share == 1, after, between)
    between = between.merge(axis, axis + 1)
    return shifted(between, axis, up // 2 if centred else up - 1, count)


def resize_time(x: Array, axis: int, factor: Fraction, mode: str, corners: bool) -> Array:
    if factor == 1:
        return x
    if corners:
        raise not_streamable(
            "places every frame by the total length (align_corners=True)", "use align_corners=False"
        )
    if mode == "linear":
        return linear_in_time(x, axis, factor)
    return nearest_in_time(x, axis, factor, lambda at: _nearest(at, float(1 / factor), mode))


def blend(x: Array, axis: int, source: np.ndarray) -> Array:
    """The entries of a static axis at these fractional positions."""
    last = x.static_size(axis, "resizes") - 1
    low = source.astype(int).clip(max=last)
    share = _along(source - low, axis, x.rank)
    before, after = (take(x, axis, lift(index)) for index in (low, (low + 1).clip(max=last)))
    return add(before * (1 - share), after * share)


def _resize_static(x: Array, axis: int, count: int, step: float, mode: str, corners: bool) -> Array:
    """PyTorch's coordinates, which it computes in float32."""
    size = x.static_size(axis, "resizes")
    at, stride, half = np.arange(count, dtype=FLOAT), np.float32(step), np.float32(0.5)
    if mode != "linear":
        sources = _nearest(at, step, mode).clip(max=size - 1)
        if count in (size, 2 * size) and np.array_equal(sources, at // (count // size)):
            return repeat_interleave(x, count // size, axis)
        if count in (size, 2 * size) and x.rank > 3:  # some of its kernels then ignore the scale
            raise unsupported(
                f"resizes {size} entries to {count} by a scale of {1 / step:g}", "pass `size`"
            )
        return take(x, axis, lift(sources))
    if count == size:
        return x
    if corners:
        source = at * np.float32((size - 1) / max(count - 1, 1))
    else:
        source = ((at + half) * stride - half).clip(min=0)
    return blend(x, axis, source)


def _check_scale(size: Length, scale: float, factor: Fraction) -> None:
    """A scale that is only close to its fraction picks other frames, or in the end more of them."""
    if np.float32(1 / scale) != np.float32(1 / factor):
        raise _uneven(scale)
    if scale > float(factor):
        most = int(1 / ((Fraction(scale) - factor) * factor.denominator * 2))
        current().bound(size, most, f"a scale of {scale} is not quite {factor}")


def resize(
    mode: str,
    x: Array,
    sizes: Sequence[Size] | None,
    scales: Sequence[float | None] | None,
    corners: bool = False,
) -> Array:
    if mode == "linear" and x.dtype.kind != "f":
        raise unsupported("blends integers", "convert them with `.float()` first")
    for axis, scale in enumerate(scales or [None] * (x.rank - 2), 2):
        size, wanted = x.shape[axis], sizes[axis - 2] if sizes else None
        if isinstance(size, Length):
            factor = time_factor(size, wanted, scale)
            if scale is not None:
                _check_scale(size, scale, factor)
            x = resize_time(x, axis, factor, mode, corners)
            if wanted is not None:
                current().require_equal(x.shape[axis], wanted, "a size that fits its scale")
        elif isinstance(wanted, Length):
            raise not_streamable("stretches a fixed axis to the input's length", "use `expand`")
        else:
            count = wanted or int(size * (scale or 1))
            x = _resize_static(x, axis, count, 1 / scale if scale else size / count, mode, corners)
    return x


def _register(name: str, mode: str, scales: str) -> None:
    """One overload takes a list of scales, and the other an argument for each axis."""
    aten(f"{name}.vec", takes="self output_size scale_factors align_corners?")(
        functools.partial(resize, mode)
    )
    aten(f"{name}.default", takes=f"self output_size align_corners? {scales}")(
        lambda x, sizes, corners, *each: resize(mode, x, sizes, each, bool(corners))
    )


for _rank, _linear, _scales in (
    (1, "linear", "scales"),
    (2, "bilinear", "scales_h scales_w"),
    (3, "trilinear", "scales_d scales_h scales_w"),
):
    _register(f"upsample_{_linear}{_rank}d", "linear", _scales)
    _register(f"upsample_nearest{_rank}d", "nearest", _scales)
    _register(f"_upsample_nearest_exact{_rank}d", "nearest-exact", _scales)
