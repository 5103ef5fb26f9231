"""Ops on single elements. Those that are primitives come straight from the op table."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tickwise.importers.onnx.call import Call, check, check_broadcast, lowers
from tickwise.importers.onnx.values import computed_dtype
from tickwise.ops.array import Array, lift
from tickwise.ops.composites.elementwise import activations as a
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.table import ATEN, ONNX


def _operands(call: Call) -> list[Array]:
    arrays = [call.array(index) for index in range(len(call.inputs))]
    check_broadcast(*(x.shape for x in arrays))
    return arrays


def _chained(combine: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *terms: functools.reduce(combine, terms)


def _divide(x: Array, y: Array) -> Array:
    return p.div(x, y, None if x.dtype.kind == "f" else "trunc")


def _sign(x: Array) -> Array:
    return p.where(p.ne(x, x), x, ATEN["sign"](x))  # PyTorch's is 0 for NaN


def _softsign(x: Array) -> Array:
    return p.div(x, 1 + p.absolute(x))


def _shrink(x: Array, width: float, bias: float) -> Array:
    return p.cast(p.where(x < -width, x + bias, p.where(x > width, x - bias, 0)), x.dtype)


_PLAIN: dict[str, Callable[..., Any]] = {
    **ONNX,
    **{op: ATEN[op.lower()] for op in "Expm1 HardSwish IsNaN Log1p Mish Reciprocal".split()},
    **{op: ATEN[op.lower()] for op in ("Relu", "Softplus")},
    "Div": _divide,
    "Max": _chained(p.maximum),
    "Mean": lambda *terms: _chained(p.add)(*terms) / len(terms),
    "Min": _chained(p.minimum),
    "PRelu": a.leaky_relu,
    "Sign": _sign,
    "Softsign": _softsign,
    "Sum": _chained(p.add),
    "Where": p.where,
}
lowers(*_PLAIN)(lambda call: _PLAIN[call.op](*_operands(call)))

_WITH_ATTRIBUTES: dict[str, Callable[[Array, Call], Any]] = {
    "Cast": lambda x, call: p.cast(x, computed_dtype(call.cast_type())),
    "Celu": lambda x, call: ATEN["celu"](x, call["alpha"]),
    "Elu": lambda x, call: a.elu(x, call["alpha"]),
    "Gelu": lambda x, call: a.gelu(x, call.choice("approximate", "none", "tanh")),
    "HardSigmoid": lambda x, call: a.clamp(x * call["alpha"] + call["beta"], 0, 1),
    "LeakyRelu": lambda x, call: a.leaky_relu(x, call["alpha"]),
    "Selu": lambda x, call: a.elu(x, call["alpha"], call["gamma"]),
    "Shrink": lambda x, call: _shrink(x, call["lambd"], call["bias"]),
    "ThresholdedRelu": lambda x, call: p.where(x > call["alpha"], x, 0),
}
lowers(*_WITH_ATTRIBUTES)(lambda call: _WITH_ATTRIBUTES[call.op](call.array(), call))


@lowers("Clip")
def clip(call: Call) -> Array:
    bounds = [call.operand(index) for index in (1, 2)]
    for bound in bounds:
        check(not isinstance(bound, Array) or not any(bound.axes), "needs single bounds")
    return a.clamp(call.array(), *(b.reshape([]) if isinstance(b, Array) else b for b in bounds))


@lowers("Pow")
def power(call: Call) -> Array:
    x, exponent = _operands(call)
    number = exponent.tensor.scalar if not any(exponent.axes) else None
    if x.dtype.kind != "f" and isinstance(number, float) and number.is_integer():
        number = int(number)
    base = x.with_rank(exponent.rank)
    if x.dtype.kind != "f" and not (isinstance(number, int) and 0 < number < 64):
        base = p.cast(base, np.dtype(np.float64))  # as ONNX Runtime does
    return p.cast(a.power(base, exponent if number is None else number), x.dtype)


@lowers("Mod")
def mod(call: Call) -> Array:
    return (p.fmod if call["fmod"] else p.remainder)(*_operands(call))


@lowers("IsInf")
def is_infinite(call: Call) -> Array:
    x = call.array()
    low, high = (
        p.eq(x, sign * math.inf if call[key] else math.nan)
        for sign, key in ((-1, "detect_negative"), (1, "detect_positive"))
    )
    return p.logical_or(low, high)


@lowers("Dropout")
def dropout(call: Call) -> Any:
    check_not_training(call)
    return call.array()


def check_not_training(call: Call) -> None:
    call.ignore("ratio", "seed")  # they only matter in training
    training = call.constant("training_mode", "a mode")
    if training is not None and np.any(training):
        ratio = call.constant("ratio", "a ratio")
        a.dropout(lift(0.0), 0.5 if ratio is None else float(np.max(ratio)), True)
