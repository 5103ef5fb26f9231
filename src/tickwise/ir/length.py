"""Exact frame counts as functions of T, the length of the offline input.

Sums, floor divisions and maxima of T all end up periodic plus linear. So any question about a
length is settled by evaluating it up to the end of its first regular period.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tickwise.errors import unsupported

_LONGEST_PATTERN = 1 << 23


@dataclass(frozen=True)
class Floor:
    numerator: Length
    divisor: int


@dataclass(frozen=True)
class Max:
    faster: Length  # grows at least as fast as `slower`
    slower: Size


Atom: TypeAlias = Floor | Max | None  # None is T itself


@dataclass(frozen=True)
class Length:
    """`constant + sum(factor * atom)`. Arithmetic that cancels every atom gives a plain int."""

    terms: tuple[tuple[Atom, int], ...]
    constant: int = 0

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, Length):
            return Length(self.terms, self.constant + other)
        return _combine(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: Size) -> Size:
        if isinstance(factor, Length):
            return NotImplemented
        return _combine([(a, f * factor) for a, f in self.terms], self.constant * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, divisor: int) -> Size:
        if not isinstance(divisor, int):
            return NotImplemented
        if divisor < 0:
            return -self // -divisor
        whole = _combine([(a, f // divisor) for a, f in self.terms], self.constant // divisor)
        rest = _combine([(a, f % divisor) for a, f in self.terms], self.constant % divisor)
        if isinstance(rest, int):
            return whole
        common = math.gcd(divisor, *(factor for _, factor in rest.terms))
        rest = Length(tuple((a, f // common) for a, f in rest.terms), rest.constant // common)
        divisor //= common
        match rest.terms:
            case ((Floor(inner, by), 1),):
                return whole + (inner + rest.constant * by) // (by * divisor)
        return whole + Length(((Floor(rest, divisor), 1),))

    def __mod__(self, divisor: int) -> Size:
        return self - self // divisor * divisor

    def at(self, total: Any, maximum: Callable[[Any, Any], Any] = np.maximum) -> Any:
        """The value for T = `total`: an int, an array, or anything else with `+`, `*` and `//`."""
        value: Any = self.constant
        for atom, factor in self.terms:
            match atom:
                case Floor(numerator, divisor):
                    part = numerator.at(total, maximum) // divisor
                case Max(faster, slower):
                    low = slower if isinstance(slower, int) else slower.at(total, maximum)
                    part = maximum(faster.at(total, maximum), low)
                case None:
                    part = total
            value = (part if factor == 1 else part * factor) + value
        return value

    @cached_property
    def rate(self) -> Fraction:
        """Growth per unit of T, in the long run."""
        return sum((factor * _regime(atom)[0] for atom, factor in self.terms), Fraction(0))

    @cached_property
    def period(self) -> int:
        return math.lcm(*(_regime(atom)[1] for atom, _ in self.terms))

    @cached_property
    def settled(self) -> int:
        """The T from which the length is periodic plus linear."""
        return max(_regime(atom)[2] for atom, _ in self.terms)

    @cached_property
    def eventual(self) -> Size:
        """The same length for long inputs, without the clamps that only short ones reach."""
        total: Size = self.constant
        for atom, factor in self.terms:
            match atom:
                case Floor(numerator, divisor):
                    total += numerator.eventual // divisor * factor
                case Max(faster, slower) if faster.rate > rate(slower):
                    total += faster.eventual * factor
                case _:
                    total += Length(((atom, factor),))
        return total

    def __str__(self) -> str:
        parts = []
        for atom, factor in self.terms:
            match atom:
                case Floor(numerator, divisor):
                    text = f"(({numerator}) // {divisor})"
                case Max(faster, slower):
                    text = f"max({faster}, {slower})"
                case None:
                    text = "T"
            parts.append(text if factor == 1 else f"{factor}*{text}")
        return " + ".join(parts + [str(self.constant)] * bool(self.constant)).replace("+ -", "- ")


Size: TypeAlias = int | Length
TIME = Length(((None, 1),))


def _combine(terms: Iterable[tuple[Atom, int]], constant: int) -> Size:
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=repr)
    return Length(tuple(kept), constant) if kept else constant


def _regime(atom: Atom) -> tuple[Fraction, int, int]:
    """Rate, period and settling point."""
    if atom is None:
        return Fraction(1), 1, 1
    if isinstance(atom, Floor):
        inner = atom.numerator
        repeats = atom.divisor // math.gcd(int(inner.rate * inner.period), atom.divisor)
        return inner.rate / atom.divisor, inner.period * repeats, inner.settled
    sides = [side for side in (atom.faster, atom.slower) if isinstance(side, Length)]
    period = math.lcm(*(side.period for side in sides))
    settled = max(side.settled for side in sides)
    lead = atom.faster - atom.slower
    if rate(lead) > 0:
        behind = -int(values(lead, _totals(settled, settled + period)).min())
        settled += max(0, math.ceil(behind / (rate(lead) * period))) * period
    return atom.faster.rate, period, settled


def _totals(start: int, stop: int) -> np.ndarray:
    if stop - start > _LONGEST_PATTERN:
        raise unsupported(
            f"has a length whose pattern only repeats after {stop - start} frames",
            "use smaller strides and crops",
        )
    return np.arange(start, stop)


def rate(size: Size) -> Fraction:
    return size.rate if isinstance(size, Length) else Fraction(0)


def value_at(size: Size, total: int) -> int:
    return int(size.at(total, max)) if isinstance(size, Length) else size


def values(size: Size, totals: np.ndarray) -> np.ndarray:
    return np.asarray(size.at(totals)) if isinstance(size, Length) else np.full(len(totals), size)


def every_value(size: Size) -> np.ndarray:
    """Values from T = 1 to the end of the first regular period: all there are if the rate is 0."""
    stop = size.settled + size.period if isinstance(size, Length) else 2
    return values(size, _totals(1, stop))


def late_values(size: Size) -> np.ndarray:
    """Values over one period of long inputs."""
    return every_value(size)[size.settled - 1 :] if isinstance(size, Length) else np.array([size])


def never_negative(size: Size) -> bool:
    return rate(size) >= 0 and bool(every_value(size).min() >= 0)


def same(a: Size, b: Size) -> bool:
    return a == b or (rate(a) == rate(b) and not every_value(a - b).any())


def eventual(size: Size) -> Size:
    return size.eventual if isinstance(size, Length) else size


def _plain_maximum(a: Size, b: Size) -> Size:
    if never_negative(a - b):
        return a
    if never_negative(b - a):
        return b
    if rate(a) < rate(b) or (rate(a) == rate(b) and isinstance(a, int)):
        a, b = b, a
    if isinstance(a, int):  # b shrinks without end
        return _plain_maximum(a - b, 0) + b
    return Length(((Max(a, b), 1),))


def maximum(a: Size, b: Size) -> Size:
    exact = _plain_maximum(a, b)
    # Without this, a chain of crops would nest one clamp per layer.
    flat = _plain_maximum(eventual(a), eventual(b))
    return flat if same(flat, exact) else exact


def minimum(a: Size, b: Size) -> Size:
    if never_negative(a - b):
        return b
    return a if never_negative(b - a) else a - maximum(a - b, 0)


def longest_total(size: Length, most: int) -> int:
    """The largest T for which a growing length is at most `most`."""
    low, high = 0, 1
    while value_at(size, high) <= most:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if value_at(size, middle) <= most else (low, middle)
    return low


def shortest_total(size: Length, least: int) -> int:
    """The smallest T for which a growing length is at least `least`."""
    return longest_total(size, least - 1) + 1
