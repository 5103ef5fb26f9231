"""A Python number that differs from round to round, such as the index of a loop over time."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from tickwise.errors import unsupported
from tickwise.importers.torch.blame import is_users
from tickwise.importers.torch.loops.variables import only_reports
from tickwise.importers.torch.reach import Opaque
from tickwise.torch_private import is_known

if TYPE_CHECKING:
    from tickwise.importers.torch.loops.cases import Case

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_BITWISE = ("and", "or", "xor")
_LARGE = 2**31  # what an integer of unknown size is taken to reach
_ROUNDINGS = {name: getattr(math, name) for name in ("floor", "ceil", "trunc")} | {"rint": round}
FUNCTIONS = {x: getattr(math, x) for x in "sin cos tan tanh atan exp log log2 log10 sqrt".split()}
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*COMPARISONS, *_ARITHMETIC)},
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": abs,
    "float": float,
    **_ROUNDINGS,
    **FUNCTIONS,
}
_IN_TORCH = {
    **_IN_PYTHON,
    **{name: getattr(torch, name) for name in ("floor", "ceil", "trunc", *FUNCTIONS)},
    "rint": torch.round,
    "min": torch.minimum,
    "max": torch.maximum,
    "float": torch.Tensor.double,
}


def kind_of(value: Any) -> type | None:
    """`bool`, `int` or `float`, if it is a number."""
    if isinstance(value, Number):
        return value.kind
    kinds = {bool: bool, int: int | torch.SymInt, float: float | torch.SymFloat}
    return next((kind for kind, family in kinds.items() if isinstance(value, family)), None)


class Number(Opaque):
    """An expression. Its leaves are plain numbers, the round's own number, and traced tensors."""

    __array_ufunc__ = None

    def __init__(self, case: Case, kind: type, op: str, *operands: Any) -> None:
        self.case, self.kind, self.op, self.operands = case, kind, op, operands
        self._parts = [x for x in operands if isinstance(x, Number)]
        self.is_positional: bool = op != "tensor" and all(x.is_positional for x in self._parts)
        self.reads_length: bool = any(x.reads_length for x in self._parts) or any(
            isinstance(x, torch.SymInt | torch.SymFloat) for x in operands
        )
        self.is_rounded = False  # whether it is a float where Python has a very large integer

    @classmethod
    def of_tensor(cls, case: Case, x: torch.Tensor) -> Number:
        kind = bool if x.dtype == torch.bool else float if x.is_floating_point() else int
        return cls(case, kind, "tensor", x.reshape(()).to(DTYPES[kind], copy=True))

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Only here so that torch takes it as an operand. The loop's mode then replaces it."""
        return NotImplemented

    def apply(self, op: str, *operands: Any) -> Any:
        kinds = {kind_of(x) for x in operands}
        if None in kinds:
            return NotImplemented
        is_rounded = any(x.is_rounded for x in operands if isinstance(x, Number))
        if is_rounded and op in ("mod", *_BITWISE):
            self.case.blocker = self.case.trace.blocker(
                unsupported(
                    "takes the last digits of an integer that could pass 64 bits, in a loop",
                    "take the remainder of each factor first",
                )
            )
        may_fail = op in ("truediv", "floordiv", "mod") and isinstance(operands[1], Number)
        if may_fail and self.case.trace.catches(ZeroDivisionError) and not operands[1]:
            raise ZeroDivisionError("division by zero")
        is_root = op == "pow" and not (isinstance(operands[1], int) and operands[1] >= 0)
        if op in COMPARISONS or (op in _BITWISE and kinds == {bool}):
            return Number(self.case, bool, op, *operands)
        is_float = op in ("truediv", "float", *FUNCTIONS) or is_root or float in kinds
        y = Number(self.case, float if is_float and op not in _ROUNDINGS else int, op, *operands)
        is_power = op == "pow" and float not in kinds and isinstance(operands[1], Number)
        if is_power or (op in ("add", "sub", "mul", "pow") and (is_rounded or size(y) >= 2**63)):
            y.kind, y.is_rounded = float, True
        return y

    def at(self, t: int) -> Any:
        """The value of a positional one in that round."""
        values = (x.at(t) if isinstance(x, Number) else x for x in self.operands)
        found = t if self.op == "round" else _IN_PYTHON[self.op](*values)
        return found if self.reads_length else self.kind(found)

    def tensor(self, rounds: torch.Tensor | None = None) -> torch.Tensor:
        """In its own round, or else in each of these."""
        if self.op in ("round", "tensor"):
            own = self.case.round if rounds is None else rounds
            return own if self.op == "round" else self.operands[0]
        kinds = {self.kind, *map(kind_of, self.operands)}
        dtype = DTYPES[next(kind for kind in (float, int, bool) if kind in kinds)]
        a, *rest = (
            x.tensor(rounds).to(dtype) if isinstance(x, Number) else x for x in self.operands
        )
        if self.op in ("min", "max") and len(self._parts) == 1:
            x, bound = (a, rest[0]) if torch.is_tensor(a) else (rest[0], a)
            return torch.clamp(x, **{"max" if self.op == "min" else "min": bound})
        y: torch.Tensor = _IN_TORCH[self.op](a, *rest)
        return y.to(DTYPES[self.kind])

    def __bool__(self) -> bool:
        return self.case.decide(self if self.kind is bool else self.apply("ne", self, 0))

    def __index__(self) -> Any:
        if (value := self.case.only_value(self)) is None:
            raise self.case.trace.doubt(self)
        return value

    def __int__(self) -> int:
        return int(self.__index__())

    def __float__(self) -> float:
        return float(self.__index__())

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __neg__(self) -> Any:
        return self.apply("mul", self, -1)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.__index__(), digits) if digits is not None else self.apply("rint", self)

    def __rshift__(self, bits: Any) -> Any:
        return self // 2**bits

    def __lshift__(self, bits: Any) -> Any:
        return self * 2**bits

    def __pos__(self) -> Number:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self.apply("floordiv", self, other), self.apply("mod", self, other)

    def __repr__(self) -> str:
        parts = (f"#{id(x)}" if torch.is_tensor(x) else repr(x) for x in self.operands)
        return self._text(repr) if _called_by_the_model() else f"{self.op}({', '.join(parts)})"

    def __format__(self, spec: str) -> str:
        return self._text(lambda x: format(x, spec)) if _called_by_the_model() else repr(self)

    def _text(self, spell: Callable[[Any], str]) -> str:
        """It could be a key or a name, unless it only goes into a message."""
        if any(map(only_reports, self.case.trace.frames_of_the_round())):
            return "..."
        if (value := self.case.only_value(self)) is None:
            raise self.case.trace.stop(
                unsupported(
                    "makes a string of a number that each round of a loop has another of",
                    "branch on the number itself, or put the string straight into `print` or a log",
                )
            )
        return spell(value)


