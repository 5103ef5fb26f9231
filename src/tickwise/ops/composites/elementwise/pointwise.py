"""Pointwise primitives. One entry is a whole op: its ATen names, reference and C forms."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import BOOL, FLOAT, constant
from tickwise.ops import primitives
from tickwise.ops.array import Array, Operand, lift, wrap
from tickwise.ops.broadcast import align, common_dtype
from tickwise.ops.table import ONNX, Role, aten, primitive

CAST = primitive("cast", Role.POINTWISE)
WHERE = primitive(
    "where",
    Role.POINTWISE,
    torch="where",
    onnx="Where",
    c="{0} ? {1} : {2}",
    vector="tw_select({0}, {1}, {2})",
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
    onnx: str | None = None,
    spelled: tuple[str, ...] | None = None,
) -> Callable[..., Array]:
    """Define an op. Its spellings in torch, ATen and ONNX default to its name."""
    spellings = {"torch": torch or name, "onnx": name.capitalize() if onnx is None else onnx}
    dtypes = {"takes": takes, "gives": gives}
    primitive(name, Role.POINTWISE, c=c, vector=vector, costly=costly, **spellings, **dtypes)

    @aten(*((name,) if spelled is None else spelled))
    def apply(*operands: Operand) -> Array:
        dtype = BOOL if takes == "bools" else common_dtype(operands)
        if takes == "floats" and dtype.kind not in "fc":
            dtype = FLOAT
        return _apply(name, [cast(x, dtype) for x in operands], gives or dtype)

    if spellings["onnx"]:
        ONNX.setdefault(spellings["onnx"], apply)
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
lt = _infix("lt", "<", gives=BOOL, onnx="Less")
le = _infix("le", "<=", gives=BOOL, onnx="LessOrEqual")
gt = _infix("gt", ">", gives=BOOL, onnx="Greater")
ge = _infix("ge", ">=", gives=BOOL, onnx="GreaterOrEqual")
eq = _infix("eq", "==", gives=BOOL, onnx="Equal")
ne = _infix("ne", "!=", gives=BOOL, onnx="")
logical_and = _infix("logical_and", "&", takes="bools", onnx="And")
logical_or = _infix("logical_or", "|", takes="bools", onnx="Or")
logical_xor = _infix("logical_xor", "^", takes="bools", onnx="Xor")
logical_not = pointwise("logical_not", "!{0}", "~{0}", takes="bools", onnx="Not")
neg = pointwise("neg", "-{0}", "-{0}", spelled=("neg", "negative"))
absolute = pointwise("abs", "{0} < 0 ? -{0} : {0}", "tw_abs({0})", spelled=("abs", "absolute"))
maximum = pointwise(
    "maximum",
    "{0} > {1} || {0} != {0} ? {0} : {1}",
    "tw_max({0}, {1})",
    onnx="Max",
    spelled=("maximum", "max.other"),
)
minimum = pointwise(
    "minimum",
    "{0} < {1} || {0} != {0} ? {0} : {1}",
    "tw_min({0}, {1})",
    onnx="Min",
    spelled=("minimum", "min.other"),
)
# One instruction each, where the bound is known not to be NaN.
at_least = pointwise(
    "at_least",
    "{0} < {1} ? {1} : {0}",
    "tw_at_least({0}, {1})",
    torch="maximum",
    onnx="Max",
    spelled=(),
)
at_most = pointwise(
    "at_most",
    "{0} > {1} ? {1} : {0}",
    "tw_at_most({0}, {1})",
    torch="minimum",
    onnx="Min",
    spelled=(),
)
sqrt = pointwise("sqrt", "sqrt({0})", "tw_sqrt({0})", takes="floats")
exp, log = _function("exp"), _function("log")
expm1, log1p = _function("expm1", onnx=""), _function("log1p", onnx="")
tanh, erf, sin, cos = (_function(name) for name in ("tanh", "erf", "sin", "cos"))
sigmoid = pointwise(
    "sigmoid", "1 / (1 + exp(-{0}))", "tw_sigmoid({0})", takes="floats", costly=True
)
for _name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"):
    _function(_name, vectorised=False)
_function("erfc", vectorised=False, onnx="")
atan2 = pointwise("atan2", "atan2({0}, {1})", takes="floats", onnx="")
general_pow = pointwise("pow", "pow({0}, {1})", takes="floats", spelled=())
floor = pointwise("floor", "floor({0})", "tw_floor({0})")
ceil = pointwise("ceil", "ceil({0})", "-tw_floor(-{0})")
trunc = pointwise("trunc", "trunc({0})", onnx="")
round_even = pointwise("round", "rint({0})", "tw_round({0})", spelled=("round.default",))
floor_divide = pointwise("floor_divide", "tw_floor_divide({0}, {1})", onnx="")
remainder = pointwise("remainder", "tw_remainder({0}, {1})", onnx="")
fmod = pointwise("fmod", "tw_fmod({0}, {1})", onnx="")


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
