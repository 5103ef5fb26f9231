"""Shape arithmetic, kept exact and symbolic in the length."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tickwise.errors import CaptureError, Refusal
from tickwise.importers.onnx import reference
from tickwise.importers.onnx.call import Call, check
from tickwise.importers.onnx.values import Sizes
from tickwise.ir import BOOL, INDEX, Length, Size, length
from tickwise.ops.array import length_as_value
from tickwise.ops.builder import current

_MOST_SIZES = 256
_FINEST_FRACTION = 1024  # a float such as 0.1 is rounded, so its products are not what they seem
NO_END = 10**9  # exporters write numbers from here up to mean "no limit"

# Ops that only move the entries of their first input, or of all their inputs.
_MOVES = "Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split()


def sizes(tops: Any, dtype: np.dtype[Any] = INDEX, bottom: int = 1) -> Sizes | np.ndarray:
    """A plain constant, if no entry depends on the length."""
    given = np.array(tops, object)
    entries = [_simplified(top) for top in given.flat]
    result = Sizes(np.array(entries, object).reshape(given.shape), dtype, bottom)
    return result if any(isinstance(top, Length) for top in entries) else result.at(1)


def _simplified(size: Size) -> Size:
    if isinstance(size, Length) and size.rate == 0:
        values = length.every_value(size)
        return int(values[0]) if values.min() == values.max() else size
    return size


def _exact(value: Sizes | np.ndarray) -> Sizes:
    if isinstance(value, Sizes):
        return value
    if value.size > _MOST_SIZES or value.dtype.kind not in "biuf" or not np.isfinite(value).all():
        raise length_as_value()
    fractions = [Fraction(number) for number in value.ravel().tolist()]
    bottom = math.lcm(*(each.denominator for each in fractions))
    if bottom > _FINEST_FRACTION:
        raise length_as_value()
    tops = np.array([int(each * bottom) for each in fractions], object)
    return Sizes(tops.reshape(value.shape), value.dtype, bottom)


def _is_rounded(value: Sizes) -> bool:
    """A quotient that floats only come near. It is safe until it is scaled, or meets another."""
    return value.bottom.bit_count() > 1


def _over_one_bottom(values: Sequence[Any]) -> tuple[list[np.ndarray], int]:
    given = [_exact(value) for value in values]
    if sum(map(_is_rounded, given)) > 1:
        raise length_as_value()
    bottom = math.lcm(*(x.bottom for x in given))
    return [_each(lambda top, x=x: top * (bottom // x.bottom), x.tops) for x in given], bottom


def _each(function: Callable[..., Size], *tops: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*tops)
    if spread[0].size > _MOST_SIZES:
        raise length_as_value()
    entries = [function(*items) for items in zip(*(x.flat for x in spread), strict=True)]
    return np.array(entries, object).reshape(spread[0].shape)


def _is_positive(size: Size) -> Size:
    if isinstance(size, Length) and abs(size.constant) >= NO_END:
        return int(size.constant > 0)
    return _simplified(length.minimum(length.maximum(size, 0), 1))


def _extreme(pick: Callable[[Size, Size], Size], a: Size, b: Size) -> Size:
    for bound, other in ((a, b), (b, a)):
        if isinstance(bound, int) and abs(bound) >= NO_END and isinstance(other, Length):
            return bound if pick(bound, 0) else other
    return pick(a, b)


def _times(a: Size, b: Size) -> Size:
    if isinstance(a, Length) and isinstance(b, Length):
        raise length_as_value()
    return a * b


def product(factors: Sequence[Size]) -> Size:
    return functools.reduce(_times, [1, *factors])


def _truncated(top: Size, bottom: Size) -> Size:
    """Integer division as in C."""
    if isinstance(bottom, Length):  # as in `numel / length`
        ratio = int(length.rate(top) / bottom.rate) if bottom.rate else 0
        if not length.same(top, bottom * ratio):
            raise length_as_value()
        return ratio
    check(bottom, "divides by zero")
    return (
        length.maximum(top, 0) // bottom - length.maximum(-top, 0) // bottom
        if bottom > 0
        else _truncated(-top, -bottom)
    )


def _remainder(top: Size, bottom: Size) -> Size:
    if isinstance(bottom, Length):
        raise length_as_value()
    check(bottom, "divides by zero")
    return top % bottom


def _remainder_in_c(top: Size, bottom: Size) -> Size:
    return top - _times(_truncated(top, bottom), bottom)


def _differs(a: Size, b: Size) -> Size:
    return _is_positive(a - b) + _is_positive(b - a)


def _where(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int):
        return a if condition else b
    gap = a - b
    if isinstance(gap, int):
        return b + condition * gap
    if gap.rate:
        return a if decided(condition) else b
    reach = condition * int(np.abs(length.every_value(gap)).max())
    return b + length.minimum(length.maximum(gap, -reach), reach)


def decided(condition: Size) -> bool:
    """The truth of a condition for long inputs, which the stream then has to be."""
    late = length.late_values(condition)
    if late.min() != late.max():
        raise branches_on_length()
    need = "a longer input: it treats short ones differently"
    current().require(condition - 1 if late[0] else -condition, need)
    return bool(late[0])


def branches_on_length() -> Refusal:
    return Refusal(
        CaptureError,
        "takes another path for some lengths",
        "compute with the length instead of branching on it, as in `pad = -n % stride`",
    )


_LARGER = functools.partial(_extreme, length.maximum)
_SMALLER = functools.partial(_extreme, length.minimum)
# With the operands over one denominator, these work on the numerators alone.
_NUMBERS: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Neg": operator.neg,
    "Abs": lambda a: length.maximum(a, -a),
    "Relu": lambda a: length.maximum(a, 0),
    "Sum": lambda *terms: sum(terms),
    "Max": lambda *terms: functools.reduce(_LARGER, terms),
    "Min": lambda *terms: functools.reduce(_SMALLER, terms),
}
_TRUTHS: dict[str, Callable[..., Size]] = {
    "Greater": lambda a, b: _is_positive(a - b),
    "Less": lambda a, b: _is_positive(b - a),
    "GreaterOrEqual": lambda a, b: 1 - _is_positive(b - a),
    "LessOrEqual": lambda a, b: 1 - _is_positive(a - b),
    "Equal": lambda a, b: 1 - _differs(a, b),
    "Not": lambda a: 1 - a,
    "And": length.minimum,
    "Or": length.maximum,
    "Xor": _differs,
}
_REDUCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "ReduceProd": _times,
    "ReduceSum": operator.add,
    "ReduceMax": _LARGER,
    "ReduceMin": _SMALLER,
}


def _moved(call: Call) -> list[Any]:
    """Runs the op on the entries' numbers in place of the entries."""
    count = len(call.inputs) if call.op == "Concat" else 1
    tops, bottom = _over_one_bottom(call.inputs[:count])
    entries = np.concatenate([x.ravel() for x in tops])
    starts = np.cumsum([0, *(x.size for x in tops)])
    numbers = [
        start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, tops, strict=False)
    ]
    results = reference.fold(call.on([*map(np.asarray, numbers), *call.inputs[count:]]))
    call.ignore(*call.named)  # folding has read them
    if max(y.size for y in results) > _MOST_SIZES:
        raise length_as_value()
    return [sizes(entries[y], call[0].dtype, bottom) for y in results]


