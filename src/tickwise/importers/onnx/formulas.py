"""Reads ONNX ops on positions as formulas."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tickwise.importers.onnx import reference
from tickwise.importers.onnx.arithmetic import NO_END
from tickwise.importers.onnx.call import Call
from tickwise.importers.onnx.file import dtype_of
from tickwise.importers.onnx.values import Sizes
from tickwise.ir import BOOL, Length, Size, length
from tickwise.ops.positions import formula as f
from tickwise.ops.positions.formula import Formula, Index
from tickwise.ops.positions.terms import NoFormula, Ratio, Sum, Term

_TRUTHS = {
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
    "Equal": "eq",
    "And": "and",
    "Or": "or",
    "Not": "not",
    "Xor": "ne",
    "IsInf": "",
    "IsNaN": "",
}
_RULES = """Abs Add Ceil Cos Div Exp Floor Log Max Min Mul Neg Round Sigmoid Sin Sqrt Sub
    Tanh""".split()
_OTHER_POINTWISE = "Erf Mod Pow Reciprocal Relu Sign Softplus Tan".split()


def of_known(value: np.ndarray | Sizes) -> Formula:
    if isinstance(value, np.ndarray):
        return f.stored(value)

    def entries(tops: Any) -> Formula:
        if np.ndim(tops):
            parts = [entries(part) for part in tops]
            return f.joined([part.reshape([1, *part.shape]) for part in parts], 0)
        top = Sum.of(np.array(tops, object).item())
        term = top if value.bottom == 1 else Ratio(top, value.bottom)
        return Formula((), value.dtype, lambda _: term)

    return entries(value.tops)


def _pointwise(call: Call, operands: Sequence[Formula]) -> Formula:
    op, x = call.op, operands[0]

    def function(*values: np.ndarray) -> Any:
        return reference.fold(call.on(values))[0]

    rule = _TRUTHS.get(op, op.lower() * (op in _RULES and len(operands) < 3))
    if op == "Div" and x.dtype.kind != "f":
        rule = "floor_divide" * f.is_never_negative(x)
    elif op == "Mod":
        rule = "remainder" * (not call["fmod"] or f.is_never_negative(x))
    return f.each(rule, function, operands, BOOL if op in _TRUTHS else x.dtype)


def _open_size(own: Sequence[Size], others: Sequence[Size]) -> Size:
    """What -1 stands for. It may be the product of two lengths only where one cancels."""
    tops, scale = [n for n in own if isinstance(n, Length)], _static_product(own)
    for size in (n for n in others if isinstance(n, Length)):
        times = {n: n.rate / size.rate for n in tops}
        fits = [n for n, k in times.items() if length.same(n * k.denominator, size * k.numerator)]
        if not fits:
            raise NoFormula
        tops.remove(top := min(fits, key=lambda n: times[n] != 1))
        scale *= times[top]
    scale /= _static_product(others)
    if len(tops) > 1 or (not tops and scale.denominator > 1):
        raise NoFormula
    return (tops[0] if tops else 1) * scale.numerator // scale.denominator


def _static_product(shape: Sequence[Size]) -> Fraction:
    return Fraction(math.prod(n for n in shape if isinstance(n, int)))


def _reshaped(x: Formula, shape: Sequence[Size]) -> Formula:
    known = [size for size in shape if size != -1]
    return x.reshape([_open_size(x.shape, known) if size == -1 else size for size in shape])


def _count(span: Size, step: int) -> Size:
    return length.maximum((span * (1 if step > 0 else -1) + abs(step) - 1) // abs(step), 0)


def _counted(call: Call, dtype: np.dtype[Any]) -> Formula:
    given = [size for index in range(3) for size in call.sizes(index) or ()]
    start, limit, step = (n if isinstance(n, Length) else int(n) for n in given)
    if isinstance(step, Length) or [start, limit, step] != given:
        raise NoFormula
    return f.count_up(start, step, _count(limit - start, step), dtype)


def _sliced(x: Formula, axis: int, start: Size, end: Size, step: int) -> Formula:
    size = x.shape[axis]

    def clamped(at: Size, low: int, high: Size) -> Size:
        if isinstance(at, int) and abs(at) >= NO_END:
            return high if at > 0 else low
        is_negative = length.never_negative(-at - 1)
        if not (is_negative or length.rate(at) > 0 or length.never_negative(at)):
            raise NoFormula
        return length.minimum(length.maximum(at + size * is_negative, low), high)

    if step > 0:
        first, stop = (clamped(at, 0, size) for at in (start, end))
    else:
        first, stop = clamped(start, 0, size - 1), clamped(end, -1, size - 1)
    return x.slice(axis, first, step, _count(stop - first, step))


def _gathered(x: Formula, axis: int, picks: Formula) -> Formula:
    def source(index: Index) -> list[Term]:
        return [
            *index[:axis],
            picks.at(index[axis : axis + picks.rank]),
            *index[axis + picks.rank :],
        ]

    return x.looked_up([*x.shape[:axis], *picks.shape, *x.shape[axis + 1 :]], source)


def _gathered_by_rows(x: Formula, picks: Formula) -> Formula:
    *rows, depth = picks.shape
    if not isinstance(depth, int):
        raise NoFormula

    def source(index: Index) -> list[Term]:
        own = (picks.at((*index[: len(rows)], Sum.of(axis))) for axis in range(depth))
        return [*own, *index[len(rows) :]]

    return x.looked_up([*rows, *x.shape[depth:]], source)


def of_op(call: Call, operands: Sequence[Any], output: int) -> Formula:
    """`operands` has a formula for each input that is given."""
    op = call.op
    x: Formula = operands[0]
    if op in (*_TRUTHS, *_RULES, *_OTHER_POINTWISE):
        return _pointwise(call, operands)
    match op:
        case "Cast":
            return f.each("cast", np.asarray, [x], dtype_of(call["to"]))
        case "Where":
            return f.each("where", None, operands, operands[1].dtype)
        case "Clip":
            return f.clamped(*operands)
        case "Range":
            return _counted(call, x.dtype)
        case "ConstantOfShape":
            value = np.zeros(1, np.float32) if call["value"] is None else call["value"]
            return f.full(call.sizes(0) or [], value.item(), value.dtype)
        case "Expand":
            return x.expand(f.broadcast_shape([x.shape, call.sizes(1) or []]))
        case "Tile":
            pairs = zip(x.shape, call.sizes(1) or [], strict=True)
            return x.tile([(Sum.of(size) * count).offset for size, count in pairs])
        case "Reshape":
            asked = enumerate(call.sizes(1) or [])
            return _reshaped(
                x, [x.shape[a] if n == 0 and not call["allowzero"] else n for a, n in asked]
            )
        case "Flatten":
            sides = x.shape[: call["axis"]], x.shape[call["axis"] :]
            return x.reshape([_open_size(side, []) for side in sides])
        case "Unsqueeze":
            count, sizes = x.rank + len(call.ints("axes") or []), iter(x.shape)
            added = call.axes(count) or []
            return x.reshape([1 if axis in added else next(sizes) for axis in range(count)])
        case "Squeeze":
            axes = call.axes(x.rank)
            kept = [n for a, n in enumerate(x.shape) if (n != 1 if axes is None else a not in axes)]
            return x.reshape(kept)
        case "Transpose":
            return x.permute(call["perm"] or range(x.rank)[::-1])
        case "Concat":
            return f.joined(operands, call["axis"])
        case "Slice":
            starts, ends = call.sizes("starts") or [], call.sizes("ends") or []
            sliced, steps = call.axes(x.rank) or range(len(starts)), call.ints("steps")
            for each in zip(sliced, starts, ends, steps or [1] * len(starts), strict=True):
                x = _sliced(x, *each)
            return x
        case "Split" if parts := call.sizes("split"):
            return x.slice(call.axis(x.rank), sum(parts[:output]), 1, parts[output])
        case "Pad" if call["mode"] == "constant":
            pads, padded = call.sizes("pads") or [], call.axes(x.rank) or range(x.rank)
            fill = call.constant("constant_value", "a value")
            for axis, before, after in zip(padded, pads, pads[len(padded) :], strict=False):
                x = f.padded(x, axis, before, after, 0 if fill is None else fill.item())
            return x
        case "Trilu":
            return x.triangle((call.sizes(1) or [0])[0], bool(call["upper"]))
        case "Gather":
            return _gathered(x, call.axis(x.rank), operands[1])
        case "GatherND" if not call["batch_dims"]:
            return _gathered_by_rows(x, operands[1])
        case "GatherElements":
            at, picks = call.axis(x.rank), operands[1]
            return x.looked_up(picks.shape, lambda i: [*i[:at], picks.at(i), *i[at + 1 :]])
        case "CumSum" if not (call["exclusive"] or call["reverse"]):
            return f.each("cast", np.asarray, [x.reduced("cumsum", call.axis(x.rank))], x.dtype)
        case "ReduceSum" | "ReduceMin" | "ReduceMax" if axes := call.axes(x.rank):
            how = {"ReduceSum": "sum", "ReduceMin": "all", "ReduceMax": "any"}[op]
            if how != "sum" and not f.is_truth(x):
                raise NoFormula
            y = functools.reduce(lambda y, axis: y.reduced(how, axis), axes, x)
            kept = [n for axis, n in enumerate(y.shape) if call["keepdims"] or axis not in axes]
            return f.each("cast", np.asarray, [y], x.dtype).reshape(kept)
        case "MatMul" if min(x.rank, operands[1].rank) > 1:
            return f.product(x, operands[1])
    raise NoFormula