def _called_by_the_model() -> bool:
    """A dataclass's generated `repr` only passes on a call."""
    frame = sys._getframe(2)
    while frame.f_back and (
        (frame.f_code.co_filename, frame.f_code.co_name) == ("<string>", "__repr__")
        or frame.f_globals.get("__name__") in ("dataclasses", "reprlib")
    ):
        frame = frame.f_back
    return is_users(frame.f_code.co_filename)


def _method(op: str, order: int, self: Number, *others: Any) -> Any:
    return self.apply(op, *(self, *others)[::order])


for _op in (*COMPARISONS, *_ARITHMETIC, "floor", "ceil", "trunc", "abs"):
    setattr(Number, f"__{_op}__", lambda *x, op=_op: _method(op, 1, *x))
for _op in _ARITHMETIC:
    setattr(Number, f"__r{_op}__", lambda *x, op=_op: _method(op, -1, *x))


def extreme(op: str, *values: Any, **options: Any) -> Any:
    """`min` or `max`, without asking which operand wins."""
    number = next((x for x in values if isinstance(x, Number)), None)
    if number is None or options or len(values) < 2 or None in map(kind_of, values):
        return (min if op == "min" else max)(*values, **options)
    return functools.reduce(functools.partial(number.apply, op), values)


def taking_numbers(name: str) -> Callable[..., Any]:
    """A stand-in for that function of `math`."""

    def function(x: Any, *base: Any) -> Any:
        if not isinstance(x, Number):
            return FUNCTIONS[name](x, *base)
        return function(x) / function(*base) if base else x.apply(name, x)

    return function


