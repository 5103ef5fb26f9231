"""A hint at the widest window that the code behind a mask could describe."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

_NOT_A_WINDOW = 1 << 24  # larger numbers are fills and open ends of slices


@dataclass(frozen=True)
class Step:
    """One op of that code. A length counts as its constant term."""

    key: Hashable
    sources: Sequence[Hashable]
    constants: Sequence[np.ndarray]
    may_fill: bool  # its floats are values for the result, not distances
    divisor: float = 1


def _largest_in(value: np.ndarray, may_fill: bool) -> int:
    widest = max(value.shape, default=0)  # a stored mask can hold any pattern
    if value.dtype.kind not in "iu" and (may_fill or value.size > 1):
        return widest
    magnitudes = np.abs(value).astype(float)
    return max(widest, int(magnitudes.max(initial=0, where=magnitudes < _NOT_A_WINDOW)))


def furthest_reach(steps: Iterable[Step]) -> int:
    """Each step comes after its sources."""
    largest = 0
    scales: dict[Hashable, int] = {}
    for step in steps:
        # Divisions compound: after `position // 16`, a difference of 4 is one of 64 frames.
        scale = max((scales.get(source, 1) for source in step.sources), default=1)
        divisor = math.ceil(abs(step.divisor)) if 1 < abs(step.divisor) < _NOT_A_WINDOW else 1
        scales[step.key] = scale * divisor
        numbers = (_largest_in(value, step.may_fill) + (scale > 1) for value in step.constants)
        largest = max(largest, scale * divisor, scale * max(numbers, default=0))
    return largest


def divisor_of(factor: float) -> float:
    return 1 / factor if factor else 1
