"""Runs the body of one loop over time until its cases stand for all of its rounds."""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from tickwise.errors import unsupported
from tickwise.importers.torch.footprint import Footprint
from tickwise.importers.torch.loops import masks, ops, variables
from tickwise.importers.torch.loops.aliases import also_kept, containers, contents, holds
from tickwise.importers.torch.loops.cases import Case, Line, Rounds, too_many_cases
from tickwise.importers.torch.loops.collecting import Collection, Growing
from tickwise.importers.torch.loops.frames import Frames, original, writes_everything
from tickwise.importers.torch.loops.joining import Joins
from tickwise.importers.torch.loops.numbers import Number, kind_of
from tickwise.importers.torch.loops.state import State, memory, reshaped
from tickwise.importers.torch.loops.steps import Column, Rest, Steps, flat
from tickwise.importers.torch.reach import Path

if TYPE_CHECKING:
    from tickwise.importers.torch.loops.tracing import LoopTrace

_MOST_PEELED = 32  # rounds that may still change the form of the state
_MOST_CASES = 64
_MOST_ATTEMPTS = 24

_Runs: TypeAlias = Generator[Any, None, Any]  # yields the loop's entry for each run of its body


class _NoCollection(Exception):
    """A list that grew at first is used as a whole, as a short history is."""


