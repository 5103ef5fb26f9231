"""The pointwise primitives on arrays, which broadcast and promote as in PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import BOOL, FLOAT
from tickwise.ops import primitives
from tickwise.ops.array import Array, Operand, lift, wrap
from tickwise.ops.broadcast import align, common_dtype
from tickwise.ops.builder import weight
from tickwise.ops.primitives.base import PRIMITIVES
from tickwise.ops.primitives.pointwise import Cast, Pointwise, RoundToHalf, Where
from tickwise.ops.table import ONNX, aten

_ROUNDINGS = ("floor", "ceil", "trunc", "round")  # C takes an integer through a double for these


def _apply(op: Pointwise, arrays: list[Array], dtype: np.dtype[Any]) -> Array:
    tensors, axes = align(arrays)
    frame = np.broadcast_shapes(*(x.frame for x in tensors))
    return wrap(primitives.framewise(op, tensors, frame, dtype), axes)


def cast(x: Operand, dtype: np.dtype[Any]) -> Array:
    x = lift(x)
    if x.dtype == dtype:
        return x
    if x.tensor.value is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            return Array(weight(x.tensor.value.astype(dtype)[0], x.tensor.name), x.axes)
    return Array(primitives.framewise(Cast(), [x.tensor], x.tensor.frame, dtype), x.axes)


def promoted(*operands: Operand) -> list[Array]:
    """In their common dtype, so that no step of a formula computes in a narrower one."""
    dtype = common_dtype(operands)
    return [cast(x, dtype) for x in operands]


def as_float(x: Array) -> Array:
    return x if x.dtype.kind in "fc" else cast(x, FLOAT)


def round_to_half(x: Array) -> Array:
    return Array(primitives.framewise(RoundToHalf(), [x.tensor], x.tensor.frame, FLOAT), x.axes)


def _on_arrays(op: Pointwise) -> Callable[..., Array]:
    @aten(*op.aten, takes="self other?")
    def apply(*operands: Operand) -> Array:
        dtype = BOOL if op.takes == "bools" else common_dtype(operands)
        if op.takes == "floats" and dtype.kind not in "fc":
            dtype = FLOAT
        if op.name in _ROUNDINGS and dtype.kind != "f":
            return lift(operands[0])
        return _apply(op, [cast(x, dtype) for x in operands], op.result or dtype)

    if op.onnx:
        ONNX.setdefault(op.onnx, apply)
    return apply


_OPS = {
    name: _on_arrays(kind())
    for name, kind in PRIMITIVES.items()
    if issubclass(kind, Pointwise) and kind not in (Cast, RoundToHalf, Where)
}


def _named(names: str) -> list[Callable[..., Array]]:
    return [_OPS[name] for name in names.split()]


_plus, _minus, mul, _divide, neg, absolute, general_pow = _named("add sub mul div neg abs pow")
lt, le, gt, ge, eq, ne = _named("lt le gt ge eq ne")
logical_and, logical_or, logical_not = _named("logical_and logical_or logical_not")
maximum, minimum, at_least, at_most = _named("maximum minimum at_least at_most")
sqrt, exp, log, expm1, log1p, sigmoid = _named("sqrt exp log expm1 log1p sigmoid")
tanh, erf, sin, cos, atan2, logical_xor = _named("tanh erf sin cos atan2 logical_xor")
floor, ceil, trunc, round_even = _named("floor ceil trunc round")
floor_divide, remainder, fmod = _named("floor_divide remainder fmod")


def scaled(x: Array, factor: float) -> Array:
    """In the dtype of `x`, as ATen applies an `alpha`."""
    return x if factor == 1 else mul(x, cast(factor, x.dtype))


def divided(x: Array, count: float) -> Array:
    """By multiplying only where that is exact: `41 * (1 / 41)` is not 1 in float32."""
    if abs(math.frexp(count)[0]) == 0.5:
        return x if count == 1 else mul(x, 1 / count)
    return _divide(x, count)


@aten("add", takes="self other alpha")
def add(a: Operand, b: Operand, alpha: float = 1) -> Array:
    a, b = promoted(a, b)
    return (logical_or if a.dtype == BOOL else _plus)(a, scaled(b, alpha))


@aten("sub", "subtract", takes="self other alpha")
def sub(a: Operand, b: Operand, alpha: float = 1) -> Array:
    a, b = promoted(a, b)
    return _minus(a, scaled(b, alpha))


@aten("div", "divide", takes="self other rounding_mode?")
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return _divide(a, b)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    is_float = common_dtype([a, b]).kind == "f"
    return trunc(_divide(a, b)) if is_float else floor_divide(sub(a, fmod(a, b)), b)


@aten("where", takes="condition self? other?")
def where(condition: Operand, a: Operand | None = None, b: Operand | None = None) -> Array:
    if a is None or b is None:
        raise unsupported("has a shape that depends on the data", "use `where(mask, a, b)`")
    dtype = common_dtype([a, b])
    if dtype == BOOL:
        return logical_or(logical_and(condition, a), logical_and(logical_not(condition), b))
    return _apply(Where(), [cast(condition, BOOL), cast(a, dtype), cast(b, dtype)], dtype)
