"""Computes, for any T, a tensor that depends on the length but not on the data."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tickwise.errors import Refusal
from tickwise.frontends.onnx import reference
from tickwise.frontends.onnx.call import Call, check, check_size
from tickwise.frontends.onnx.file import Invalid, dtype_of
from tickwise.frontends.onnx.slots import Origin, Slot
from tickwise.frontends.onnx.values import Positional, Sizes
from tickwise.ir import BOOL, FLOAT, Length, Size, length
from tickwise.ops.array import Array, length_as_value
from tickwise.ops.masks import PairMask, uniform_value
from tickwise.ops.relative import RelativeScores
from tickwise.ops.windows import filled

_NOT_A_WINDOW = 1 << 24  # larger numbers are fills and open ends of slices
_MOST_PROBES = 4096
_PROBED_FRAMES = (17, 30, 43)
_MOVES = "Flatten Gather GatherElements Pad Reshape Slice Squeeze Transpose Unsqueeze".split()
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_DIVISORS = (("Div", 1), ("Mul", 0), ("Mul", 1))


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


def _largest_in(value: Any, may_be_fill: bool) -> int:
    if isinstance(value, Sizes):
        numbers = [top.constant if isinstance(top, Length) else top for top in value.tops.flat]
        value = np.array(numbers) // value.bottom
    if not isinstance(value, np.ndarray):
        return 0
    widest = max(value.shape, default=0)  # a stored mask can hold any pattern
    if value.dtype.kind not in "iu" and (may_be_fill or value.size > 1):
        return widest
    magnitudes = np.abs(value.astype(float))
    return max(widest, int(magnitudes.max(initial=0, where=magnitudes < _NOT_A_WINDOW)))


def _divisor(op: str, index: int, value: Any) -> int:
    """By how much a node divides, if this input of it is a number."""
    if not isinstance(value, np.ndarray) or value.size != 1 or (op, index) not in _DIVISORS:
        return 1
    number = abs(float(value.item()))
    number = number if op == "Div" else 1 / (number or 1)
    return math.ceil(number) if 1 < number < _NOT_A_WINDOW else 1


def _largest_number(steps: Sequence[Slot]) -> int:
    """A hint at the widest window that the steps could describe."""
    largest = 0
    scales: dict[Slot, int] = {}
    for step in steps:
        sources, op = _sources(step), step.origin.call.op if step.origin else ""
        scale = scales[step] = max((scales[source] for source in sources), default=1)
        for index, source in enumerate(sources):
            # Divisions compound: after `position // 16`, a difference of 4 is one of 64 frames.
            scales[step] *= _divisor(op, index, source.value)
            number = _largest_in(source.value, op == "Where")
            largest = max(largest, scales[step], scale * (number + (scale > 1)))
    return largest


def _lengths_in(value: Any) -> list[Length]:
    sizes = (
        value.tops.flat
        if isinstance(value, Sizes)
        else value.shape
        if isinstance(value, Array)
        else ()
    )
    return [size for size in sizes if isinstance(size, Length) and size.rate > 0]


def _measure(steps: Sequence[Slot]) -> tuple[tuple[Size, ...], np.dtype[Any]]:
    """Each axis is fixed, or as long as something that the value was made from."""
    values = [x for step in reversed(steps) if step.origin for x in step.origin.call.inputs]
    lengths = dict.fromkeys(size for value in values for size in _lengths_in(value))
    if not lengths:
        raise length_as_value()
    slowest = min(lengths, key=lambda size: size.rate)
    least = max(length.value_at(slowest, 1), 0)
    totals = np.array([length.longest_total(slowest, least + n) for n in _PROBED_FRAMES])
    probes = [_evaluate(steps, total) for total in totals.tolist()]
    sizes = zip(*(probe.shape for probe in probes), strict=True)
    return tuple(_fitted(np.array(found), lengths, totals) for found in sizes), probes[0].dtype


def _fitted(found: np.ndarray, lengths: Iterable[Length], totals: np.ndarray) -> Size:
    if not np.ptp(found):
        return int(found[0])
    fits = []
    for size in lengths:
        own = length.values(size, totals)
        factor = int(np.ptp(found) // max(np.ptp(own), 1))
        if not np.ptp(rest := found - factor * own):
            fits.append((factor != 1 or bool(rest[0]), size * factor + int(rest[0])))
    if not fits:
        raise length_as_value()
    return min(fits, key=lambda fit: fit[0])[1]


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

    if any(map(_is_query, origin.inputs)):
        relative = RelativeScores(origin.call[0], origin.call[1].mask.at, arranged)
    elif relative is not None:
        relative = dataclasses.replace(relative, arranged=arranged)
    return Positional(PairMask(at, _largest_number(steps), relative), lambda: _measure(steps))


def padding_mask(call: Call, value: Positional) -> Array | None:
    """A comparison of positions with the length, such as `arange(n) < n`, that never varies."""
    try:
        timed = [n for n in value.shape if isinstance(n, Length)] if call.op in _COMPARISONS else []
    except (Refusal, Invalid):
        return None
    if len(timed) != 1:
        return None
    effort = timed[0].settled + timed[0].period + value.mask.largest_number // 16
    truth = uniform_value(value.mask, timed[0]) if effort <= _MOST_PROBES else None
    return None if truth is None else filled(value.shape, truth, BOOL)
