"""Computes, for any T, a tensor that depends on the length but not on the data."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tickwise.errors import Refusal
from tickwise.importers.onnx import formulas, reference
from tickwise.importers.onnx.call import Call, check, check_size
from tickwise.importers.onnx.file import Invalid, dtype_of
from tickwise.importers.onnx.slots import Origin, Slot
from tickwise.importers.onnx.values import Positional, Sizes
from tickwise.ir import BOOL, FLOAT, Length, length
from tickwise.ops.array import Array
from tickwise.ops.composites.attention.masks import PairMask, uniform_value
from tickwise.ops.composites.attention.relative import RelativeScores
from tickwise.ops.composites.sliding.windows import filled
from tickwise.ops.positions import formula
from tickwise.ops.positions.formula import Formula
from tickwise.ops.positions.terms import NoFormula, or_no_formula

_MOVES = "Flatten Gather GatherElements Pad Reshape Slice Squeeze Transpose Unsqueeze".split()
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def _is_known(slot: Slot) -> bool:
    return isinstance(slot.value, np.ndarray | Sizes)


def _is_query(slot: Slot | None) -> bool:
    """The one thing among the steps that reads data: the queries that meet a table of positions."""
    return slot is not None and slot.reads_data


def _sources(slot: Slot) -> Sequence[Slot]:
    if _is_known(slot) or slot.origin is None:
        return ()
    return [source for source in slot.origin.inputs if source is not None and not _is_query(source)]


def _ancestry(origin: Origin) -> list[Slot]:
    """Back to the constants and sizes, each after those that it reads, and the result last."""
    done: dict[Slot, None] = {}
    waiting = [Slot(None, origin=origin)]
    while waiting:
        missing = [source for source in _sources(waiting[-1]) if source not in done]
        if missing:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return list(done)


def _evaluate(steps: Sequence[Slot], total: int, product: np.ndarray | None = None) -> np.ndarray:
    """`product` stands for that of the queries and their table. By default it is zero."""
    values: dict[Slot | None, Any] = {None: None}
    for step in steps:
        if _is_known(step) or step.origin is None:
            values[step] = step.value.at(total) if isinstance(step.value, Sizes) else step.value
        elif any(map(_is_query, step.origin.inputs)):
            table = values[step.origin.inputs[1]]
            rows = [length.value_at(size, total) for size in step.origin.call[0].shape[:-1]]
            shape = (*np.broadcast_shapes(rows[:-1], table.shape[:-2]), rows[-1], table.shape[-1])
            check_size(shape)
            values[step] = np.zeros(shape, table.dtype) if product is None else product
        else:
            inputs = [values[source] for source in step.origin.inputs]
            call = step.origin.call
            if product is not None:  # entry numbers need its precision
                inputs = _widened(inputs)
            values[step] = reference.fold(call.on(inputs))[step.origin.output]
    return np.asarray(values[steps[-1]])


def _widened(inputs: list[Any]) -> list[Any]:
    if not any(_is_float(x) and x.dtype == np.float64 for x in inputs):
        return inputs
    return [x.astype(np.float64) if _is_float(x) else x for x in inputs]


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _formula(steps: Sequence[Slot], has_queries: bool = False) -> Formula:
    """The product of the queries and their table is zero, unless it `has_queries`."""
    found: dict[Slot | None, Any] = {None: None}
    for step in steps:
        if _is_known(step) or step.origin is None:
            if not _is_known(step):
                raise NoFormula
            found[step] = formulas.of_known(step.value)
            continue
        call, inputs = step.origin.call, step.origin.inputs
        if any(map(_is_query, inputs)):
            y = formula.product(formula.queries(call[0].shape, call[0].dtype), found[inputs[1]])
            found[step] = y if has_queries else formula.full(y.shape, 0, y.dtype)
            continue
        try:
            with or_no_formula():
                found[step] = formulas.of_op(call, [found[x] for x in inputs], step.origin.output)
        except NoFormula:
            found[step] = _only_its_shape(step, step.origin)
    result: Formula = found[steps[-1]]
    return result


def _only_its_shape(step: Slot, origin: Origin) -> Formula:
    if isinstance(step.value, Array):
        return formula.unknown(step.value.shape, step.value.dtype)
    try:
        form = reference.result_types(origin.call)[origin.output]
    except (Refusal, Invalid):
        form = None
    if form is None:
        raise NoFormula
    return formula.unknown(*form)


def by_length(slot: Slot | None) -> PairMask | None:
    if slot is None or slot.reads_data or slot.blockers or slot.origin is None or _relative(slot):
        return None
    return positional(slot.origin).mask


def _relative(slot: Slot | None) -> RelativeScores | None:
    return slot.value.mask.relative if slot and isinstance(slot.value, Positional) else None


def meets_table(call: Call, inputs: Sequence[Slot | None]) -> bool:
    """Whether a node multiplies queries by a table of relative positions."""
    query, table = call[0], call[1]
    if call.op != "MatMul" or not isinstance(query, Array) or not isinstance(table, Positional):
        return False
    return _is_query(inputs[0]) and query.time_axis == query.rank - 2 and not _relative(inputs[1])


def can_follow(call: Call, inputs: Sequence[Slot | None]) -> bool:
    """Each entry has to stay one score of a relative position, times and plus constants."""
    moving = [index for index, slot in enumerate(inputs) if _relative(slot)]
    if call.op in ("Add", "Concat", "Mul", "Where"):
        return len(moving) < 2
    keeps_floats = call.op == "Cast" and dtype_of(call["to"]) == FLOAT
    return not moving or (moving == [0] and (call.op in (*_MOVES, "Div") or keeps_floats))


def positional(origin: Origin) -> Positional:
    steps = _ancestry(origin)
    at = functools.lru_cache(4)(lambda total: np.atleast_2d(_evaluate(steps, total)))
    relative = next(filter(None, map(_relative, origin.inputs)), None)

    def arranged(total: int, product: np.ndarray) -> np.ndarray:
        scores, frames = _evaluate(steps, total, product), product.shape[-2]
        check(set(scores.shape[-2:]) <= {1, frames}, "has scores of positions in a wrong shape")
        return np.broadcast_to(scores, (*scores.shape[:-2], frames, frames))

    scores = functools.partial(_formula, steps, has_queries=True)
    if any(map(_is_query, origin.inputs)):
        relative = RelativeScores(origin.call[0], origin.call[1].mask.at, arranged, scores)
    elif relative is not None:
        relative = dataclasses.replace(relative, arranged=arranged, formula=scores)
    return Positional(PairMask(at, functools.cache(lambda: _formula(steps)), relative))


def padding_mask(call: Call, value: Positional) -> Array | None:
    """A comparison of positions with the length, such as `arange(n) < n`, that never varies."""
    try:
        timed = [n for n in value.shape if isinstance(n, Length)] if call.op in _COMPARISONS else []
    except (Refusal, Invalid):
        return None
    if len(timed) != 1:
        return None
    truth = uniform_value(value.mask, timed[0])
    return None if truth is None else filled(value.shape, truth, BOOL)