def _cast(x: Sizes, dtype: np.dtype[Any]) -> Any:
    if dtype == BOOL:
        return sizes(_each(lambda top: _differs(top, 0), x.tops), BOOL)
    if dtype.itemsize < 4:
        raise length_as_value()
    if dtype.kind == "f":
        return Sizes(x.tops, dtype, x.bottom)
    return sizes(
        x.tops if x.bottom == 1 else _each(lambda top: _truncated(top, x.bottom), x.tops), dtype
    )


def _scaled(op: str, a: Sizes, b: Sizes) -> Any:
    if _is_rounded(a) or _is_rounded(b):
        raise length_as_value()
    if op == "Mul":
        return sizes(_each(_times, a.tops, b.tops), a.dtype, a.bottom * b.bottom)
    if a.dtype.kind != "f":
        return sizes(_each(_truncated, a.tops, b.tops), a.dtype)
    if not all(isinstance(top, int) and top for top in b.tops.flat):
        raise length_as_value()
    bottom = math.lcm(*b.tops.flat)
    tops = _each(lambda top, by: top * (b.bottom * bottom // by), a.tops, b.tops)
    return sizes(tops, a.dtype, a.bottom * bottom)


def compute(call: Call) -> Any:
    """The result of a node on `Sizes` and constants. None if it is no longer a matter of sizes."""
    op, x = call.op, call[0]
    if op == "Concat" or (op in _MOVES and not any(isinstance(v, Sizes) for v in call.inputs[1:])):
        return _moved(call)
    if op in _NUMBERS or op in _TRUTHS:
        tops, bottom = _over_one_bottom(call.inputs)
        if op in _TRUTHS:
            return sizes(_each(_TRUTHS[op], *tops), BOOL)
        return sizes(_each(_NUMBERS[op], *tops), x.dtype, bottom)
    if op in _REDUCTIONS and isinstance(x, Sizes) and x.bottom == 1 and len(x.shape) == 1:
        keeps_axis = call["keepdims"]
        if call.reduced_axes(1):
            total = functools.reduce(_REDUCTIONS[op], x.tops)
            return sizes([total] if keeps_axis else total, x.dtype)
        return x
    match op:
        case "Mul" | "Div":
            return _scaled(op, _exact(x), _exact(call[1]))
        case "Mod":
            (a, b), bottom = _over_one_bottom(call.inputs)
            return sizes(
                _each(_remainder_in_c if call["fmod"] else _remainder, a, b), x.dtype, bottom
            )
        case "Floor" | "Ceil":
            up = (x.bottom - 1) * (op == "Ceil")
            return sizes(_each(lambda top: (top + up) // x.bottom, x.tops), x.dtype)
        case "Cast":
            return _cast(x, call.cast_type())
        case "Clip":
            for bound, pick in ((call[1], _LARGER), (call[2], _SMALLER)):
                if bound is not None:
                    tops, bottom = _over_one_bottom([x, bound])
                    x = sizes(_each(pick, *tops), x.dtype, bottom)
            return x
        case "Where":
            tops, bottom = _over_one_bottom(call.inputs[1:])
            return sizes(_each(_where, _exact(x).tops, *tops), call[1].dtype, bottom)
    return None
