"""Conditions on the length, and a few lengths that stand for all."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import sympy

from tickwise.errors import Refusal
from tickwise.importers.torch.symbols import SETTLED, as_ratio, may_vary_early, on_arrays
from tickwise.ir import TIME, Length, Size, length

_LONGEST_RUN = 1 << 20  # of lengths that are tried one by one
_FARTHEST = 1 << 40
_T = sympy.Symbol("T", integer=True)


@dataclass(frozen=True, eq=False)
class Guard:
    """A condition on the length that held while tracing."""

    condition: Any
    symbols: Mapping[Any, Size]
    line: str = ""
    is_branch: bool = False  # whether the model's own Python asked, and not a shape rule of torch's

    @classmethod
    def only(cls, total: int) -> "Guard":
        return cls(sympy.Eq(_T, total), {_T: TIME})

    @classmethod
    def from_on(cls, total: int) -> "Guard":
        return cls(total <= _T, {_T: TIME})

    def holds(self, totals: np.ndarray) -> np.ndarray:
        """A branch that cannot be evaluated is not known to hold anywhere."""
        try:
            return np.asarray(on_arrays(self.condition, self.symbols, totals), bool)
        except KeyError:
            return np.full(len(totals), not self.is_branch)

    @cached_property
    def differences(self) -> list[Size] | None:
        """Lengths whose signs decide it; None if it is not made of such."""
        try:
            sides = (r.lhs - r.rhs for r in self.condition.atoms(sympy.core.relational.Relational))
            found = [as_ratio(side, self.symbols)[0] for side in sides]
            runs = (n.settled + n.period for n in found if isinstance(n, Length))
            return found if max(runs, default=0) < _LONGEST_RUN else None
        except Refusal:
            return None

    def negated(self) -> "Guard":
        return dataclasses.replace(self, condition=sympy.Not(self.condition))


Region: TypeAlias = Sequence[Guard]  # the lengths for which all of them hold


def inside(region: Region, totals: np.ndarray) -> np.ndarray:
    found = np.ones(len(totals), bool)
    for guard in region:
        found &= guard.holds(totals)
    return found


def horizon(guards: Iterable[Guard]) -> int | None:
    """The length beyond which `deciding` cannot vouch for a branch, if there is one."""
    is_open = any(guard.is_branch and guard.differences is None for guard in guards)
    return _LONGEST_RUN if is_open else None


def deciding(guards: Sequence[Guard], around: int) -> np.ndarray:
    """Ascending lengths that show every way in which the guards can hold and fail together.

    A `Length` is periodic plus linear, so its sign only changes within a short run of lengths.
    A whole period on both sides of each such run leaves no combination out.
    """
    sizes = {n for guard in guards for n in guard.differences or () if isinstance(n, Length)}
    period = min(math.lcm(*(size.period for size in sizes)), _LONGEST_RUN)
    settled = max((size.settled for size in sizes), default=1)
    runs: list[tuple[Any, Any]] = [
        (1, max(settled + 2 * period, horizon(guards) or 4096)),
        (around, around + 2 * period),
    ]
    if any(guard.is_branch and may_vary_early(guard.condition) for guard in guards):
        runs.append((1, SETTLED))
    for size in (size for size in sizes if size.rate):
        late = np.arange(size.settled, size.settled + size.period)
        zeros = late - length.values(size, late) / float(size.rate)
        runs.append((zeros.min() - 2 * period - 2, zeros.max() + 2 * period + 2))
    for guard in (guard for guard in guards if guard.differences is None):
        rates = [length.rate(size) or 1 for size in guard.symbols.values()]
        numbers = (abs(int(n)) for n in guard.condition.atoms(sympy.Integer))
        runs += [(n / rate - 1, n / rate + 2) for n in numbers for rate in (1, *rates)]
    spans = {(int(max(a, 1)), int(b)) for a, b in runs if b < _FARTHEST}
    parts = [np.arange(start, stop + 1) for start, stop in spans]
    return np.unique(np.concatenate([*parts, 2 ** np.arange(31), [max(around - 1, 1)]]))
