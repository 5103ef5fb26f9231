"""What holds for a term at every index and every length."""

import functools
import itertools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from tickwise.ir import Length, Size, length
from tickwise.ops.positions.terms import (
    Apply,
    Atom,
    Floor,
    NoFormula,
    Ratio,
    Sum,
    Term,
    Variable,
    operands_of,
)

Range: TypeAlias = tuple[float, float]
_ANY: Range = (-math.inf, math.inf)
_MONOTONE = "cast ceil exp floor log log10 log1p log2 neg round sigmoid sqrt tanh trunc".split()
_MONOTONE_IN_EACH = "add and at_least_0 ge gt le lt max min mul or sub".split()
_LINEAR = ("add", "sub", "neg", "cast")


@functools.lru_cache(4096)
def bounds(term: Term | Atom) -> Range:
    """No value lies outside them. NaN is possible only where they are infinite."""
    match term:
        case Ratio(top, bottom):
            low, high = bounds(top)
            return low / bottom, high / bottom
        case Apply():
            low, high = _of_function(term)
            return _ANY if math.isnan(low) or math.isnan(high) else (low, high)
        case Sum() | Floor() | Variable():
            ranges = _of_sum(Sum.of(term)), _part_by_part(Sum.of(term))
            return max(low for low, _ in ranges), min(high for _, high in ranges)
    return _ANY if math.isnan(term) else (term, term)


def _of_function(term: Apply) -> Range:
    name, function, ranges = term.name, term.function, [bounds(x) for x in term.operands]
    is_truth = name in ("and", "or", "at_least_0", "ge", "gt", "le", "lt", "truth")
    unknown = (0, 1) if is_truth else (-1, 1) if name in ("sin", "cos") else _ANY
    if name == "where":
        return min(low for low, _ in ranges[1:]), max(high for _, high in ranges[1:])
    if name == "abs":
        ((low, high),) = ranges
        return max(low, -high, 0), max(-low, high)
    if name == "lookup" and function is not None:
        return function.range  # type: ignore[attr-defined, no-any-return]
    is_clamp = name in ("max", "min") and term.is_whole  # floats could be NaN
    is_monotone = name in _MONOTONE or name in _MONOTONE_IN_EACH
    is_monotone |= name == "div" and not ranges[1][0] <= 0 <= ranges[1][1]
    if function is None or not is_monotone or (_ANY in ranges and not is_clamp):
        return unknown
    corners = np.array([*itertools.product(*ranges)], float).T
    with np.errstate(all="ignore"):
        values = np.asarray(function(*corners, on_bounds=True), float)
    return values.min(), values.max()


def _of_sum(total: Sum) -> Range:
    """As a line in the variables, with an error. A line is extreme at a corner."""
    try:
        factors, offset, scale, (low, high) = _as_line(total)
    except NoFormula:
        return _ANY
    corners: list[tuple[Size, int]] = [(offset, 1)]  # a value, and the least T at which it exists
    paired = {x.after: x for x in factors if x.after is not None}
    for x in factors.keys() - paired.keys():
        last = x.size - 1
        spots = [(x.gap, 0), (last, 0), (last, last - x.gap)] if x.after else [(0, 0), (last, 0)]
        first = 1
        if isinstance(x.size, Length) and x.size.rate > 0:
            first = length.shortest_total(x.size, x.gap + 1)
        other = factors.get(x.after, 0) if x.after else 0
        moves = [own * factors[x] + earlier * other for own, earlier in spots]
        corners = [(at + move, max(start, first)) for at, start in corners for move in moves]
    least, most = zip(*(_range_from(*corner) for corner in corners), strict=True)
    low, high = low + _share(min(least), scale), high + _share(max(most), scale)
    return (
        math.ceil(low) if low > -math.inf else -math.inf,
        math.floor(high) if high < math.inf else math.inf,
    )


def _part_by_part(total: Sum) -> Range:
    """Exact where a line is not: in the floor of an index that runs up to the length."""
    first = 1

    def ends(x: Sum | Atom) -> tuple[Size, Size]:
        nonlocal first
        match x:
            case Variable(size=size):
                if isinstance(size, Length) and size.rate > 0:
                    first = max(first, length.shortest_total(size, 1))
                return 0, size - 1
            case Floor(top, int(bottom)):
                low, high = ends(top)
                return low // bottom, high // bottom
            case Sum(parts, offset) if all(isinstance(n, int) for _, n in parts):
                each = [[end * n for end in ends(atom)[:: -1 if n < 0 else 1]] for atom, n in parts]  # type: ignore[operator]
                return sum((low for low, _ in each), offset), sum(
                    (high for _, high in each), offset
                )
        raise NoFormula

    if not isinstance(total.offset, Length) or not any(
        isinstance(x, Floor) for x, _ in total.parts
    ):
        return _ANY
    try:
        low, high = ends(total)
    except NoFormula:
        return _ANY
    return _range_from(low, first)[0], _range_from(high, first)[1]


