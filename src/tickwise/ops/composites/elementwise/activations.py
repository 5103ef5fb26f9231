"""Activations and other pointwise ops that are composites of the primitives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.ir import BOOL
from tickwise.ops.array import Array, Operand, lift
from tickwise.ops.broadcast import common_dtype
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.shapes import chunk
from tickwise.ops.table import aten


def in_train_mode(what: str) -> Refusal:
    return not_streamable(f"is in train mode, where {what}", "call `model.eval()` first")


@aten("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Array, probability: float, train: bool) -> Array:
    if train and probability > 0:
        raise in_train_mode("dropout makes the result random")
    return x


@aten("clamp", "clip", "hardtanh")
def clamp(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Array:
    for bound, quick, general in ((low, p.at_least, p.maximum), (high, p.at_most, p.minimum)):
        if bound is not None:
            is_number = isinstance(bound, int | float) and not math.isnan(bound)
            x = (quick if is_number else general)(x, bound)
    return lift(x)


@aten("leaky_relu")
def leaky_relu(x: Array, slope: Operand) -> Array:
    return p.where(x > 0, x, x * slope)


@aten("prelu")
def prelu(x: Array, weight: Operand) -> Array:
    return leaky_relu(x, lift(weight).reshape([-1, *[1] * (x.rank - 2)]))


@aten("rrelu", "rrelu_with_noise_functional")
def rrelu(x: Array, lower: float, upper: float, training: bool, *_: Any) -> Array:
    if training:
        raise in_train_mode("its slope is random")
    return leaky_relu(x, (lower + upper) / 2)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


@aten("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return p.where(
        x > 0, _scaled(x, scale), _scaled(p.expm1(_scaled(x, input_scale)), alpha * scale)
    )


@aten("gelu")
def gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        root = math.sqrt(2 / math.pi)
        bend = p.tanh(x * (root + root * 0.044715 * (x * x)))
    else:
        bend = p.erf(x * math.sqrt(0.5))
    return p.mul(x, 0.5 + 0.5 * bend)


@aten("softplus")
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    z = _scaled(x, beta)
    return p.where(z > threshold, x, _scaled(p.log1p(p.exp(z)), 1 / beta))


@aten("hardsigmoid")
def hardsigmoid(x: Array) -> Array:
    return p.mul(clamp(x + 3, 0, 6), 1 / 6)


@aten("glu")
def glu(x: Array, dim: int) -> Array:
    value, gate = chunk(x, 2, dim)
    return p.mul(value, p.sigmoid(gate))


@aten("pow")
def power(x: Operand, exponent: Operand) -> Array:
    if isinstance(exponent, np.ndarray) and exponent.ndim == 0:
        exponent = exponent.item()
    if not isinstance(exponent, int | float):
        return p.general_pow(x, exponent)
    x = p.cast(x, common_dtype([x, exponent]))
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


@aten("nan_to_num")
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


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_FORMULAS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: clamp(x, 0),
    "relu6": lambda x: clamp(x, 0, 6),
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "selu": lambda x: elu(x, _SELU_ALPHA, _SELU_SCALE),
    "celu": lambda x, alpha: elu(x, alpha, 1, 1 / alpha),
    "silu": lambda x: x / (1 + p.exp(-x)),
    "mish": lambda x: x * p.tanh(softplus(x)),
    "hardswish": lambda x: x * hardsigmoid(x),
    "log_sigmoid": lambda x: clamp(x, None, 0) - p.log1p(p.exp(-p.absolute(x))),
    "threshold": lambda x, level, value: p.where(x <= level, value, x),
    "hardshrink": lambda x, width: p.where(p.absolute(x) <= width, 0, x),
    "softshrink": lambda x, width: x - clamp(x, -width, width),
    "rsub": lambda a, b, alpha: p.sub(b, a, alpha),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / p.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "sign sgn": lambda x: p.cast(x > 0, x.dtype) - p.cast(x < 0, x.dtype),
    "hypot": lambda a, b: p.sqrt(a * a + b * b),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "addcmul": lambda x, a, b, value: x + _scaled(p.mul(a, b), value),
    "addcdiv": lambda x, a, b, value: x + _scaled(p.div(a, b), value),
    "masked_fill": lambda x, mask, value: p.where(mask, p.cast(value, x.dtype), x),
    "isnan": lambda x: p.ne(x, x),
    "isinf": lambda x: p.eq(p.absolute(x), math.inf),
    "isfinite": lambda x: p.absolute(x) < math.inf,
    "bitwise_and __and__": _on_bools(p.logical_and),
    "bitwise_or __or__": _on_bools(p.logical_or),
    "bitwise_xor __xor__": _on_bools(p.logical_xor),
    "bitwise_not": _on_bools(p.logical_not),
}
for _names, _formula in _FORMULAS.items():
    aten(*_names.split())(_formula)


@aten("logaddexp")
def logaddexp(a: Operand, b: Operand) -> Array:
    gap = p.where(p.eq(a, b), 0, p.absolute(p.sub(a, b)))  # equal infinities have no difference
    return p.add(p.maximum(a, b), p.log1p(p.exp(-gap)))


@aten("sinc", "special_sinc")
def sinc(x: Array) -> Array:
    return p.where(p.eq(x, 0), 1, p.sin(x * math.pi) / (x * math.pi))


@aten("logit", "special_logit")
def logit(x: Array, eps: float | None) -> Array:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return p.log(x / (1 - x))


aten("special_expit")(p.sigmoid)
