"""What the walk knows about each tensor, and how one that reads no data is computed for any T."""

from __future__ import annotations

import dataclasses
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
from tickwise.ops.array import length_as_value
from tickwise.ops.masks import PairMask

_NOT_A_WINDOW = 1 << 24  # larger numbers are fills and open ends of slices
_PROBED_FRAMES = (17, 30, 43)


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
            call = dataclasses.replace(step.origin.call, inputs=inputs)
            values[step] = reference.fold(call)[step.origin.output]
    return np.asarray(values[steps[-1]])


def _largest_in(value: Any) -> int:
    if isinstance(value, Sizes):
        numbers = [top.constant if isinstance(top, Length) else top for top in value.tops.flat]
        value = np.array(numbers, float) / value.bottom
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return 0
    magnitudes = np.abs(value[np.abs(value.astype(float)) < _NOT_A_WINDOW].astype(float))
    # A stored mask can hold any pattern.
    return int(max(magnitudes.max(initial=0), *value.shape, 0))


def _largest_number(steps: Sequence[Slot]) -> int:
    """A hint at the widest window that the steps could describe."""
    largest = 0
    scales: dict[Slot, int] = {}
    for step in steps:
        sources = _sources(step)
        scale = scales[step] = max((scales[source] for source in sources), default=1)
        op = step.origin.call.op if step.origin and sources else ""
        for index, source in enumerate(sources):
            is_fill = (
                op == "Where"
                and index
                and np.ndim(source.value) == 0
                and source.value is not None
                and _is_float(source.value)
            )
            number = 0 if is_fill or _is_float_table(source.value) else _largest_in(source.value)
            if _is_float_table(source.value):
                number = max(source.value.shape)
            # Divisions compound: after `position // 16`, a difference of 4 is one of 64 frames.
            largest = max(largest, scale * (number + 1) if scale > 1 else number)
            if op == "Div" and index:
                scales[step] = scale * max(number, 1)
            elif op == "Mul" and _is_float(source.value) and source.value.size == 1:
                factor = abs(source.value.item())
                scales[step] = scale * (math.ceil(1 / factor) if 1e-7 < factor < 1 else 1)
                largest = max(largest, scales[step])
    return largest


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _is_float_table(value: Any) -> bool:
    return _is_float(value) and value.size > 1


def _measure(steps: Sequence[Slot]) -> tuple[tuple[Size, ...], np.dtype[Any]]:
    """Each axis is fixed, or as long as something that the value was made from."""
    lengths: dict[Length, None] = {}
    for step in reversed(steps):
        if not isinstance(step.value, Positional):
            known = (
                step.value.tops.flat
                if isinstance(step.value, Sizes)
                else getattr(step.value, "shape", ())
            )
            lengths.update(
                (size, None) for size in known if isinstance(size, Length) and size.rate > 0
            )
    if not lengths:
        raise length_as_value()
    slowest = min(lengths, key=lambda size: size.rate)
    totals = np.array(
        [
            length.longest_total(slowest, slowest.constant * (slowest.constant > 0) + n) + 1
            for n in _PROBED_FRAMES
        ]
    )
    probes = [_evaluate(steps, int(total)) for total in totals]
    shape = []
    for found in zip(*(probe.shape for probe in probes), strict=True):
        matches = (
            size for size in (found[0], *lengths) if tuple(length.values(size, totals)) == found
        )
        if (size := next(matches, None)) is None:
            raise length_as_value()
        shape.append(size)
    return tuple(shape), probes[0].dtype


def by_length(slot: Slot | None) -> PairMask | None:
    if slot is None or slot.reads_data or slot.blockers or slot.origin is None:
        return None
    return positional(slot.origin).mask


def positional(origin: Origin) -> Positional:
    steps = _ancestry(origin)
    at = functools.lru_cache(4)(lambda total: np.atleast_2d(_evaluate(steps, total)))
    return Positional(PairMask(at, _largest_number(steps)), lambda: _measure(steps))