class Loop:
    def __init__(self, trace: LoopTrace, steps: Steps, frame: FrameType) -> None:
        self.trace, self.steps, self.frame, self.head = trace, steps, frame, frame.f_lasti
        self._roots = functools.partial(variables.roots, frame, variables.read_in_loop(frame))
        later = variables.read_after_loop(frame)
        self._seen_later = Footprint(functools.partial(variables.roots, frame, later))
        self.start = self._first = Footprint(self._roots)
        for path, slot in self._first.slots.items():
            if isinstance(path[0], int) and len(path) == 2 and kind_of(slot.value):  # a global
                trace.afterwards.callback(slot.put, slot.value)
        self.runs: list[Case] = []
        self._plain: dict[int, list[Any]] = {}  # the lists that are no collections
        self._not_joined: set[Path] = set()  # likewise, of tensors
        self._unsettled = ""
        self._owned: dict[Case, dict[Any, Any]] = {}  # for memory that a case has, the offline one
        self._listed: set[Path] = set()  # of the containers that are entries of a list too
        self._edited: set[Path] = set()
        self.state = State()

    def run(self) -> Iterator[Any]:
        while True:
            self.rounds, self.frames = Rounds(self.steps.length, self.trace.device), Frames()
            self.lists: dict[int, Growing] = {}  # by the id of the original
            self.fills: dict[Case, list[masks.Fill]] = {}
            self.cases: list[Case] = []
            self.joins = Joins(self._not_joined)
            try:
                yield from self._phases()
                return
            except _NoCollection:
                self._first.undo()
                for x, before in self.state.saved.values():
                    x.copy_(before)
                self.state = State()

    def _phases(self) -> _Runs:
        self.cases += yield from self._cases(0, 0)
        for low in range(1, _MOST_PEELED):
            carried = {*self.state.carried}
            if cases := (yield from self._cases(low, None)):
                self.cases += cases
                return self._finish()
            self.state.carried = carried
            self.cases += yield from self._cases(low, low)
        raise self.trace.stop(
            unsupported(
                f"changes more than the values in `{self._unsettled}` in every round of a loop",
                "carry only numbers and tensors of a fixed shape, collect results with a list's "
                "`append`, and draw random numbers with torch",
            )
        )

    def _cases(self, low: int, high: int | None) -> _Runs:
        """Those from one round to another. None if the first changes the form of the state."""
        before = Footprint(self._roots)
        for _ in range(_MOST_ATTEMPTS):
            lessons, cases, ends = self._lessons, list[Case](), list[Footprint]()
            scripts: list[tuple[bool, ...]] = [()]
            for script in scripts:
                before.undo()
                case = self._begin(before, low, high, script)
                with self.trace.running(self, case):
                    yield self.steps.at(case.t)
                end, wrote_whole = self._end(before, case), self.state.undo_timed_writes()
                if high is not None:
                    self.state.guess_counters(self.start, end)
                if self._lessons != lessons:
                    break
                if high is None:
                    if name := reshaped(self.start, end):
                        self._unsettled = name
                        return before.undo()
                    self.state.learn(case, self.start, end)
                elif ends and (name := reshaped(ends[0], end)):
                    raise self.trace.stop(
                        unsupported(
                            f"gives `{name}` another form on each side of a branch in a loop",
                            "set it to a tensor of its final shape before the loop",
                        )
                    )
                if self._lessons != lessons:
                    break
                if wrote_whole:
                    raise self.trace.stop(writes_everything())
                cases.append(case)
                ends.append(end)
                scripts += case.siblings()
                if len(scripts) + len(self.cases) > _MOST_CASES:
                    raise self.trace.stop(too_many_cases())
            else:
                if high is None:
                    before.undo()
                    self.state.forget(self._case(low, high, ()), before.slots, for_good=True)
                else:
                    self._as_plain_lists(end)
                    self.state.settle(cases, end.slots)
                return cases
        raise self.trace.stop(too_many_cases())

    @property
    def _lessons(self) -> Any:
        depths = sum(self.rounds.depths.values())
        return self.state.lessons, len(self.lists), len(self.frames.written), depths

    def _case(self, low: int, high: int | None, script: tuple[bool, ...]) -> Case:
        return Case(self.trace, self.rounds, next(self.trace.serials), low, high, script)

    def _begin(
        self, before: Footprint, low: int, high: int | None, script: tuple[bool, ...]
    ) -> Case:
        self.runs.append(case := self._case(low, high, script))
        self.fills[case] = []
        self.frames.begin()
        self.joins.begin()
        self.state.forget(case, before.slots)
        for growing in self.lists.values():
            growing.begin(case)
        for slot in before.slots.values():
            if id(slot.value) in self.lists and slot.writer:
                slot.put(self.lists[id(slot.value)])
        self.start = before.again()
        slots = self.start.slots.items()
        self._contents = {at: contents(x.value) for at, x in slots if type(x.value) in (dict, list)}
        return case

    def _end(self, before: Footprint, case: Case) -> Footprint:
        entries = flat([x.collection.added[case] for x in self.lists.values()])
        if others := self.joins.end(case, self.start, before.again(), entries):
            self._not_joined.update(others)
            raise _NoCollection
        end, kept = before.again(), self.frames.end(case)
        self._owned[case] = {place: self.frames.source(place) for place in self.trace.made}
        for key, growing in self.lists.items():
            own, collection = growing.original, growing.collection
            if collection.is_used_whole or len(own) != len(collection.before):
                self._plain[key] = own
                raise _NoCollection
            collection.end(case)
            kept += [memory(x) for x in flat(collection.added[case]) if isinstance(x, Tensor)]
        self._note_containers(case, end)
        for path, old in self.start.grown(end):
            if id(own := end.slots[path].value) not in self._plain | self.lists:
                self.lists[id(own)] = Growing(own, Collection(old, case.phase, own[len(old) :]))
        self.state.note_end(case, end, kept, self.frames.viewed)
        if refusal := self.frames.refusal():
            raise self.trace.stop(refusal)
        return end

    def _note_containers(self, case: Case, end: Footprint) -> None:
        added = [tuple(x.collection.added[case]) for x in self.lists.values()]
        listed, start = {*map(id, containers(tuple(added)))}, self.start.slots
        self._listed |= {at for at, slot in end.slots.items() if id(slot.value) in listed}
        self._edited |= {at for at, x in self._contents.items() if not holds(start[at].value, x)}

    def _linked(self, collection: Collection, results: dict[Any, Tensor]) -> Steps:
        """Its steps, with a note of what their entries are the same as offline."""
        steps = collection.steps(self.cases, results)
        width = len(columns := flat(steps.columns))
        for at, column in enumerate(columns):
            sources, is_shared = self.state.shared(), False
            for case in self.cases:
                others = (x.collection for x in self.lists.values())
                places = [memory(x) for c in {collection, *others} for x in _tensors(c, case)]
                for place in map(memory, _tensors(collection, case, at, width)):
                    sources |= {place, self._owned[case].get(place)}
                    is_shared |= self._owned[case].get(place) is not place
                    is_shared |= places.count(place) > 1
            if isinstance(column, Column) and column.x is not None:
                self.trace.aliases.link(memory(column.x), sources, is_shared)
        return steps

    def _as_plain_lists(self, end: Footprint) -> None:
        for slot in end.slots.values():
            if isinstance(slot.value, Growing):
                slot.put(slot.value.original)

    def _finish(self) -> None:
        cases, rounds = self.cases, self.rounds
        if refusal := also_kept() if self._listed & self._edited else self.state.refusal():
            raise self.trace.stop(refusal)
        for blocker in filter(None, (case.blocker for case in cases)):
            raise self.trace.stop(blocker)
        if self._shows_its_rounds():
            least = cases[-1].phase
            rounds.require(rounds.count - least, f"at least {least} rounds of its loop")
        for block, x in self.frames.written.items():
            for case in (case for case in cases if block not in case.outputs):
                case.outputs[block] = original(case, x, block)
        slots = Footprint(self._roots).slots
        for path, slot in slots.items():
            if (growing := self.lists.get(id(slot.value))) is not None and slot.owner == path:
                paths = [(*path, at) for at in range(len(slot.value))]
                if self._is_of_round_0(growing.collection, paths):
                    growing.original.clear()
        joined = [
            (slots[path], x, dim, [] if self._is_of_round_0(x, [path]) else x.before)
            for path, (x, dim) in self.joins.found.items()
        ]
        for growing in self.lists.values():
            growing.collection.pattern(cases)
        results = self.results()
        for slot, parts, dim, firsts in joined:
            steps = parts.steps(cases, results)
            rest = steps.beside_others(steps.joined(dim))
            slot.put(torch.cat([*(first for first in firsts if first.numel()), rest], dim))
        for block, x in self.frames.written.items():
            x.copy_(ops.with_blocks(x, results[block], block.dim, block.start, block.step))
        masks.apply([(case, self.fills[case]) for case in cases])
        for growing in self.lists.values():
            growing.original.append(Rest(self._linked(growing.collection, results)))
        self.trace.adopt(Footprint(self._roots).slots.values())

    def _is_of_round_0(self, collection: Collection, paths: list[Path]) -> bool:
        is_new = any(map(self.trace.varies, collection.before))
        return is_new and collection.from_round_0(self.cases, paths)

    def _shows_its_rounds(self) -> bool:
        """Whether later code could tell that the first rounds have run, other than by unknowns."""
        first = self._seen_later
        for path in first.changes(last := first.again()):
            if path not in last.slots or (path not in first.slots and self.cases[-1].phase > 1):
                return True
            x = last.slots[path].value
            if not (isinstance(x, Number | tuple | list | dict) or self.trace.varies(x)):
                return True
        return False

    def results(self) -> dict[Any, Tensor]:
        """Each output of the cases, for all rounds."""
        cases, rounds = self.cases, self.rounds
        keys = [*dict.fromkeys(key for case in cases for key in case.outputs)]
        if not keys:
            return {}
        carries = [
            case.next_line(key, form)
            if isinstance(key, Line)
            else self.state.next_value(case, key, form)  # type: ignore[arg-type]
            for key, form in [*rounds.carries]
            for case in cases
        ]
        slacks, needs = zip(*rounds.needs.values(), strict=True) if rounds.needs else ((), ())
        found = ops.loop(
            ops.round_numbers(rounds.count, slacks, "\n".join(needs), rounds.device),
            [case.serial for case in cases],
            [case.low for case in cases],
            [-1 if case.high is None else case.high for case in cases],
            [case.condition() for case in cases],
            carries,
            [case.outputs.get(key) for key in keys for case in cases],
        )
        return dict(zip(keys, found, strict=True))

    def comprehension(self, entries: Sequence[Any]) -> Steps | None:
        """What a list stands for, if it has what each run of the body gave."""
        if len(entries) != len(self.runs):
            return None
        makers = [{self.trace.maker(x) for x in flat(entry)} for entry in entries]
        own = [run for run, made in zip(self.runs, makers, strict=True) if run in made]
        if len(own) < len(self.runs):
            return None
        collection = Collection((), 0, ())
        for case in self.cases:
            collection.added[case], case.outputs = [entries[self.runs.index(case)]], {}
            collection.end(case)
        collection.pattern(self.cases)
        return self._linked(collection, self.results())


def _tensors(collection: Collection, case: Case, first: int = 0, step: int = 1) -> list[Tensor]:
    return [x for x in flat(collection.added.get(case, []))[first::step] if isinstance(x, Tensor)]
