"""What the walk knows about each tensor, and how one that reads no data is computed for any T."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import Blocker
from tickwise.frontends.onnx import reference
from tickwise.frontends.onnx.call import Call
from tickwise.frontends.onnx.values import Positional, Sizes
from tickwise.ir import Length, Size, length
from tickwise.ops.array import Array, length_as_value
from tickwise.ops.masks import PairMask

_NOT_A_WINDOW = 1 << 24  # larger numbers are fills and open ends of slices
_PROBED_FRAMES = (17, 30, 43)
_DIVISORS = (("Div", 1), ("Mul", 0), ("Mul", 1))


@dataclass(frozen=True)
class Origin:
    call: Call
    inputs: tuple[Slot | None, ...]
    output: int


@dataclass(frozen=True, eq=False)
class Slot:
    value: Any
    reads_data: bool = False
    blockers: tuple[Blocker, ...] = ()  # that an output which depends on it has to report
    pending: Blocker | None = None  # one more, unless the value is used in the one way that works
    is_final_state: bool = False
    origin: Origin | None = None


def all_blockers(groups: Iterable[tuple[Blocker, ...]]) -> tuple[Blocker, ...]:
    distinct = list({id(group): group for group in groups if group}.values())
    if len(distinct) == 1:
        return distinct[0]
    return tuple({id(blocker): blocker for group in distinct for blocker in group}.values())


def _is_known(slot: Slot) -> bool:
    return isinstance(slot.value, np.ndarray | Sizes)


def _sources(slot: Slot) -> Sequence[Slot]:
    if _is_known(slot) or slot.origin is None:
        return ()
    return [source for source in slot.origin.inputs if source is not None]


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


def _evaluate(steps: Sequence[Slot], total: int) -> np.ndarray:
    values: dict[Slot | None, Any] = {None: None}
    for step in steps:
        if _is_known(step) or step.origin is None:
            values[step] = step.value.at(total) if isinstance(step.value, Sizes) else step.value
        else:
            inputs = tuple(values[source] for source in step.origin.inputs)
            values[step] = reference.fold(step.origin.call.on(inputs))[step.origin.output]
    return np.asarray(values[steps[-1]])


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
    lengths = dict.fromkeys(size for step in reversed(steps) for size in _lengths_in(step.value))
    if not lengths:
        raise length_as_value()
    slowest = min(lengths, key=lambda size: size.rate)
    least = max(length.value_at(slowest, 1), 0)
    totals = np.array([length.longest_total(slowest, least + n) for n in _PROBED_FRAMES])
    probes = [_evaluate(steps, total) for total in totals.tolist()]
    fitting: dict[tuple[int, ...], Size] = {}
    for size in lengths:
        fitting.setdefault(tuple(length.values(size, totals).tolist()), size)
    shape: list[Size] = []
    for found in zip(*(probe.shape for probe in probes), strict=True):
        if len(set(found)) > 1 and found not in fitting:
            raise length_as_value()
        shape.append(fitting.get(found, found[0]))
    return tuple(shape), probes[0].dtype


def by_length(slot: Slot | None) -> PairMask | None:
    if slot is None or slot.reads_data or slot.blockers or slot.origin is None:
        return None
    return positional(slot.origin).mask


def positional(origin: Origin) -> Positional:
    steps = _ancestry(origin)
    at = functools.lru_cache(4)(lambda total: np.atleast_2d(_evaluate(steps, total)))
    return Positional(PairMask(at, _largest_number(steps)), lambda: _measure(steps))
