"""A tensor that a loop only lengthens, as in `y = torch.cat([y, h], 1)`. It stands for a list."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor

from tickwise.importers.torch.footprint import Footprint
from tickwise.importers.torch.loops.cases import Case
from tickwise.importers.torch.loops.collecting import Collection
from tickwise.importers.torch.loops.sizes import time_axes
from tickwise.importers.torch.reach import Path

JOINS = ("cat", "concat", "concatenate")


class Joins:
    """Each run finds such a tensor as it first was, so nothing but the `cat` may look at it."""

    def __init__(self, excluded: Container[Path]) -> None:
        self.excluded = excluded
        self.found: dict[Path, tuple[Collection, int]] = {}  # each with its axis
        self.begin()

    def begin(self) -> None:
        self._uses: Counter[int] = Counter()
        self._alive: list[Any] = []  # so that no id is used twice
        self._calls: dict[int, tuple[Tensor, Tensor, Tensor, int]] = {}  # by the id of the result

    def note(self, name: str, args: Any, options: Any, operands: Sequence[Any], y: Any) -> None:
        self._uses.update(map(id, operands))
        self._alive += operands
        if name in JOINS and args and len(args[0]) == 2 and not time_axes(y):
            dim = [*args, options.get("dim", options.get("axis", 0))][1]
            self._calls[id(y)] = y, args[0][0], args[0][1].clone(), dim % y.ndim

    def end(self, case: Case, start: Footprint, end: Footprint, kept: list[Any]) -> list[Path]:
        """Takes this run's parts off again. Returns the tensors that it has put to other uses."""
        self._uses.update(map(id, [*kept, *(slot.value for slot in end.slots.values())]))
        others = []
        for path in start.slots.keys() & end.slots.keys():
            old, slot = start.slots[path].value, end.slots[path]
            _, first, part, dim = self._calls.get(id(slot.value), (None, self, None, 0))
            is_alone = self._uses[id(old)] == self._uses[id(slot.value)] == 1
            if first is old and is_alone and slot.writer and path not in self.excluded:
                own = self.found.setdefault(path, (Collection([old], case.phase, [part]), dim))
                own[0].added[case] = [part]
                own[0].end(case)
                slot.put(old)
                others += [path] * (own[1] != dim)
            elif path in self.found:
                others.append(path)
        return others
