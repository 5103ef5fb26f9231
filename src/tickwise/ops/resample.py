"""Nearest and linear interpolation."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import FLOAT, Length, Size, Window, length
from tickwise.ops.array import Array, lift
from tickwise.ops.gather import take
from tickwise.ops.pointwise import add
from tickwise.ops.shapes import repeat_interleave, select
from tickwise.ops.table import aten
from tickwise.ops.windows import shifted, windows


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.astype(FLOAT).reshape(-1, *[1] * (rank - 1 - axis))


def _time_factor(size: Length, wanted: Size | None, scale: float | None) -> Fraction:
    if scale is not None:
        return Fraction(scale)
    assert wanted is not None
    factor = length.rate(wanted) / size.rate
    if not factor or not length.same(wanted * factor.denominator, size * factor.numerator):
        raise not_streamable(
            "stretches time by a ratio that depends on the whole length",
            "pass `scale_factor`, then crop or pad",
        )
    return factor


def _resize_time(x: Array, axis: int, factor: Fraction, mode: str, corners: bool) -> Array:
    size, up = x.shape[axis], factor.numerator
    if factor == 1:
        return x
    if corners:
        raise not_streamable(
            "places every frame by the total length (align_corners=True)", "use align_corners=False"
        )
    if mode == "nearest" and up < 64:
        return shifted(
            repeat_interleave(x, up, axis),
            axis,
            0,
            size * up // factor.denominator,
            step=factor.denominator,
        )
    if factor.denominator != 1:
        raise unsupported(
            f"resamples time by {float(factor):g}", "use a whole factor, then a stride or pooling"
        )
    if mode != "linear":
        return repeat_interleave(x, up, axis)
    # Pair j makes the outputs that lie between frames j - 1 and j.
    pairs = windows(x, axis, Window(2, start=-1, fill="replicate"), size + 1)
    before, after = (select(pairs, -1, tap).unsqueeze(axis + 1) for tap in (0, 1))
    share = _along((np.arange(up) - up // 2 + 0.5) / up + 0.5, axis + 1, x.rank + 1)
    between = add(before * (1 - share), after * share).merge(axis, axis + 1)
    return shifted(between, axis, up // 2, size * up)


def _resize_static(x: Array, axis: int, count: int, step: float, mode: str, corners: bool) -> Array:
    """PyTorch's coordinates, which it computes in float32."""
    size = x.static_size(axis, "resizes")
    at, stride, half = np.arange(count, dtype=FLOAT), np.float32(step), np.float32(0.5)
    if mode != "linear":
        source = (at + half if mode == "nearest-exact" else at) * stride
        return take(x, axis, lift(source.astype(int).clip(max=size - 1)))
    if corners:
        source = at * np.float32((size - 1) / max(count - 1, 1))
    else:
        source = ((at + half) * stride - half).clip(min=0)
    low = source.astype(int).clip(max=size - 1)
    share = _along(source - low, axis, x.rank)
    before, after = (take(x, axis, lift(index)) for index in (low, (low + 1).clip(max=size - 1)))
    return add(before * (1 - share), after * share)


def resize(
    mode: str, x: Array, sizes: Sequence[Size] | None, corners: bool, *given_scales: Any
) -> Array:
    is_list = len(given_scales) == 1 and not isinstance(given_scales[0], float)
    scales = (given_scales[0] if is_list else given_scales) or [None] * (x.rank - 2)
    for axis, scale in enumerate(scales, 2):
        size, wanted = x.shape[axis], sizes[axis - 2] if sizes else None
        if isinstance(size, Length):
            x = _resize_time(x, axis, _time_factor(size, wanted, scale), mode, corners)
        elif isinstance(wanted, Length):
            raise not_streamable("stretches a fixed axis to the input's length", "use `expand`")
        elif (count := wanted or int(size * scale)) != size:
            x = _resize_static(x, axis, count, 1 / scale if scale else size / count, mode, corners)
    return x


for _rank, _linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    aten(f"upsample_{_linear}{_rank}d")(lambda *arguments: resize("linear", *arguments))
    aten(f"upsample_nearest{_rank}d")(lambda x, n, *s: resize("nearest", x, n, False, *s))
    aten(f"_upsample_nearest_exact{_rank}d")(
        lambda x, n, *s: resize("nearest-exact", x, n, False, *s)
    )
