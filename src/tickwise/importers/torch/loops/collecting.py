"""A list that a loop appends to in its rounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tickwise.errors import Refusal, unsupported
from tickwise.importers.torch.loops.cases import Case
from tickwise.importers.torch.loops.numbers import Number, extreme, period
from tickwise.importers.torch.loops.state import is_value, memory
from tickwise.importers.torch.loops.steps import Column, Steps, flat, mapped, outline
from tickwise.importers.torch.loops.strips import Strip
from tickwise.importers.torch.reach import Opaque, Path

_WHOLE_USES = """__add__ __contains__ __delitem__ __eq__ __imul__ __iter__ __mul__ __reversed__
    __rmul__ __setitem__ clear copy count index insert pop remove reverse sort""".split()
_LONGEST_PATTERN = 1 << 16  # in rounds


def _uneven() -> Refusal:
    return unsupported(
        "does not collect results of one shape at even steps in a loop",
        "append one in every round, and pick from the stacked result afterwards",
    )


class Collection:
    """What the cases of a loop append to one list, which had these entries before round `since`."""

    def __init__(self, before: Sequence[Any], since: int, like: Sequence[Any]) -> None:
        self.before, self.since = [*before], since
        self.like = [*like]  # what a round appends
        self.added: dict[Case, list[Any]] = {}
        self.is_read = self.is_used_whole = False

    def end(self, case: Case) -> None:
        for at, part in enumerate(flat(self.added[case])):
            if is_value(part):
                case.outputs[self, at] = case.as_tensor(part)

    def from_round_0(self, cases: Sequence[Case], paths: Sequence[Path]) -> bool:
        """If round 0 made the first entries, which it left at these paths, they become its own."""
        firsts = {x: [x.ends.get(at) for at in paths] for x in cases if x.phase == 0}
        if self.since != 1 or any(outline(x) != outline(self.like) for x in firsts.values()):
            return False
        self.since = 0
        for case, entries in firsts.items():
            self.added[case] = entries
            self.end(case)
        return True

    def length(self, case: Case) -> Any:
        self.is_read = True
        return (case.t - self.since) * len(self.like) + len(self.before) + len(self.added[case])

    def entry(self, case: Case, index: Any) -> Any:
        if isinstance(index, int) and 0 <= index < len(self.before):
            return self.before[index]
        added, each, length = self.added[case], len(self.like), self.length(case)
        index = index + length if index < 0 else index
        if (back := case.only_value(length - len(added) - index)) is None:
            raise case.trace.stop(
                unsupported(
                    "reads an entry of a list at a distance that grows with each round",
                    "keep that value in a variable of its own",
                )
            )
        if back <= 0:
            return added[-back]
        if case.t - self.since < (lag := -(-back // each)):
            if index < 0:
                raise IndexError("list index out of range")
            return self.before[case.only_value(index)]
        numbers = iter(range(len(flat(self.like))))

        def earlier(part: Any) -> Any:
            key = self, next(numbers)
            if not is_value(part):
                return part
            found = case.earlier(key, case.as_tensor(part), lag)
            case.trace.aliases.read_only.add(memory(found))
            return found if isinstance(part, Tensor) else Number.of_tensor(case, found)

        return case.trace.lent(mapped(self.like, earlier)[-back % each])

    def pattern(self, cases: Sequence[Case]) -> tuple[int, int]:
        """The first round that appends, and the step to the next."""
        own = [self.added.get(case, []) for case in cases]
        forms = {outline(entry) for added in own for entry in added}
        if len(forms) != 1 or len({*map(len, own), 0}) != 2:
            raise cases[0].trace.stop(_uneven())
        if all(added for case, added in zip(cases, own, strict=True) if case.phase >= self.since):
            return self.since, 1
        facts = (x for case in cases for x, _ in case.facts.values() if x.is_positional)
        periods = [period(x) for x in facts]
        last = max(case.low for case in cases) + 2 * math.lcm(*(x[0] for x in periods if x))
        if not self.is_read and all(periods) and last < _LONGEST_PATTERN:
            pairs = [*zip(cases, own, strict=True)]
            does = [{bool(y) for case, y in pairs if case.may_hold(t)} for t in range(last + 1)]
            rounds = [t for t, answers in enumerate(does) if True in answers]
            is_sure = len(rounds) > 1 and all(len(answers) == 1 for answers in does)
            if is_sure and rounds == [*range(rounds[0], last + 1, rounds[1] - rounds[0])]:
                return rounds[0], rounds[1] - rounds[0]
        raise cases[0].trace.stop(_uneven())

    def steps(self, cases: Sequence[Case], results: dict[Any, Tensor]) -> Steps:
        """Without the entries from before the loop."""
        (start, step), trace = self.pattern(cases), cases[0].trace
        like = next(added for case in cases if (added := self.added.get(case)))
        length, width = (cases[0].rounds.count - start + step - 1) // step, len(flat(like[0]))
        length = torch.sym_max(length, 0) if start > step else length
        numbers, is_plain = iter(range(width)), (start, step, len(like)) == (0, 1, 1)

        def column(part: Any) -> Any:
            at = next(numbers)
            if not is_value(part):
                if isinstance(part, Tensor) or (isinstance(part, Strip) and not is_plain):
                    raise trace.stop(_uneven())
                return part
            each = [results[self, at + width * entry] for entry in range(len(like))]
            y = Column(start, step, torch.stack(each, 1)).stacked(length, trace.device)
            return Column(x=y.flatten(0, 1), is_number=not isinstance(part, Tensor))

        return Steps(trace, length * len(like), mapped(like[0], column))


class Growing(Opaque, list[Any]):
    """The list as one round sees it. Any use of all of it only shows that it is no such list."""

    def __init__(self, original: list[Any], collection: Collection) -> None:
        self.original, self.collection = original, collection

    def begin(self, case: Case) -> None:
        self.case, self.collection.added[case] = case, []
        self.collection.before[:] = self.original  # which may be this run's unknowns
        list.__init__(self, self.original)

    @property
    def length(self) -> Any:
        return self.collection.length(self.case)

    def append(self, entry: Any) -> None:
        self.collection.added[self.case].append(entry)
        super().append(entry)

    def extend(self, entries: Iterable[Any]) -> None:
        for entry in entries:
            self.append(entry)

    def __iadd__(self, entries: Iterable[Any]) -> Growing:  # type: ignore[misc]
        self.extend(entries)
        return self

    def __radd__(self, other: Any) -> Any:
        return [*other, *self]

    def __len__(self) -> int:
        raise self.case.trace.no_length()

    def __bool__(self) -> bool:
        return super().__len__() > 0 or bool(self.length > 0)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.collection.entry(self.case, index)
        match index:
            case slice(start=int(start), stop=None, step=None) if start < 0:
                count = self.case.only_value(extreme("min", self.length, -start))
                return [self[at] for at in range(-count, 0)]
        return [*self][index]


def _whole_use(name: str) -> Callable[..., Any]:
    def method(self: Growing, *arguments: Any, **options: Any) -> Any:
        self.collection.is_used_whole = True
        if not list.__len__(self):  # it only has to get through this run
            list.extend(self, self.collection.like)
        return getattr(list, name)(self, *arguments, **options)

    return method


for _name in _WHOLE_USES:
    setattr(Growing, _name, _whole_use(_name))
