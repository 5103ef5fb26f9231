"""Pieces of C text: types, literals, comments, and index arithmetic that folds its constants."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tickwise.ir import FLOAT, Length, Size
from tickwise.ir.dtypes import DTYPES
from tickwise.ir.storage import Storage

_COLUMNS = 100
_SUM, _PRODUCT, _ATOM = range(3)


@dataclass(frozen=True)
class Expr:
    """An index or a pointer that is only known at run time. It mixes with ints."""

    text: str
    binding: int = _ATOM

    def __str__(self) -> str:
        return self.text

    def _within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"

    def __add__(self, other: Number) -> Expr:
        if isinstance(other, int) and other <= 0:
            return Expr(f"{self} - {-other}", _SUM) if other else self
        return Expr(f"{self} + {other}", _SUM)

    __radd__ = __add__

    def __mul__(self, other: Number) -> Number:
        if other in (0, 1):
            return self if other else 0
        right = other if isinstance(other, int) else other._within(_ATOM)
        return Expr(f"{self._within(_PRODUCT)} * {right}", _PRODUCT)

    __rmul__ = __mul__

    def __floordiv__(self, other: int) -> Expr:
        return self if other == 1 else Expr(f"{self._within(_PRODUCT)} / {other}", _PRODUCT)

    def __mod__(self, other: int) -> Expr:
        return Expr(f"{self._within(_PRODUCT)} % {other}", _PRODUCT)


Number: TypeAlias = int | Expr


@dataclass(frozen=True)
class _Signed:
    """The arithmetic of a Length, which may be negative and rounds down."""

    value: Number

    def __add__(self, other: _Signed | int) -> _Signed:
        return _Signed(self.value + (other if isinstance(other, int) else other.value))

    def __mul__(self, other: int) -> _Signed:
        return _Signed(self.value * other)

    def __floordiv__(self, other: int) -> _Signed:
        return _Signed(Expr(f"tw_floor_divide_int({self}, {other})"))

    def __str__(self) -> str:
        return str(self.value)


def c_length(size: Size, total: str) -> str:
    if not isinstance(size, Length):
        return str(size)
    return str(size.at(_Signed(Expr(total)), lambda a, b: _Signed(Expr(f"tw_most({a}, {b})"))))


def c_type(dtype: np.dtype[Any]) -> str:
    return DTYPES[dtype.name].c


def c_storage(storage: Storage) -> str:
    return f"TW_{storage.name.upper()}"


def literal(value: float, dtype: np.dtype[Any]) -> str:
    if dtype.kind == "c":
        parts = (literal(part, np.finfo(dtype).dtype) for part in (value.real, value.imag))
        return f"__builtin_complex({', '.join(parts)})"
    if dtype.kind != "f":
        digits = "INT64_MIN" if value == -(2**63) else f"{int(value)}{'u' * (value >= 2**63)}"
        return f"({c_type(dtype)}){digits}"
    if not math.isfinite(value):
        special = "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"
        return "(double)" * (dtype != FLOAT) + special
    return f"{dtype.type(value)!s}{'f' * (dtype == FLOAT)}"


def comment(text: str) -> str:
    """Names come from the user's model, and must not be able to end the comment."""
    return f"/* {re.sub(r'[^A-Za-z0-9_., +:-]', '_', text)} */"


def initialiser(**members: object) -> str:
    return f"{{{', '.join(f'.{name} = {value}' for name, value in members.items())}}}"


def wrapped(line: str) -> str:
    """A long statement, broken after commas."""
    if len(line) <= _COLUMNS:
        return line
    first, *parts = line.split(", ")
    lines, indent = [first], " " * (len(line) - len(line.lstrip()) + 4)
    for part in parts:
        fits = len(lines[-1]) + len(part) + 3 <= _COLUMNS
        lines[-1:] = [f"{lines[-1]}, {part}"] if fits else [f"{lines[-1]},", indent + part]
    return "\n".join(lines)
