"""`Resize`, with its coordinates computed in float32 as ONNX Runtime does."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.importers.onnx.call import (
    MOST_STEPS,
    Call,
    check,
    check_size,
    empty_tensor,
    frozen,
    lowers,
    too_large,
)
from tickwise.ir import FLOAT, Length, Size
from tickwise.ops.array import Array, lift
from tickwise.ops.builder import current
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.composites.sliding import resample

_HALF = np.float32(0.5)
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda source: np.ceil(source - _HALF),
    "round_prefer_ceil": lambda source: np.floor(source + _HALF),
}
_PLACEMENTS = (
    *("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
    *("asymmetric", "align_corners", "tf_half_pixel_for_nn"),
)


def _source(placement: str, scale: np.float32, at: np.ndarray) -> np.ndarray:
    """Where outputs lie among the inputs, for the placements that do not need the length."""
    at = at.astype(FLOAT)
    if placement == "asymmetric":
        return np.asarray(at / scale)
    centres = (at + _HALF) / scale
    return np.asarray(centres if placement == "tf_half_pixel_for_nn" else centres - _HALF)


def _static_source(placement: str, scale: np.float32, size: int, count: int) -> np.ndarray:
    at = np.arange(count, dtype=FLOAT)
    if count == 1 and placement in ("align_corners", "pytorch_half_pixel"):
        return at
    if placement == "align_corners":
        return at * np.float32(size - 1) / np.float32(count - 1)
    shift = size / 2 * (1 - count / (size * float(scale))) * (placement == "half_pixel_symmetric")
    return np.asarray(_source(placement, scale, at) + np.float32(shift))


def _over_time(call: Call, x: Array, axis: int, factor: Fraction, scale: np.float32) -> Array:
    placement = call["coordinate_transformation_mode"]
    if max(factor.numerator, factor.denominator) > MOST_STEPS:
        raise too_large(f"a factor of {factor}")
    if factor == 1 or placement == "align_corners":
        return resample.resize_time(x, axis, factor, "linear", corners=True)
    if factor.denominator > 1 and placement == "half_pixel_symmetric":
        raise not_streamable("places every frame by the total length", "use half_pixel")
    if factor.denominator > 1 and placement == "pytorch_half_pixel":
        count = x.shape[axis] * factor.numerator // factor.denominator
        current().require(count - 2, "enough frames for two outputs")
    if call["mode"] == "nearest":
        rounded = _ROUNDINGS[call["nearest_mode"]]
        return resample.nearest_in_time(
            x, axis, factor, lambda at: rounded(_source(placement, scale, at))
        )
    if placement == "tf_half_pixel_for_nn":
        raise unsupported(f"interpolates time with {placement}", "use half_pixel")
    return resample.linear_in_time(x, axis, factor, centred=placement != "asymmetric")


@lowers("Resize")
def resize(call: Call) -> Array:
    x = call.array(0, 1)
    mode = call.choice("mode", "nearest", "linear")
    call.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")  # for other modes
    placement = call.choice("coordinate_transformation_mode", *_PLACEMENTS)
    rounded = _ROUNDINGS[call.choice("nearest_mode", *_ROUNDINGS)]
    if call["antialias"] or call["keep_aspect_ratio_policy"] not in (None, "stretch"):
        raise unsupported("smooths, or keeps an aspect ratio", "pool, or give the sizes")
    if mode == "linear" and x.dtype.kind != "f":
        raise unsupported("interpolates integers", "cast them to float32 first")
    axes, sizes = call.axes(x.rank) or range(x.rank), call.sizes("sizes") or []
    scales = [] if call["scales"] is None else list(call.constant("scales", "a scale").ravel())
    check(sorted((len(sizes), len(scales))) == [0, len(axes)], "needs either scales or sizes")
    check(all(0 < scale < MOST_STEPS for scale in scales), f"has scales of {scales}")
    for index, axis in enumerate(axes):
        size, scale = x.shape[axis], scales[index] if scales else None
        count: Size | None = sizes[index] if sizes else None
        if isinstance(size, Length):
            if isinstance(count, int):
                raise frozen(count, "it resizes time to a constant")
            factor = resample.time_factor(size, count, scale)
            check(factor > 0, f"resizes {size} frames to {count}")
            x = _over_time(
                call, x, axis, factor, np.float32(float(factor)) if scale is None else scale
            )
        elif isinstance(count, Length):
            raise not_streamable("stretches a fixed axis to the input's length", "use `Expand`")
        elif (count := int(size * scale) if scale else count) != size or scale not in (None, 1):
            if count == 0:
                raise empty_tensor()
            check(count and count > 0, f"resizes {size} entries to {count}")
            assert count is not None
            check_size([count, *x.shape[:axis], *x.shape[axis + 1 :]])
            source = _static_source(placement, scale or np.float32(count / size), size, count)
            if mode == "linear":
                x = resample.blend(x, axis, source.clip(0, size - 1))
            else:
                x = take(x, axis, lift(rounded(source).clip(0, size - 1).astype(int)))
    return x
