"""Pointwise primitives. One entry is a whole op: its ATen names, reference and C forms."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import BOOL, FLOAT, constant
from tickwise.ops import primitives
from tickwise.ops.array import Array, Operand, lift, wrap
from tickwise.ops.broadcast import align, common_dtype
from tickwise.ops.table import Role, aten, primitive

CAST = primitive("cast", Role.POINTWISE)
WHERE = primitive(
    "where", Role.POINTWISE, torch="where", c="{0} ? {1} : {2}", vector="tw_select({0}, {1}, {2})"
)


def _apply(op: str, arrays: list[Array], dtype: np.dtype[Any]) -> Array:
    tensors, axes = align(arrays)
    frame = np.broadcast_shapes(*(x.frame for x in tensors))
    return wrap(primitives.framewise(op, tensors, frame, dtype), axes)


def cast(x: Operand, dtype: np.dtype[Any]) -> Array:
    x = lift(x)
    if x.dtype == dtype:
        return x
    if x.tensor.value is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            return Array(constant(x.tensor.value.astype(dtype)[0]), x.axes)
    return Array(primitives.framewise(CAST, [x.tensor], x.tensor.frame, dtype), x.axes)


def pointwise(
    name: str,
    c: str,
    vector: str = "",
    *,
    takes: Literal["numbers", "floats", "bools"] = "numbers",
    gives: np.dtype[Any] | None = None,
    costly: bool = False,
    torch: str | None = None,
    spelled: tuple[str, ...] | None = None,
) -> Callable[..., Array]:
    """Define an op. Its `torch` function and ATen spelling default to its name."""
    primitive(name, Role.POINTWISE, torch=torch or name, c=c, vector=vector, costly=costly)

    @aten(*((name,) if spelled is None else spelled))
    def apply(*operands: Operand) -> Array:
        dtype = BOOL if takes == "bools" else common_dtype(operands)
        if takes == "floats" and dtype.kind != "f":
            dtype = FLOAT
        return _apply(name, [cast(x, dtype) for x in operands], gives or dtype)

    return apply


def _function(name: str, vectorised: bool = True, **options: Any) -> Callable[..., Array]:
    """A function that libm has under the same name."""
    vector = f"tw_{name}({{0}})" if vectorised else ""
    return pointwise(name, f"{name}({{0}})", vector, takes="floats", costly=True, **options)


def _infix(name: str, symbol: str, **options: Any) -> Callable[..., Array]:
    return pointwise(name, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", **options)


_plus = _infix("add", "+", spelled=())
_minus = _infix("sub", "-", spelled=())
mul = _infix("mul", "*", spelled=("mul", "multiply"))
_divide = _infix("div", "/", takes="floats", spelled=("true_divide",))
lt, le = _infix("lt", "<", gives=BOOL), _infix("le", "<=", gives=BOOL)
gt, ge = _infix("gt", ">", gives=BOOL), _infix("ge", ">=", gives=BOOL)
eq, ne = _infix("eq", "==", gives=BOOL), _infix("ne", "!=", gives=BOOL)
logical_and = _infix("logical_and", "&", takes="bools")
logical_or = _infix("logical_or", "|", takes="bools")
logical_xor = _infix("logical_xor", "^", takes="bools")
logical_not = pointwise("logical_not", "!{0}", "~{0}", takes="bools")
neg = pointwise("neg", "-{0}", "-{0}", spelled=("neg", "negative"))
absolute = pointwise("abs", "{0} < 0 ? -{0} : {0}", "tw_abs({0})", spelled=("abs", "absolute"))
maximum = pointwise(
    "maximum",
    "{0} > {1} || {0} != {0} ? {0} : {1}",
    "tw_max({0}, {1})",
    spelled=("maximum", "max.other"),
)
minimum = pointwise(
    "minimum",
    "{0} < {1} || {0} != {0} ? {0} : {1}",
    "tw_min({0}, {1})",
    spelled=("minimum", "min.other"),
)
# One instruction each, where the bound is known not to be NaN.
at_least = pointwise(
    "at_least", "{0} < {1} ? {1} : {0}", "tw_at_least({0}, {1})", torch="maximum", spelled=()
)
at_most = pointwise(
    "at_most", "{0} > {1} ? {1} : {0}", "tw_at_most({0}, {1})", torch="minimum", spelled=()
)
sqrt = pointwise("sqrt", "sqrt({0})", "tw_sqrt({0})", takes="floats")
exp, expm1, log, log1p = (_function(name) for name in ("exp", "expm1", "log", "log1p"))
tanh, erf, sin, cos = (_function(name) for name in ("tanh", "erf", "sin", "cos"))
sigmoid = pointwise(
    "sigmoid", "1 / (1 + exp(-{0}))", "tw_sigmoid({0})", takes="floats", costly=True
)
for _name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc"):
    _function(_name, vectorised=False)
atan2 = pointwise("atan2", "atan2({0}, {1})", takes="floats")
general_pow = pointwise("pow", "pow({0}, {1})", takes="floats", spelled=())
floor = pointwise("floor", "floor({0})", "tw_floor({0})")
ceil = pointwise("ceil", "ceil({0})", "-tw_floor(-{0})")
trunc = pointwise("trunc", "trunc({0})")
round_even = pointwise("round", "rint({0})", "tw_round({0})", spelled=("round.default",))
floor_divide = pointwise("floor_divide", "tw_floor_divide({0}, {1})")
remainder = pointwise("remainder", "tw_remainder({0}, {1})")
fmod = pointwise("fmod", "tw_fmod({0}, {1})")


@aten("add")
def add(a: Operand, b: Operand, alpha: float = 1) -> Array:
    b = b if alpha == 1 else mul(b, alpha)
    return logical_or(a, b) if common_dtype([a, b]) == BOOL else _plus(a, b)


@aten("sub", "subtract")
def sub(a: Operand, b: Operand, alpha: float = 1) -> Array:
    return _minus(a, b if alpha == 1 else mul(b, alpha))


@aten("div", "divide")
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return _divide(a, b)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    is_float = common_dtype([a, b]).kind == "f"
    return trunc(_divide(a, b)) if is_float else floor_divide(sub(a, fmod(a, b)), b)


@aten("where")
def where(condition: Operand, a: Operand | None = None, b: Operand | None = None) -> Array:
    if a is None or b is None:
        raise unsupported("has a shape that depends on the data", "use `where(mask, a, b)`")
    dtype = common_dtype([a, b])
    if dtype == BOOL:
        return logical_or(logical_and(condition, a), logical_and(logical_not(condition), b))
    return _apply(WHERE, [cast(condition, BOOL), cast(a, dtype), cast(b, dtype)], dtype)
