"""Padding, convolution and pooling."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.importers.onnx.call import Call, check, check_shape, check_size, frozen, lowers, shown
from tickwise.ir import Length, Size, Window, length
from tickwise.ops.array import Array
from tickwise.ops.composites.elementwise.activations import power
from tickwise.ops.composites.elementwise.pointwise import absolute
from tickwise.ops.composites.sliding import convolution, pooling, windows
from tickwise.ops.composites.spectral import stft

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _padded(x: Array, sides: Mapping[int, tuple[Size, Size]], *how: Any) -> Array:
    amounts = [n for axis in reversed(range(x.rank)) for n in sides.get(axis, (0, 0))]
    return windows.pad(x, amounts, *how)


@lowers("Pad")
def pad(call: Call) -> Array:
    x, amounts = call.array(), call.sizes("pads") or []
    axes, mode = call.axes(x.rank) or range(x.rank), call.choice("mode", *_PAD_MODES)
    check(len(amounts) == 2 * len(axes), f"pads {shown(x.shape)} by {shown(amounts)}")
    sides = {axis: (amounts[i], amounts[i + len(axes)]) for i, axis in enumerate(axes)}
    shape = list(x.shape)
    for axis, pair in sides.items():
        size, fixed = shape[axis], [n for n in pair if isinstance(n, int)]
        check_size([abs(n) for n in fixed[:1]])
        shape[axis] = size + pair[0] + pair[1]
        if mode != "constant" and min(fixed, default=0) < 0 < max(fixed, default=0):
            raise unsupported(f"crops and pads one axis in mode {mode!r}", "crop with `Slice`")
        if mode == "reflect" and isinstance(size, int) and max(fixed, default=0) >= size:
            raise unsupported(f"reflects {shown(pair)} of {size} entries", "pad in several steps")
    check_size(shape)
    value = call.constant("constant_value", "a fill")
    check(value is None or value.size < 2, "needs one value to pad with")
    return _padded(
        x, sides, _PAD_MODES[mode], value.item() if value is not None and value.size else 0
    )


def _geometry(
    call: Call, sizes: Sequence[Size], kernel: Sequence[int]
) -> list[tuple[Window, Size]]:
    """For each axis, its window and the padding on the right."""
    rank = len(kernel)
    strides, gaps = call.per_axis("strides", rank, 1), call.per_axis("dilations", rank, 1)
    pads, mode = call.per_axis("pads", 2 * rank, 0), _auto_pad(call)
    found: list[tuple[Window, Size]] = []
    for axis, size in enumerate(sizes):
        span, step = (kernel[axis] - 1) * gaps[axis] + 1, strides[axis]
        right: Size
        left, right = (pads[axis], pads[axis + rank]) if mode == "NOTSET" else (0, 0)
        if mode.startswith("SAME"):
            total = length.maximum((size - 1) // step * step + span - size, 0)
            half = (total + (mode == "SAME_LOWER")) // 2
            left = windows.fixed_offset(half, f"pads on the left (auto_pad={mode})")
            right = total - left
        entries = size + left + right
        if isinstance(entries, int) and entries < span and not call["ceil_mode"]:
            problem = f"has a kernel of {span} for {size} entries"
            check(call.op != "Conv", problem)
            raise unsupported(problem, "use a kernel that fits, or pad")
        found.append((Window(kernel[axis], step, gaps[axis], -left), right))
    padded = [n - w.start + right for n, (w, right) in zip(sizes, found, strict=True)]
    check_size([*padded, *kernel])
    return found


def _auto_pad(call: Call) -> str:
    if not call["auto_pad"]:
        return "NOTSET"
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _convolved(call: Call) -> tuple[Array, np.ndarray, np.ndarray | None, int]:
    x, weight, bias = call.array(0, 3), call.constant(1, "a kernel"), call.constant(2, "a bias")
    groups, channels = call["group"], x.static_size(1, "mixes channels")
    problem = f"has a kernel of shape {shown(weight.shape)} for an input of {shown(x.shape)}"
    check(weight.ndim == x.rank and weight.size and groups > 0, problem)
    transposed = call.op == "ConvTranspose"
    inputs, outputs = (len(weight), weight.shape[1] * groups)[:: 1 if transposed else -1]
    check(inputs == channels and len(weight) % groups == 0, problem)
    check(call["kernel_shape"] in (None, list(weight.shape[2:])), "has a wrong `kernel_shape`")
    if bias is not None:
        check_shape("a bias", bias, [outputs])
    return x, weight, bias, groups


@lowers("Conv")
def conv(call: Call) -> Array:
    x, weight, bias, groups = _convolved(call)
    geometry = _geometry(call, x.shape[2:], weight.shape[2:])
    both = [min(-w.start, right) if isinstance(right, int) else 0 for w, right in geometry]
    rest = {
        axis + 2: (-window.start - both[axis], right - both[axis])
        for axis, (window, right) in enumerate(geometry)
    }
    strides, gaps = zip(*((w.stride, w.dilation) for w, _ in geometry), strict=True)
    return convolution.conv(_padded(x, rest), weight, bias, strides, both, gaps, groups)


@lowers("ConvTranspose")
def conv_transpose(call: Call) -> Array:
    x, weight, bias, groups = _convolved(call)
    rank, mode = x.rank - 2, _auto_pad(call)
    strides, gaps = call.per_axis("strides", rank, 1), call.per_axis("dilations", rank, 1)
    pads, extras = call.per_axis("pads", 2 * rank, 0), call.per_axis("output_padding", rank, 0)
    wanted, lefts, sizes = call.ints("output_shape"), [], []
    check(wanted is None or len(wanted) in (rank, rank + 2), f"has an `output_shape` of {wanted}")
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], gaps, strict=True)]
    for axis, size in enumerate(x.shape[2:]):
        full = (size - 1) * strides[axis] + spans[axis] + extras[axis]
        left, right = (pads[axis], pads[axis + rank]) if mode == "NOTSET" else (0, 0)
        if wanted is not None or mode.startswith("SAME"):
            total = full - (size * strides[axis] if wanted is None else wanted[axis - rank])
            if isinstance(total, Length):
                raise frozen(full - total, "it has an `output_shape`")
            if total < 0:
                raise unsupported("asks for more output than its kernel gives", "use `pads`")
            left = (total + (mode != "SAME_UPPER")) // 2
            right = total - left
        lefts.append(left)
        sizes.append(full - left - right)
        extras[axis] += left - right
    check(all(isinstance(n, Length) or n > 0 for n in sizes), "crops all of its output")
    check_size([weight.shape[1] * groups, *sizes])
    check_size(
        [*weight.shape[:2], *(span + step for span, step in zip(spans, strides, strict=True))]
    )
    return convolution.conv_transpose(x, weight, bias, strides, lefts, extras, groups, gaps)


@lowers("AveragePool", "LpPool", "MaxPool")
def pool(call: Call) -> Array:
    x, ceil = call.array(0, 3), bool(call["ceil_mode"])
    kernel = call.per_axis("kernel_shape", x.rank - 2, 1)
    sides = _geometry(call, x.shape[2:], kernel)
    for window, right in sides:
        widest = max(-window.start, right if isinstance(right, int) else 0)
        check(widest < window.span, "pads by as much as its kernel")
    if _auto_pad(call).startswith("SAME"):
        ceil = False
        if any(window.span > taps for (window, _), taps in zip(sides, kernel, strict=True)):
            raise unsupported(
                "has `auto_pad` with `dilations`, on which ONNX and ONNX Runtime disagree",
                "give it `pads`",
            )
    if call.op == "MaxPool":
        call.ignore("storage_order")  # for a further output
        return pooling.pooled_maximum(x, sides, ceil)
    if call.op == "AveragePool":
        return pooling.pooled_mean(x, sides, ceil, bool(call["count_include_pad"]))
    (order,) = call.per_axis("p", 1, 1)
    return power(pooling.pooled_mean(power(absolute(x), order), sides, ceil, True, 1), 1 / order)


@lowers("Col2Im")
def fold(call: Call) -> Array:
    x, image = call.array(0, 3), call.sizes("image_shape") or []
    pads = call.per_axis("pads", 2 * len(image), 0)
    if len(image) != 2 or pads[:2] != pads[2:]:
        raise unsupported("folds other than two evenly padded axes", "use `F.fold`'s form")
    block, gaps, strides = (
        call.per_axis(key, 2, 1) for key in ("block_shape", "dilations", "strides")
    )
    options = zip(image, block, strides, gaps, pads, strict=False)
    counts = [Window(k, step, gap, -n).count(size, n) for size, k, step, gap, n in options]
    check_size([*image, *block, *gaps])
    if x.time_axis == 2 and isinstance(count := math.prod(counts), int):
        raise frozen(count, "it folds time into a constant shape")
    fits = x.rank == 3 and x.static_size(1, "folds") % math.prod(block) == 0
    check(fits and length.same(math.prod(counts), x.shape[2]), f"cannot fold {shown(x.shape)}")
    return stft.fold(x, image, block, gaps, pads[:2], strides)
