"""One entry of a tensor that reads no data, as a term in its indices and the length."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tickwise.ir import Length, Size


class NoFormula(Exception):
    """Some step has no exact form here."""


@contextlib.contextmanager
def or_no_formula() -> Iterator[None]:
    """A step can fail in any way, as when a table ends or a file is wrong. That proves nothing."""
    try:
        yield
    except Exception as cause:
        raise NoFormula from cause


@dataclass(frozen=True)
class Variable:
    """An index from 0 to `size - 1`. It may be known to be at least `gap` past another."""

    name: str
    size: Size
    after: Variable | None = None
    gap: int = 0
    pace: int = 1  # how far it moves on, if it is on time, while others move by their own pace


@dataclass(frozen=True)
class Floor:
    top: Sum
    bottom: Size


@dataclass(frozen=True)
class Apply:
    """Any function of single entries. Its name says which rules hold for it."""

    name: str
    function: Callable[..., Any] | None  # on arrays; None if only its operands are known
    operands: tuple[Term, ...]
    is_whole: bool  # an integer or a truth value


Atom: TypeAlias = Variable | Floor | Apply


@dataclass(frozen=True)
class Sum:
    """An exact integer. Truth values are 0 and 1."""

    parts: frozenset[tuple[Atom, Size]] = frozenset()
    offset: Size = 0

    @classmethod
    def of(cls, value: Sum | Atom | Size) -> Sum:
        if isinstance(value, int | Length):
            return cls(offset=value)
        return value if isinstance(value, Sum) else cls(frozenset([(value, 1)]))

    def __add__(self, other: Sum | Size) -> Sum:
        other, factors = Sum.of(other), dict(self.parts)
        for atom, factor in other.parts:
            factors[atom] = factors.get(atom, 0) + factor
        parts = frozenset(part for part in factors.items() if part[1] != 0)
        return Sum(parts, self.offset + other.offset)

    def __mul__(self, by: Size) -> Sum:
        if isinstance(by, Length) and any(isinstance(n, Length) for n in self.numbers):
            raise NoFormula
        parts = frozenset((atom, factor * by) for atom, factor in self.parts if by != 0)
        return Sum(parts, self.offset * by)

    def __sub__(self, other: Sum | Size) -> Sum:
        return self + Sum.of(other) * -1

    @property
    def numbers(self) -> list[Size]:
        return [self.offset, *(factor for _, factor in self.parts)]

    @property
    def atom(self) -> Atom | None:
        """If it is no more than that."""
        is_one = self.offset == 0 and [factor for _, factor in self.parts] == [1]
        return next(iter(self.parts))[0] if is_one else None


@dataclass(frozen=True)
class Ratio:
    """A float that is a quotient of integers, rounded once."""

    top: Sum
    bottom: int


Term: TypeAlias = Sum | Ratio | Apply | float  # an `Apply` that is whole stands within a `Sum`


def known(term: Term) -> float | None:
    """Its value, if that is one number."""
    match term:
        case Sum(parts, int(offset)) if not parts:
            return offset
        case Ratio(Sum(parts, int(top)), bottom) if not parts:
            return top / bottom
    return term if isinstance(term, float) else None


def operands_of(term: Term | Atom) -> Iterable[Term | Atom]:
    match term:
        case Sum(parts):
            return [atom for atom, _ in parts]
        case Floor(top) | Ratio(top):
            return [top]
    return term.operands if isinstance(term, Apply) else ()


def evaluate(term: Term, at: Mapping[Variable, np.ndarray]) -> np.ndarray:
    """For a term in which the length has cancelled. The arrays broadcast."""
    done: dict[int, Any] = {}

    def whole(size: Size) -> int:
        if isinstance(size, Length):
            raise NoFormula
        return size

    def value(term: Term | Atom) -> Any:
        if id(term) not in done:
            done[id(term)] = computed(term)
        return done[id(term)]

    def computed(term: Term | Atom) -> Any:
        match term:
            case Sum(parts, offset):
                if term.atom is not None:
                    return value(term.atom)
                products = (np.multiply(value(x), whole(n), dtype=np.int64) for x, n in parts)
                return sum(products, np.int64(whole(offset)))
            case Floor(top, bottom):
                return value(top) // whole(bottom)
            case Ratio(top, bottom):
                return value(top) / bottom
            case Apply(_, function, operands):
                if function is None:
                    raise NoFormula
                return function(*(np.asarray(value(x)) for x in operands))
        return at[term] if isinstance(term, Variable) else term

    with np.errstate(all="ignore"), or_no_formula():
        return np.asarray(value(term))


def number(value: Any) -> Term:
    """A constant, in the exactest form that it has."""
    if isinstance(value, Length) or not isinstance(value, float):
        return Sum.of(value if isinstance(value, Length) else int(value))
    if math.isfinite(value) and abs(value) < 2**24 and (value * 1024).is_integer():
        top, bottom = value.as_integer_ratio()
        return Sum.of(top) if bottom == 1 else Ratio(Sum.of(top), bottom)
    return value
