"""A Python number that differs from round to round, such as the index of a loop over time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from tickwise.importers.torch.reach import Opaque
from tickwise.torch_private import is_known

if TYPE_CHECKING:
    from tickwise.importers.torch.loops.cases import Case

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
_ROUNDINGS: dict[str, Any] = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*COMPARISONS, *_ARITHMETIC)},
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": abs,
    "float": float,
    **_ROUNDINGS,
}
_IN_TORCH = {
    **_IN_PYTHON,
    **{name: getattr(torch, name) for name in _ROUNDINGS},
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
        is_root = op == "pow" and not (isinstance(operands[1], int) and operands[1] >= 0)
        if op in COMPARISONS or (op in ("and", "or") and kinds == {bool}):
            return Number(self.case, bool, op, *operands)
        is_float = op in ("truediv", "float") or is_root or float in kinds
        return Number(self.case, float if is_float and op not in _ROUNDINGS else int, op, *operands)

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

    def __pos__(self) -> Number:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self.apply("floordiv", self, other), self.apply("mod", self, other)

    def __repr__(self) -> str:
        parts = (f"#{id(x)}" if torch.is_tensor(x) else repr(x) for x in self.operands)
        return f"{self.op}({', '.join(parts)})"

    def __format__(self, _: str) -> str:
        return repr(self)


def _method(op: str, order: int, self: Number, *others: Any) -> Any:
    return self.apply(op, *(self, *others)[::order])


for _op in (*COMPARISONS, *_ARITHMETIC, *_ROUNDINGS, "abs"):
    setattr(Number, f"__{_op}__", lambda *x, op=_op: _method(op, 1, *x))
for _op in _ARITHMETIC:
    setattr(Number, f"__r{_op}__", lambda *x, op=_op: _method(op, -1, *x))


def extreme(op: str, *values: Any, **options: Any) -> Any:
    """`min` or `max`, without asking which operand wins."""
    number = next((x for x in values if isinstance(x, Number)), None)
    if number is None or options or len(values) < 2 or None in map(kind_of, values):
        return (min if op == "min" else max)(*values, **options)
    return functools.reduce(functools.partial(number.apply, op), values)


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


def without_bound(stop: Any, size: Any) -> Any:
    """A slice ends at the size anyway, so that `min(stop, size)` need not be asked about."""
    if isinstance(stop, Number) and stop.op == "min":
        for kept, bound in (stop.operands, stop.operands[::-1]):
            if not isinstance(bound, Number) and is_known(bound >= size):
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
