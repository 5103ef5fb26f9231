"""Builds terms, and simplifies them on the way: what the bounds decide becomes a constant."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tickwise.ir import Length, Size, length
from tickwise.ops.positions.facts import bounds
from tickwise.ops.positions.terms import (
    Apply,
    Floor,
    NoFormula,
    Ratio,
    Sum,
    Term,
    Variable,
    known,
    number,
)

TRUE, FALSE = Sum.of(1), Sum.of(0)
# Each is `sign * (a - b) - margin >= 0`, on integers.
_ORDERS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, on_bounds=False: function(*operands)


_FUNCTIONS = {
    "and": _on_arrays(np.logical_and),
    "or": _on_arrays(np.logical_or),
    "max": _on_arrays(np.maximum),
    "min": _on_arrays(np.minimum),
    "where": _on_arrays(np.where),
    "at_least_0": _on_arrays(lambda x: x >= 0),
}


def applied(name: str, function: Any, operands: Sequence[Term], is_whole: bool) -> Term:
    values = [known(x) for x in operands]
    if function is not None and None not in values:
        return number(np.asarray(function(*map(np.asarray, values))).item())
    low, high = bounds(term := Apply(name, function, tuple(operands), is_whole))
    if low == high:
        return number(int(low) if is_whole else float(low))
    return Sum.of(term) if is_whole else term


def _whole(name: str, *operands: Term) -> Sum:
    result = applied(name, _FUNCTIONS[name], operands, True)
    assert isinstance(result, Sum)
    return result


def both(a: Sum, b: Sum) -> Sum:
    return b if a in (TRUE, b) else a if b == TRUE else _whole("and", a, b)


def either(a: Sum, b: Sum) -> Sum:
    return b if a in (FALSE, b) else a if b == FALSE else _whole("or", a, b)


def choice(condition: Sum, yes: Callable[[], Term], no: Callable[[], Term]) -> Term:
    """A side that is ruled out is never built, since its indices may make no sense."""
    if (truth := known(condition)) is not None:
        return yes() if truth else no()
    sides = yes(), no()
    if sides[0] == sides[1]:
        return sides[0]
    is_whole = all(isinstance(side, Sum) for side in sides)
    return applied("where", _FUNCTIONS["where"], (condition, *sides), is_whole)


def _split(x: Sum) -> tuple[bool, list[Sum]] | None:
    """`x` as the largest, or else the smallest, of two sums, if it holds a clamp."""
    for atom, factor in x.parts:
        if isinstance(atom, Apply) and atom.name in ("max", "min") and isinstance(factor, int):
            rest = x - Sum.of(atom) * factor
            sides = [rest + side * factor for side in atom.operands if isinstance(side, Sum)]
            return (atom.name == "max") == (factor > 0), sides
    return None


def at_least_0(x: Sum) -> Sum:
    if (clamp := _split(x)) is not None:
        return functools.reduce(either if clamp[0] else both, map(at_least_0, clamp[1]))
    low, high = bounds(x)
    return TRUE if low >= 0 else FALSE if high < 0 else _whole("at_least_0", x)


def extreme(name: str, a: Sum, b: Sum) -> Sum:
    if not a.parts and not b.parts:
        return Sum.of((length.maximum if name == "max" else length.minimum)(a.offset, b.offset))
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (name == "max") else b
    return _whole(name, a, b)


def floor(top: Sum, bottom: Size) -> Sum:
    if isinstance(bottom, Length):
        return _floor_by_length(top, bottom)
    if bottom <= 0:
        raise NoFormula
    if bottom == 1:
        return top
    if (clamp := _split(top)) is not None:
        return extreme("max" if clamp[0] else "min", *(floor(side, bottom) for side in clamp[1]))
    whole = Sum(frozenset((x, n // bottom) for x, n in top.parts if n % bottom == 0))
    rest = top - whole * bottom
    if not rest.parts:
        return whole + rest.offset // bottom
    low, high = bounds(part := Floor(rest, bottom))
    return whole + (int(low) if low == high else Sum.of(part))


def _floor_by_length(top: Sum, bottom: Length) -> Sum:
    """Finds the row of an index into rows as long as time, if the bounds tell which it is."""
    rows = {x: length.rate(n) / bottom.rate for x, n in top.parts if isinstance(n, Length)}
    if all(count.denominator == 1 for count in rows.values()):
        whole = Sum(frozenset((x, int(count)) for x, count in rows.items()))
        rest = top - whole * bottom
        near = math.floor(length.rate(rest.offset) / bottom.rate)
        for row in (near, near - 1, near + 1):
            left = rest - bottom * row
            if bounds(left)[0] >= 0 and bounds(left - bottom)[1] < 0:
                return whole + row
    return Sum.of(Floor(top, bottom))


def substituted(term: Any, values: Mapping[Variable, Sum]) -> Any:
    """A term with sums in place of variables, simplified again."""
    match term:
        case Sum(parts, offset):
            return sum((substituted(x, values) * n for x, n in parts), Sum.of(offset))
        case Variable():
            return values.get(term, Sum.of(term))
        case Floor(top, bottom):
            return floor(substituted(top, values), bottom)
        case Ratio(top, bottom):
            return Ratio(substituted(top, values), bottom)
        case Apply(name, function, operands, is_whole):
            first, *rest = (substituted(x, values) for x in operands)
            if name == "where":
                return choice(first, lambda: rest[0], lambda: rest[1])
            return applied(name, function, [first, *rest], is_whole)
    return term


def _quotient(x: Term) -> tuple[Sum, int] | None:
    return (x, 1) if isinstance(x, Sum) else (x.top, x.bottom) if isinstance(x, Ratio) else None


def _over(top: Sum, bottom: int) -> Term:
    if all(isinstance(n, int) and n % bottom == 0 for n in top.numbers):
        return floor(top, bottom)
    return top if bottom == 1 else Ratio(top, bottom)


def exact(name: str, operands: Sequence[Term]) -> Term | None:
    """The result in exact arithmetic, where floats give just that. Else None."""
    quotients = [found for x in operands if (found := _quotient(x)) is not None]
    rounded = sum(bottom.bit_count() > 1 for _, bottom in quotients)
    if len(quotients) < len(operands) or rounded > (name not in ("mul", "div", "floor_divide")):
        return None
    scale = math.lcm(*(bottom for _, bottom in quotients))
    tops = [top * (scale // bottom) for top, bottom in quotients]
    match name, tops:
        case ("add", [a, b]):
            return _over(a + b, scale)
        case ("sub", [a, b]):
            return _over(a - b, scale)
        case ("neg", [a]):
            return _over(a * -1, scale)
        case ("mul", [a, Sum(parts, int(by))]) if not parts:
            return _over(a * by, scale * scale)
        case ("mul", [Sum(parts, int(by)), a]) if not parts:
            return _over(a * by, scale * scale)
        case ("div", [a, Sum(parts, int(by))]) if not parts and by > 0:
            return _over(a, by)
        case ("floor_divide", [a, Sum(parts, int(by))]) if not parts and by > 0:
            return floor(a, by)
        case ("remainder", [a, Sum(parts, int(by))]) if not parts and by > 0:
            return _over(a - floor(a, by) * by, scale)
        case ("floor", [a]):
            return floor(a, scale)
        case ("ceil", [a]):
            return floor(a + (scale - 1), scale)
        case ("trunc", [a]) if scale == 1 or bounds(a)[0] > -scale:
            return floor(a if scale == 1 else extreme("max", a, FALSE), scale)
        case ("max" | "min", [a, b]):
            return _over(extreme(name, a, b), scale)
        case ("abs", [a]):
            return _over(extreme("max", a, a * -1), scale)
        case ("eq" | "ne", [a, b]):
            same = both(at_least_0(a - b), at_least_0(b - a))
            return same if name == "eq" else TRUE - same
        case (_, [a, b]) if name in _ORDERS:
            return at_least_0((a - b) * _ORDERS[name][0] - _ORDERS[name][1])
    return None
