"""The primitives on single elements. One entry is a whole op: spellings, C forms and gradient."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np

from tickwise.ir import BOOL, FLOAT, Node, Role, Tensor
from tickwise.ir.dtypes import DTYPES
from tickwise.ops.primitives.base import (
    Composites,
    Onnx,
    Primitive,
    common_dtype,
    common_frame,
    gives,
    need,
    torch,
    torch_dtype,
)


class Pointwise(Primitive):
    role = Role.POINTWISE
    c: ClassVar[str]  # on scalars of any dtype; `{0}` is the first operand
    vector: ClassVar[str] = ""  # on float32 lanes and masks; without it the op runs on scalars
    costly: ClassVar[bool] = False  # too large to repeat for each register of a tile
    # Whether a compiler could fuse its last step with a sum, which the model rounds separately.
    may_end_in_product: ClassVar[bool] = False
    takes: ClassVar[Literal["numbers", "floats", "bools"]] = "numbers"  # all of one dtype
    result: ClassVar[np.dtype[Any] | None] = None  # its dtype, if not the operands'
    aten: ClassVar[tuple[str, ...]] = ()  # the ATen ops that it is, with no further arguments
    in_torch: ClassVar[str] = ""  # the function in `torch` that is its reference
    onnx: ClassVar[str] = ""  # the ONNX op that means the same, if there is one
    # For each operand, its gradient from `(composites, g, y, *operands)`; None stands for zero.
    slopes: ClassVar[tuple[Callable[..., Any] | None, ...]] = ()

    def check(self, node: Node, *operands: Tensor) -> None:
        count = len({field for _, field, _, _ in string.Formatter().parse(self.c) if field})
        need(len(operands) == count, f"it takes {count} operands")
        dtype, kinds = common_dtype(operands), {"floats": "f", "bools": "b"}.get(self.takes, "fiub")
        need(dtype.kind in kinds, f"it takes {self.takes}")
        gives(node.output, common_frame(operands), self.result or dtype)

    def has_vector_form(self, node: Node) -> bool:
        wanted = BOOL if self.takes == "bools" else FLOAT
        return bool(self.vector) and all(x.dtype == wanted for x in node.inputs)

    def c_form(self, node: Node, on_lanes: bool) -> str:
        return self.vector if on_lanes else self.c

    def reference(self, node: Node, *operands: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = getattr(torch, self.in_torch)(*operands)
        return result

    def gradient(self, ops: Composites, wanted: int, g: Any, y: Any, *operands: Any) -> Any:
        if not self.slopes:
            return super().gradient()
        slope = self.slopes[wanted]
        return slope and ops.summed_to(slope(ops, g, y, *operands), operands[wanted])


class Cast(Pointwise):
    """To the dtype of its output."""

    name = "cast"
    slopes = (lambda ops, g, y, x: ops.cast(g, x.dtype),)

    def check(self, node: Node, x: Tensor) -> None:  # type: ignore[override]
        gives(node.output, x.frame, node.output.dtype)

    def has_vector_form(self, node: Node) -> bool:
        return {node.inputs[0].dtype, node.output.dtype} == {FLOAT, BOOL}

    def c_form(self, node: Node, on_lanes: bool) -> str:
        if node.output.dtype == BOOL:
            return "{0} != 0"
        if on_lanes:
            return "tw_select({0}, tw_splat(1.0f), tw_splat(0.0f))"
        is_bool = node.inputs[0].dtype == BOOL
        return "{0} != 0" if is_bool else f"({DTYPES[node.output.dtype.name].c}){{0}}"

    def reference(self, node: Node, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].to(torch_dtype(node.output.dtype))

    def to_onnx(self, w: Onnx, node: Node, x: Any) -> Any:
        return w.cast(x, node.output.dtype)


class Where(Pointwise):
    name, in_torch, onnx = "where", "where", "Where"
    c, vector = "{0} ? {1} : {2}", "tw_select({0}, {1}, {2})"
    slopes = (
        None,
        lambda ops, g, y, mask, *_: ops.where(mask, g, 0),
        lambda ops, g, y, mask, *_: ops.where(mask, 0, g),
    )

    def check(self, node: Node, mask: Tensor, a: Tensor, b: Tensor) -> None:  # type: ignore[override]
        need(mask.dtype == BOOL != a.dtype, "it picks numbers by a bool")
        gives(node.output, common_frame([mask, a, b]), common_dtype([a, b]))

    def has_vector_form(self, node: Node) -> bool:
        return node.output.dtype in (FLOAT, BOOL)


class RoundToHalf(Pointwise):
    """The nearest float16, held in a float32."""

    name, stored = "round_to_half", False
    c, vector = "tw_to_half(tw_splat({0}))[0]", "tw_to_half({0})"
    slopes = (lambda ops, g, *_: g,)

    def reference(self, node: Node, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].half().float()


class _Dividing(Pointwise):
    def reference(self, node: Node, *operands: torch.Tensor) -> torch.Tensor:
        a, b = operands
        if a.is_floating_point():
            return super().reference(node, a, b)
        # The slots around a signal may hold zeros, which must not raise.
        return torch.where(b == 0, 0, super().reference(node, a, torch.where(b == 0, 1, b)))


class _Rounding(Pointwise):
    def c_form(self, node: Node, on_lanes: bool) -> str:
        # libm would take a large integer through a double.
        return super().c_form(node, on_lanes) if node.output.dtype.kind == "f" else "{0}"


def pointwise(
    name: str, c: str, vector: str = "", kind: type[Pointwise] = Pointwise, **forms: Any
) -> Pointwise:
    """Define an op by the fields of `Pointwise`. Its spellings default to its name."""
    spellings = {"aten": (name,), "in_torch": name, "onnx": name.capitalize()}
    op: Pointwise = type(
        name, (kind,), {"name": name, "c": c, "vector": vector} | spellings | forms
    )()
    return op


def _function(name: str, *slopes: Any, vectorised: bool = True, **forms: Any) -> Pointwise:
    """A function that libm has under the same name."""
    c, vector = f"{name}({{0}})", f"tw_{name}({{0}})" * vectorised
    return pointwise(name, c, vector, takes="floats", costly=True, slopes=slopes, **forms)


def _infix(name: str, symbol: str, *slopes: Any, **forms: Any) -> Pointwise:
    form = f"{{0}} {symbol} {{1}}"
    return pointwise(name, form, form, slopes=slopes, **forms)


def _same(ops: Composites, g: Any, *_: Any) -> Any:
    return g


def _opposite(ops: Composites, g: Any, *_: Any) -> Any:
    return -g


def _if_larger(ops: Composites, g: Any, a: Any, b: Any) -> Any:
    wins, ties = a > b, ops.eq(a, b)
    return ops.where(wins, g, ops.where(ties, g * 0.5, 0))


ADD = _infix("add", "+", _same, _same, aten=())
_infix("sub", "-", _same, _opposite, aten=())
MUL = _infix(
    "mul",
    "*",
    lambda ops, g, y, a, b: g * b,
    lambda ops, g, y, a, b: g * a,
    aten=("mul", "multiply"),
    may_end_in_product=True,
)
_infix(
    "div",
    "/",
    lambda ops, g, y, a, b: g / b,
    lambda ops, g, y, a, b: -g * y / b,
    takes="floats",
    aten=("true_divide",),
    may_end_in_product=True,  # by a power of two
)
_infix("lt", "<", result=BOOL, onnx="Less")
_infix("le", "<=", result=BOOL, onnx="LessOrEqual")
_infix("gt", ">", result=BOOL, onnx="Greater")
GE = _infix("ge", ">=", result=BOOL, onnx="GreaterOrEqual")
_infix("eq", "==", result=BOOL, onnx="Equal")
_infix("ne", "!=", result=BOOL, onnx="")
_infix("logical_and", "&", takes="bools", onnx="And")
_infix("logical_or", "|", takes="bools", onnx="Or")
_infix("logical_xor", "^", takes="bools", onnx="Xor")
pointwise("logical_not", "!{0}", "~{0}", takes="bools", onnx="Not")
pointwise("neg", "-{0}", "-{0}", aten=("neg", "negative"), slopes=(_opposite,))
pointwise(
    "abs",
    "{0} <= 0 ? 0 - {0} : {0}",
    "tw_abs({0})",
    aten=("abs", "absolute"),
    slopes=(lambda ops, g, y, x: ops.where(x > 0, g, ops.where(x < 0, -g, 0)),),
)
MAXIMUM = pointwise(
    "maximum",
    "{0} > {1} || {0} != {0} ? {0} : {1}",
    "tw_max({0}, {1})",
    aten=("maximum", "max.other"),
    onnx="Max",
    slopes=(
        lambda ops, g, y, a, b: _if_larger(ops, g, a, b),
        lambda ops, g, y, a, b: _if_larger(ops, g, b, a),
    ),
)
MINIMUM = pointwise(
    "minimum",
    "{0} < {1} || {0} != {0} ? {0} : {1}",
    "tw_min({0}, {1})",
    aten=("minimum", "min.other"),
    onnx="Min",
)
# One instruction each, where the bound is known not to be NaN.
pointwise(
    "at_least",
    "{0} < {1} ? {1} : {0}",
    "tw_at_least({0}, {1})",
    aten=(),
    in_torch="maximum",
    onnx="Max",
    slopes=(lambda ops, g, y, x, low: ops.where(x >= low, g, 0), None),
)
pointwise(
    "at_most",
    "{0} > {1} ? {1} : {0}",
    "tw_at_most({0}, {1})",
    aten=(),
    in_torch="minimum",
    onnx="Min",
    slopes=(lambda ops, g, y, x, high: ops.where(x <= high, g, 0), None),
)
pointwise(
    "sqrt", "sqrt({0})", "tw_sqrt({0})", takes="floats", slopes=(lambda ops, g, y, x: g / (y + y),)
)
_function("exp", lambda ops, g, y, x: g * y, may_end_in_product=True)
_function("exp2", lambda ops, g, y, x: g * y * math.log(2), onnx="", may_end_in_product=True)
_function("log", lambda ops, g, y, x: g / x)
_function("log2", lambda ops, g, y, x: g / (x * math.log(2)), onnx="")
_function("log10", lambda ops, g, y, x: g / (x * math.log(10)), onnx="")
_function("expm1", onnx="", may_end_in_product=True)
_function("log1p", onnx="")
_function("tanh", lambda ops, g, y, x: g * (1 - y * y))
_function("erf", lambda ops, g, y, x: g * ops.exp(-(x * x)) * (2 / math.sqrt(math.pi)))
_function("sin", lambda ops, g, y, x: g * ops.cos(x))
_function("cos", lambda ops, g, y, x: -g * ops.sin(x))
pointwise(
    "sigmoid",
    "1 / (1 + exp(-{0}))",
    "tw_sigmoid({0})",
    takes="floats",
    costly=True,
    slopes=(lambda ops, g, y, x: g * y * (1 - y),),
)
for _name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"):
    _function(_name, vectorised=False)
_function("erfc", vectorised=False, onnx="")
pointwise("atan2", "atan2({0}, {1})", takes="floats", onnx="")
pointwise(
    "pow",
    "pow({0}, {1})",
    takes="floats",
    aten=(),
    may_end_in_product=True,  # as a square
    slopes=(
        lambda ops, g, y, a, b: ops.where(ops.eq(b, 0), 0, g * b * ops.general_pow(a, b - 1)),
        lambda ops, g, y, a, b: ops.where(ops.eq(a, 0), 0, g * y * ops.log(a)),
    ),
)
pointwise("floor", "floor({0})", "tw_floor({0})", _Rounding, slopes=(None,))
pointwise("ceil", "ceil({0})", "-tw_floor(-{0})", _Rounding, slopes=(None,))
pointwise("trunc", "trunc({0})", kind=_Rounding, onnx="", slopes=(None,))
pointwise("round", "rint({0})", "tw_round({0})", _Rounding, aten=("round.default",))
pointwise("floor_divide", "tw_floor_divide({0}, {1})", kind=_Dividing, onnx="")
pointwise("remainder", "tw_remainder({0}, {1})", kind=_Dividing, onnx="")
pointwise(
    "fmod",
    "tw_fmod({0}, {1})",
    kind=_Dividing,
    onnx="",
    slopes=(_same, lambda ops, g, y, a, b: -g * ops.trunc(a / b)),
)

# The op that each kind of reduction folds with.
COMBINING = {"sum": ADD, "max": MAXIMUM, "min": MINIMUM}
