"""A loop that fills a time-by-time mask, row by row, as one formula of positions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tickwise.errors import Refusal, unsupported
from tickwise.importers.torch.loops.cases import Case
from tickwise.importers.torch.loops.frames import entries
from tickwise.importers.torch.loops.numbers import (
    Number,
    affine,
    is_never_negative,
    kind_of,
    without_bound,
)
from tickwise.importers.torch.loops.sizes import is_timed
from tickwise.importers.torch.loops.state import memory
from tickwise.torch_private import is_known


def _refusal() -> Refusal:
    return unsupported(
        "fills a time-by-time tensor in a loop, other than each round's own rows with a number",
        "build it by comparing positions from `torch.arange`",
    )


@dataclass(frozen=True, eq=False)
class Fill:
    """`mask[index] = value`, where no two rounds touch the same rows."""

    mask: Tensor
    index: dict[int, Any]  # by axis
    value: Any
    rows: tuple[int, int, int]  # their axis, their step and their start

    @classmethod
    def of(cls, case: Case, mask: Tensor, index: Any, value: Any) -> "Fill":
        parts, axes = entries(mask, index)
        picks = {dim: _unbounded(parts[at], mask.shape[dim]) for at, dim in axes}
        numbers = [value, *(end for entry in picks.values() for end in _ends(entry))]
        is_plain = all(kind_of(n) and getattr(n, "is_positional", True) for n in numbers)
        is_plain &= len(axes) == sum(part is not ... for part in parts)
        for dim, entry in picks.items() if is_plain else ():
            ends = (entry.start, entry.stop) if isinstance(entry, slice) else (entry, entry + 1)
            match [affine(end, may_ask=False) for end in ends]:
                case [(step, int(start)), (pace, int(stop))] if is_timed(mask.shape[dim]):
                    if step == pace and 0 <= start < stop <= start + step:
                        return cls(mask, picks, value, (dim, step, start))
        raise case.trace.stop(_refusal())

    @property
    def key(self) -> Any:
        return memory(self.mask), str((self.mask.stride(), self.index, self.value))

    def apply(self, case: Case, holds_always: bool) -> None:
        mask, (dim, step, start), count = self.mask, self.rows, case.rounds.count

        def places(axis: int) -> Tensor:
            found = torch.arange(mask.shape[axis], device=mask.device)
            return found.view(-1, *[1] * (mask.ndim - axis - 1))

        rounds = places(dim) if (step, start) == (1, 0) else (places(dim) - start) // step

        def value(n: Any) -> Any:
            return n.tensor(rounds) if isinstance(n, Number) else n

        def place(n: Any, axis: int) -> Any:
            y = value(n)
            return y if is_never_negative(n) else y + (y < 0) * mask.shape[axis]

        tests = [rounds >= 0] if holds_always else [case.condition(rounds)]
        if not is_known(start + step * count >= mask.shape[dim]):
            tests.append(rounds < count)
        for axis, entry in self.index.items():
            if not isinstance(entry, slice):
                tests.append(places(axis) == place(entry, axis))
                continue
            tests += [] if entry.start is None else [places(axis) >= place(entry.start, axis)]
            tests += [] if entry.stop is None else [places(axis) < place(entry.stop, axis)]
        inside, new = functools.reduce(torch.logical_and, tests), value(self.value)
        if isinstance(new, Tensor):
            mask.copy_(torch.where(inside, new.to(mask.dtype), mask))
        else:
            mask.masked_fill_(inside, new)


def _unbounded(entry: Any, size: Any) -> Any:
    if not isinstance(entry, slice):
        return entry
    return slice(entry.start, without_bound(entry.stop, size)) if entry.step is None else None


def _ends(entry: Any) -> list[Any]:
    is_slice = isinstance(entry, slice)
    return [end for end in (entry.start, entry.stop) if end is not None] if is_slice else [entry]


def apply(fills: Sequence[tuple[Case, Sequence[Fill]]]) -> None:
    """Each case with its fills. The order of the rounds must not matter."""
    every = [fill for _, own in fills for fill in own]
    for fill in every:
        others = [each for each in every if each.key[0] is fill.key[0]]
        may_cross = len({(each.rows, str(each.mask.stride())) for each in others}) > 1
        if may_cross and any(isinstance(x.value, Number) or x.value != fill.value for x in others):
            raise fills[0][0].trace.stop(_refusal())
    is_alike = len({tuple(fill.key for fill in own) for _, own in fills}) == 1
    for case, own in fills[-1:] if is_alike else fills:
        if own and not is_alike and not all(x.is_positional for x, _ in case.facts.values()):
            raise case.trace.stop(_refusal())
        for fill in own:
            fill.apply(case, is_alike)