def size(n: Any) -> int:
    """How large an integer could be. 0 for a float."""
    if kind_of(n) is not int:
        return kind_of(n) is bool
    if not isinstance(n, Number) or n.op in ("round", "tensor", *_ROUNDINGS):
        return min(abs(n), 2**64) if isinstance(n, int) else _LARGE
    a, b = [*map(size, n.operands), 0][:2]
    sizes = {"add": a + b, "sub": a + b, "mul": a * b, "mod": b, "and": min(a, b), "floordiv": a}
    return min(a ** min(b, 64), 2**64) if n.op == "pow" else sizes.get(n.op, max(a, b))


def factor(n: Any, old: Number) -> int:
    """How many times `old` it could be, if nothing bounds it."""
    if n is old or not isinstance(n, Number) or n.kind is not int:
        return n is old
    match n.op, [(factor(x, old), size(x)) for x in n.operands]:
        case ("add" | "sub", [(a, _), (b, _)]):
            return a + b
        case ("mul", [(a, left), (b, right)]):
            return a * right + b * left
        case ("pow", [(a, _), (_, power)]):
            return a * power
    return 0


def affine(n: Any, may_ask: bool = True) -> tuple[int, Any] | None:
    """`(a, b)` if it is `a * t + b`. Only `b` may depend on the length."""
    if not isinstance(n, Number):
        return (0, n) if kind_of(n) in (int, bool) else None
    if n.kind is not int or n.op == "tensor":
        return None
    if n.op == "round":
        return 1, 0
    parts = [affine(x, may_ask) for x in n.operands]
    match n.op, parts:
        case ("add" | "sub", [(a, b), (c, d)]):
            return (a + c, b + d) if n.op == "add" else (a - c, b - d)
        case ("mul", [(0, int(k)), (a, b)] | [(a, b), (0, int(k))]):
            return a * k, b * k
        case ("floordiv", [(a, b), (0, int(k))]) if k > 0 and a % k == 0:
            return a // k, b // k
        case ("trunc" | "floor" | "ceil", [(a, b)]):
            return a, b
        case ("min" | "max", [tuple(), tuple()]) if may_ask:
            is_first_less = bool(n.apply("le", *n.operands))
            return parts[is_first_less != (n.op == "min")]
    return None


def is_never_negative(n: Any) -> bool:
    if not isinstance(n, Number):
        return is_known(n >= 0)
    if (line := affine(n, may_ask=False)) is not None:
        return line[0] >= 0 and is_known(line[1] >= 0)
    parts = [is_never_negative(x) for x in n.operands if not torch.is_tensor(x)]
    return any(parts) if n.op == "max" else n.op in ("add", "mul", "floordiv", "min") and all(parts)


def without_bound(stop: Any, end: Any) -> Any:
    """A slice ends at the size anyway, so that `min(stop, size)` need not be asked about."""
    if isinstance(stop, Number) and stop.op == "min":
        for kept, bound in (stop.operands, stop.operands[::-1]):
            if not isinstance(bound, Number) and is_known(bound >= end):
                return kept
    return stop


def period(n: Any) -> tuple[int, int] | None:
    """`(p, d)` if its value grows by `d` in any `p` rounds."""
    if not isinstance(n, Number) or n.op == "round":
        return 1, isinstance(n, Number)
    parts = [period(x) for x in n.operands] if n.is_positional and not n.reads_length else [None]
    if not (found := [*filter(None, parts)]) or len(found) < len(parts):
        return None
    rounds = math.lcm(*(p for p, _ in found))
    match n.op, [d * rounds // p for p, d in found], n.operands:
        case (_, [0] | [0, 0], _):
            return rounds, 0
        case ("add" | "sub", [a, b], _) if n.kind is int:
            return rounds, a + b if n.op == "add" else a - b
        case ("mul", [a, b], [int(k), _] | [_, int(k)]):
            return rounds, (a + b) * k
        case ("mod" | "floordiv", [a, _], [_, int(k)]) if k > 0:
            return rounds * k, a * (n.op == "floordiv")
    return None
