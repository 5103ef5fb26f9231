"""Activations and other pointwise ops that are composites of the primitives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.ir import BOOL, INDEX
from tickwise.ops.array import Array, Operand, lift
from tickwise.ops.broadcast import common_dtype
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.shapes import chunk
from tickwise.ops.table import aten, aten_table


def in_train_mode(what: str) -> Refusal:
    return not_streamable(f"is in train mode, where {what}", "call `model.eval()` first")


@aten("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", takes="self p train")
def dropout(x: Array, probability: float, train: bool) -> Array:
    if train and probability > 0:
        raise in_train_mode("dropout makes the result random")
    return x


@aten("clamp", "clip", takes="self min max")
def clamp(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Array:
    for bound, quick, general in ((low, p.at_least, p.maximum), (high, p.at_most, p.minimum)):
        if bound is not None:
            is_number = isinstance(bound, int | float) and not math.isnan(bound)
            x = (quick if is_number else general)(x, bound)
    return lift(x)


@aten("hardtanh", takes="self min_val max_val")
def hardtanh(x: Array, low: float, high: float) -> Array:
    """Unlike `clamp`, it keeps integers integers."""
    return clamp(x, low, high) if x.dtype.kind == "f" else clamp(x, int(low), int(high))


@aten("leaky_relu", takes="self negative_slope")
def leaky_relu(x: Array, slope: Operand) -> Array:
    return p.where(x > 0, x, x * slope)


@aten("prelu", takes="self weight")
def prelu(x: Array, weight: Operand) -> Array:
    return leaky_relu(x, lift(weight).reshape([-1, *[1] * (x.rank - 2)][: x.rank]))


@aten("rrelu", takes="self lower upper training", ignores="generator")
def rrelu(x: Array, lower: float, upper: float, training: bool) -> Array:
    if training:
        raise in_train_mode("its slope is random")
    return leaky_relu(x, (lower + upper) / 2)


@aten("rrelu_with_noise_functional", takes="self noise lower upper training", ignores="generator")
def _rrelu_with_noise(x: Array, noise: Operand, low: float, high: float, train: bool) -> list[Any]:
    return [rrelu(x, low, high, train), noise]


@aten("elu", takes="self alpha scale input_scale")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return p.where(
        x > 0, p.scaled(x, scale), p.scaled(p.expm1(p.scaled(x, input_scale)), alpha * scale)
    )


@aten("gelu", takes="self approximate")
def gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        root = math.sqrt(2 / math.pi)
        bend = p.tanh(x * (root + root * 0.044715 * (x * x)))
    else:
        bend = p.erf(x * math.sqrt(0.5))
    return p.mul(x, 0.5 + 0.5 * bend)


@aten("softplus", takes="self beta threshold")
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    z = p.scaled(x, beta)
    return p.where(z > threshold, x, p.scaled(p.log1p(p.exp(z)), 1 / beta))


@aten("hardsigmoid")
def hardsigmoid(x: Array) -> Array:
    return p.mul(clamp(x + 3, 0, 6), 1 / 6)


@aten("glu", takes="self dim")
def glu(x: Array, dim: int) -> Array:
    value, gate = chunk(x, 2, dim)
    return p.mul(value, p.sigmoid(gate))


@aten("pow", takes="self exponent")
def power(x: Operand, exponent: Operand) -> Array:
    x = p.cast(x, common_dtype([x, exponent]))
    if isinstance(exponent, np.ndarray) and exponent.ndim == 0:
        exponent = exponent.item()
    if x.dtype.kind not in "fc":
        return _integer_power(x, exponent)
    if not isinstance(exponent, int | float):
        return p.general_pow(x, p.cast(exponent, x.dtype))
    if exponent == 0.5:
        return p.sqrt(x)
    if exponent in (-0.5, -1, -2):
        return p.div(1, power(x, -exponent))
    if exponent == 1:
        return x
    if exponent in range(2, 9 if x.dtype.kind == "f" else 64):
        half = power(x, int(exponent) // 2)
        return p.mul(half * half, x) if exponent % 2 else p.mul(half, half)
    return p.general_pow(x, exponent)


def _integer_power(x: Array, exponent: Operand) -> Array:
    """By squaring, since a float would round the result."""
    if isinstance(exponent, int) and exponent > 0:
        if exponent == 1:
            return x
        half = _integer_power(x, exponent // 2)
        return p.mul(half * half, x) if exponent % 2 else p.mul(half, half)
    left, y = p.cast(exponent, x.dtype), p.cast(1, x.dtype)
    known = left.tensor.value
    most = np.iinfo(x.dtype).max if known is None else max(1, int(known.max()))
    vanishes = p.logical_and(left < 0, p.ne(p.absolute(x), 1))
    for _ in range(most.bit_length()):
        y = p.where(p.eq(p.remainder(left, 2), 1), y * x, y)
        x, left = x * x, left // 2
    return p.where(vanishes, 0, y)


@aten("nan_to_num", takes="self nan posinf neginf")
def nan_to_num(x: Array, nan: float | None, high: float | None, low: float | None) -> Array:
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    y = p.where(p.eq(x, math.inf), largest if high is None else high, x)
    y = p.where(p.eq(x, -math.inf), -largest if low is None else low, y)
    return p.where(p.ne(x, x), nan or 0.0, y)


def _on_bools(logical: Callable[..., Array]) -> Callable[..., Array]:
    def apply(*operands: Operand) -> Array:
        if common_dtype(operands) != BOOL:
            raise unsupported("uses bitwise integer arithmetic", "use `//` and `%`")
        return logical(*operands)

    return apply


def _bitwise_and(x: Operand, mask: Operand) -> Array:
    """Of integers, only the lowest bits can be kept."""
    if type(mask) is int and 0 <= mask < 2**62 and not mask & (mask + 1):
        return p.remainder(p.cast(x, INDEX), mask + 1)
    return _on_bools(p.logical_and)(x, mask)


def _sign(x: Array) -> Array:
    return x if x.dtype == BOOL else p.sub(p.cast(x > 0, x.dtype), p.cast(x < 0, x.dtype))


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_FORMULAS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: clamp(x, 0),
    "relu6": lambda x: clamp(x, 0, 6),
    "clamp_min: self min": clamp,
    "clamp_max: self max": lambda x, high: clamp(x, None, high),
    "selu": lambda x: elu(x, _SELU_ALPHA, _SELU_SCALE),
    "celu: self alpha": lambda x, alpha: elu(x, alpha, 1, 1 / alpha),
    "silu": lambda x: x * p.sigmoid(x),
    "mish": lambda x: x * p.tanh(softplus(x)),
    "hardswish": lambda x: x * hardsigmoid(x),
    "log_sigmoid": lambda x: clamp(x, None, 0) - p.log1p(p.exp(-p.absolute(x))),
    "hardshrink: self lambd": lambda x, width: p.where(p.absolute(x) <= width, 0, x),
    "softshrink: self lambd": lambda x, width: x - clamp(x, -width, width),
    "rsub: self other alpha": lambda a, b, alpha: p.sub(b, a, alpha),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / p.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "sign sgn": _sign,
    "masked_fill: self mask value": lambda x, mask, value: p.where(mask, p.cast(value, x.dtype), x),
    "isnan": lambda x: p.ne(x, x),
    "isinf": lambda x: p.eq(p.absolute(p.as_float(x)), math.inf),
    "isfinite": lambda x: p.absolute(p.as_float(x)) < math.inf,
    "bitwise_and __and__: self other": _bitwise_and,
    "bitwise_or __or__: self other": _on_bools(p.logical_or),
    "bitwise_xor __xor__: self other": _on_bools(p.logical_xor),
    "bitwise_not": _on_bools(p.logical_not),
}
aten_table(_FORMULAS)


@aten("threshold", takes="self threshold value")
def threshold(x: Array, level: float, value: float) -> Array:
    return p.where(x <= p.cast(level, x.dtype), p.cast(value, x.dtype), x)


@aten("round.decimals", takes="self decimals")
def round_to_decimals(x: Array, decimals: int) -> Array:
    unit = 10.0 ** abs(decimals)
    if decimals < 0:
        return p.mul(p.round_even(x / unit), unit)
    return p.div(p.round_even(x * unit), unit) if decimals else p.round_even(x)


@aten("hypot", takes="self other")
def hypot(a: Operand, b: Operand) -> Array:
    """Scaled by a power of two, which is exact, where a square would overflow or vanish."""
    a, b = map(p.absolute, p.promoted(a, b))
    largest, half = p.maximum(a, b), np.finfo(a.dtype).maxexp // 2
    limit, step = 2.0 ** (half - 4), p.cast(2.0 ** (half + 6), a.dtype)
    scale = p.where(largest > limit, 2.0 ** -(half + 6), p.where(largest < 1 / limit, step, 1))
    y = p.sqrt(power(a * scale, 2) + power(b * scale, 2)) / scale
    return p.where(p.logical_or(p.eq(a, math.inf), p.eq(b, math.inf)), math.inf, y)


@aten("lerp", takes="self end weight")
def lerp(start: Array, end: Operand, weight: Operand) -> Array:
    """From the nearer end, so that a weight of 1 gives `end` exactly."""
    gap = p.sub(end, start)
    if isinstance(weight, int | float):
        return p.add(start, gap * weight) if abs(weight) < 0.5 else p.sub(end, gap * (1 - weight))
    weight = p.cast(weight, gap.dtype)
    return p.where(p.absolute(weight) < 0.5, start + gap * weight, end - gap * (1 - weight))


@aten("addcmul", takes="self tensor1 tensor2 value")
def addcmul(x: Operand, a: Operand, b: Operand, value: float) -> Array:
    x, a, b = p.promoted(x, a, b)
    return p.add(x, p.scaled(a, value) * b)


@aten("addcdiv", takes="self tensor1 tensor2 value")
def addcdiv(x: Operand, a: Operand, b: Operand, value: float) -> Array:
    x, a, b = p.promoted(x, a, b)
    return p.add(x, p.scaled(a, value) / b)


@aten("logaddexp", takes="self other")
def logaddexp(a: Operand, b: Operand) -> Array:
    gap = p.where(p.eq(a, b), 0, p.absolute(p.sub(a, b)))  # equal infinities have no difference
    return p.add(p.maximum(a, b), p.log1p(p.exp(-gap)))


@aten("sinc", "special_sinc")
def sinc(x: Array) -> Array:
    return p.where(p.eq(x, 0), 1, p.sin(x * math.pi) / (x * math.pi))


@aten("logit", "special_logit", takes="self eps")
def logit(x: Array, eps: float | None) -> Array:
    x = p.as_float(x)
    if eps is not None and eps > 0.5:  # PyTorch's kernels differ on which bound then wins
        raise unsupported(f"clamps to the empty range [{eps:g}, {1 - eps:g}]", "use eps <= 0.5")
    if eps is not None and eps >= 0:
        x = clamp(x, eps, float(1 - x.dtype.type(eps)))
    return p.log(x / (1 - x))


aten("special_expit")(p.sigmoid)
