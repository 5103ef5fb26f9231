"""Evaluates the SymPy expressions in which torch.export states lengths and conditions."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import Length, Size, length
from tickwise.ops.builder import current_if_any

SETTLED = 1 << 20
_MOST_TRIED = 1 << 22
_ROUNDING = ("FloorToInt", "CeilToInt", "TruncToInt", "floor", "ceiling")
_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod", "IntTrueDiv", "FloatTrueDiv")
_EXACT = ("Add", "Mul", "Max", "Min", "ToFloat", "Identity", *_ROUNDING, *_DIVISIONS)
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
    "FloorDiv": np.floor_divide,
    "CleanDiv": np.floor_divide,
    "Mod": np.mod,
    "PythonMod": np.mod,
    "IntTrueDiv": np.divide,
    "FloatTrueDiv": np.divide,
    "Pow": np.float_power,
    "PowByNatural": np.float_power,
    "CeilToInt": np.ceil,
    "FloorToInt": np.floor,
    "TruncToInt": np.trunc,
    "RoundToInt": np.rint,
    "ToFloat": np.asarray,
    "Abs": np.abs,
}


def on_arrays(expr: Any, symbols: Mapping[Any, Size], totals: np.ndarray) -> Any:
    """The value of `expr` for each T in `totals`. Raises KeyError on what it does not know."""
    if expr.is_Symbol:
        return length.values(symbols[expr], totals).astype(float)
    if not expr.args:
        return np.full(len(totals), float(expr) if expr.is_number else bool(expr))
    apply = _ON_ARRAYS[type(expr).__name__]
    operands = [on_arrays(arg, symbols, totals) for arg in expr.args]
    with np.errstate(all="ignore"):
        return apply(*operands) if len(operands) == 1 else functools.reduce(apply, operands)


def as_size(expr: Any, symbols: Mapping[Any, Size]) -> Size:
    numerator, denominator = as_ratio(_cancelled(expr), symbols)
    if denominator != 1:
        raise _not_a_length(expr)
    return numerator


@functools.lru_cache(4096)
def _cancelled(expr: Any) -> Any:
    """A reshape with -1 leaves sizes such as `2 * T**2 // T`."""
    if not expr.args:
        return expr
    parts = [_cancelled(arg) for arg in expr.args]
    if type(expr).__name__ in ("FloorDiv", "CleanDiv") and not parts[1].is_number:
        quotient = sympy.cancel(parts[0] / parts[1])
        if sympy.fraction(quotient)[1] == 1:
            return quotient
    return expr if tuple(parts) == expr.args else expr.func(*parts)


def _not_a_length(expr: Any) -> Exception:
    return not_streamable(
        f"computes a size that does not follow time ({expr})",
        "derive sizes from the length with +, -, //, % and constant factors, not from the data",
    )


def as_ratio(expr: Any, symbols: Mapping[Any, Size]) -> tuple[Size, int]:
    if expr in symbols:
        return symbols[expr], 1
    if expr.is_number:
        return (int(expr), 1) if expr.is_Integer else _meant(expr).as_integer_ratio()
    ratios = [as_ratio(arg, symbols) for arg in expr.args]
    scale = math.lcm(*(denominator for _, denominator in ratios))
    parts = [numerator * (scale // denominator) for numerator, denominator in ratios]
    if type(expr).__name__ in _ROUNDING and _is_inexact(expr.args[0]):
        _check_rounding(expr, symbols, parts[0], scale)
    match type(expr).__name__, parts:
        case ("Add", _):
            return sum(parts), scale
        case ("Mul", _) if sum(isinstance(part, Length) for part in parts) <= 1:
            return functools.reduce(operator.mul, parts), scale ** len(parts)
        case ("Max", _):
            return functools.reduce(length.maximum, parts), scale
        case ("Min", _):
            return functools.reduce(length.minimum, parts), scale
        case ("FloorDiv" | "CleanDiv" | "Mod" | "PythonMod", [_, 0]):
            raise _not_a_length(expr)
        case ("FloorDiv" | "CleanDiv", [a, int(b)]):
            return a // b, 1
        case ("Mod" | "PythonMod", [a, int(b)]):
            return a % b, scale
        case ("IntTrueDiv" | "FloatTrueDiv", [a, int(b)]) if b > 0:
            return a, b
        case ("ToFloat" | "Identity", [a]):
            return a, scale
        case ("FloorToInt" | "floor", [a]):
            return a // scale, 1
        case ("CeilToInt" | "ceiling", [a]):
            return (a + scale - 1) // scale, 1
        case ("TruncToInt", [a]):
            return length.maximum(a, 0) // scale - length.maximum(-a, 0) // scale, 1
    return _as_constant(expr, symbols), 1


def _meant(number: Any) -> Fraction:
    """The simple fraction that a float stands for, such as 1/10 for 0.1."""
    fraction = Fraction(float(number)).limit_denominator(1 << 20)
    if not math.isclose(fraction, float(number), rel_tol=1e-14):
        raise _not_a_length(number)
    return fraction


def _is_inexact(expr: Any, is_scaled: bool = False) -> bool:
    """Whether floats may put a whole number on the wrong side. One division alone never does."""
    kind = type(expr).__name__
    if expr.is_number or kind in _ROUNDING or expr.is_integer:
        return bool(expr.is_number and _meant(expr) != Fraction(float(expr)))
    floats = [arg for arg in expr.args if not arg.is_number and not arg.is_integer]
    factors = [_meant(arg) for arg in expr.args if arg.is_number]
    rounds = any((f.numerator * f.denominator).bit_count() > 1 for f in factors)
    if kind in ("IntTrueDiv", "FloatTrueDiv") and rounds and is_scaled:
        return True
    is_scaled |= len(floats) > 1 or (rounds and kind != "Add")
    return any(_is_inexact(arg, is_scaled) for arg in expr.args)


def _check_rounding(expr: Any, symbols: Mapping[Any, Size], top: Size, bottom: int) -> None:
    """Tries the lengths at which the exact value is whole, and bounds the stream to those tried."""
    if not isinstance(top, Length):
        return
    period = top.period * bottom
    whole = np.arange(1, top.settled + period + 1)
    whole = whole[length.values(top, whole) % bottom == 0]
    rounds = max(_MOST_TRIED // max(len(whole), 1), 1)
    totals = (whole + period * np.arange(rounds)[:, None]).ravel()
    wrong = totals[on_arrays(expr, symbols, totals) != length.values(top, totals) // bottom]
    if len(wrong):
        raise unsupported(
            f"computes a size in floats, which round to another for T = {wrong.min()} ({expr})",
            "compute it in integers, as in `n * 100 // 16000`",
        )
    if (builder := current_if_any()) is not None:
        builder.bound_total(period * rounds, f"{builder.source} computes a size in floats")


def may_vary_early(expr: Any) -> bool:
    """Whether `as_ratio` may only be right for it from `SETTLED` on."""
    parts = (part for part in sympy.preorder_traversal(expr) if part.free_symbols)
    return any(
        type(part).__name__ not in _EXACT
        or (type(part).__name__ in _DIVISIONS and not part.args[1].is_number)
        for part in parts
        if part.args and isinstance(part, sympy.Expr)
    )


def _as_constant(expr: Any, symbols: Mapping[Any, Size]) -> int:
    """Export can leave a fixed size in disguise, such as `T // (T // 2)` after a reshape."""
    totals = np.concatenate([np.arange(4096) + start for start in (SETTLED, 1 << 24, 1 << 40)])
    try:
        found = np.unique(on_arrays(expr, symbols, totals))
    except KeyError:
        raise _not_a_length(expr) from None
    if len(found) != 1 or not float(found[0]).is_integer():
        raise _not_a_length(expr)
    return int(found[0])