def _share(value: Fraction | float, scale: int) -> Fraction | float:
    return Fraction(value) / scale if math.isfinite(value) else value


def _range_from(size: Size, first: int) -> Range:
    if not isinstance(size, Length):
        return size, size
    values = length.values(size, np.arange(first, max(first, size.settled) + size.period))
    return (
        -math.inf if size.rate < 0 else int(values.min()),
        math.inf if size.rate > 0 else int(values.max()),
    )


def _as_line(total: Sum) -> tuple[dict[Variable, int], Size, int, tuple[Fraction | float, ...]]:
    """Factors and an offset, all times a scale, and the range of what they leave out."""
    factors: dict[Variable, Fraction] = {}
    offsets: list[tuple[Size, Fraction]] = []
    error: list[Fraction | float] = [Fraction(0), Fraction(0)]

    def widen(ends: tuple[Fraction | float, ...], by: Fraction) -> None:
        for at, end in enumerate(sorted(_share(end, 1) * by for end in ends)):
            error[at] += end

    def add(part: Sum, weight: Fraction) -> None:
        offsets.append((part.offset, weight))
        for atom, factor in part.parts:
            if isinstance(factor, Length):
                raise NoFormula
            if isinstance(atom, Variable):
                factors[atom] = factors.get(atom, Fraction(0)) + weight * factor
            elif isinstance(atom, Apply):
                widen(bounds(atom), weight * factor)
            elif isinstance(atom.bottom, Length):
                raise NoFormula
            else:
                add(atom.top, weight * factor / atom.bottom)
                widen((Fraction(1 - atom.bottom, atom.bottom), 0), weight * factor)

    add(total, Fraction(1))
    scale = math.lcm(*(f.denominator for f in (*factors.values(), *(w for _, w in offsets))))
    offset = sum(size * int(weight * scale) for size, weight in offsets)
    return {x: int(f * scale) for x, f in factors.items()}, offset, scale, tuple(error)


@dataclass(frozen=True)
class Drift:
    """When all indices on time move on by `period`, a term grows by `period * pace`.

    A pace of None is one that floats round, or that differs from entry to entry.
    """

    pace: Fraction | None
    period: int = 1


@functools.lru_cache(4096)
def drift(term: Term | Atom) -> Drift:
    """Raises `NoFormula` for a term that depends on the length, or that never repeats."""
    inner = [drift(x) for x in operands_of(term)]
    paces, period = [each.pace for each in inner], math.lcm(*(each.period for each in inner))
    match term:
        case Variable():
            return Drift(Fraction(term.pace * isinstance(term.size, Length)))
        case Sum(parts) if all(isinstance(n, int) for n in term.numbers):
            return Drift(
                sum((_pace(x) * length.value_at(n, 1) for x, n in parts), Fraction(0)), period
            )
        case Floor(top, int(bottom)):
            pace = _pace(top) / bottom
            return Drift(pace, math.lcm(period, pace.denominator))
        case Sum() | Floor():
            raise NoFormula
        case Apply("query") if paces == [1]:  # which row of the queries it is, not how late
            return Drift(Fraction(0), period)
    if all(pace == 0 for pace in paces):
        return Drift(Fraction(0), period)
    name = term.name if isinstance(term, Apply) else "cast"
    if name in ("max", "min") and paces[0] is not None and len(set(paces)) == 1:
        return Drift(paces[0], period)
    is_linear = name in _LINEAR or (name == "mul" and 0 in paces)
    is_linear |= (name == "div" and paces[1] == 0) or (name == "where" and paces[0] == 0)
    if not is_linear or (isinstance(term, Apply) and term.is_whole):
        raise NoFormula
    return Drift(None, period)


def _pace(term: Term | Atom) -> Fraction:
    if (pace := drift(term).pace) is None:
        raise NoFormula
    return pace


def largest_constant(term: Term | Atom) -> int:
    """For a term that is made of lines, clamps and floors; beyond that index it only repeats."""
    inner = max(map(largest_constant, operands_of(term)), default=0)
    if isinstance(term, Apply) and term.name not in ("max", "min"):
        moving = term.operands[:1] if term.name == "where" else term.operands
        if any(map(_reads_time, moving)):
            raise NoFormula
    if isinstance(term, Floor) and isinstance(term.bottom, int):
        return (inner + 1) * term.bottom
    if not isinstance(term, Sum):
        return inner
    offset = term.offset
    return inner + (abs(offset) if isinstance(offset, int) else offset.settled + offset.period)


def _reads_time(term: Term | Atom) -> bool:
    sizes = term.numbers if isinstance(term, Sum) else [getattr(term, "size", 0)]
    return any(isinstance(n, Length) for n in sizes) or any(map(_reads_time, operands_of(term)))
