"""What one round of a loop leaves to the next, among all that the loop's code can reach.

Whatever a round changes is replaced by an unknown before the round is run again. A run that changes
nothing else, and leaves everything in the form in which it found it, stands for all later rounds.
"""

import types
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tickwise.errors import Refusal, unsupported
from tickwise.importers.torch.footprint import Footprint
from tickwise.importers.torch.loops.aliases import also_kept
from tickwise.importers.torch.loops.cases import Case
from tickwise.importers.torch.loops.numbers import DTYPES, Number, affine, factor, kind_of
from tickwise.importers.torch.loops.sizes import form, time_axes
from tickwise.importers.torch.reach import CONTAINERS, Opaque, Path, Slot

_GUESSES = 2  # of how much a number grows in a round
_LARGEST_STEP = 1 << 20  # more is no index
_BY_VALUE = (str, bytes, complex, range, torch.dtype, torch.device)


def is_value(x: Any) -> bool:
    """Whether a scan can carry it."""
    return kind_of(x) is not None or (isinstance(x, Tensor) and not time_axes(x))


def memory(x: Tensor) -> Any:
    """The same object for all the views of a tensor."""
    return x.untyped_storage()


def _form(slot: Slot | None) -> Any:
    if slot is None:
        return None
    if is_value(x := slot.value):
        return (kind_of(x) or form(x)) if slot.writer else id(x)
    if isinstance(x, _BY_VALUE):
        return type(x), x
    if isinstance(x, types.FunctionType):
        return x.__code__
    has_parts = isinstance(x, (tuple, types.MethodType, *CONTAINERS)) or (
        hasattr(x, "__dict__") and not isinstance(x, Tensor | type | types.ModuleType)
    )
    return (type(x), slot.owner) if has_parts and not isinstance(x, Opaque) else id(x)


def reshaped(start: Footprint, end: Footprint) -> str | None:
    """The name of something that has changed in more than its value."""
    for path in start.changes(end):
        old, new = start.slots.get(path), end.slots.get(path)
        is_hidden = path in start.hidden | end.hidden or start.is_reordered(end, path)
        if _form(old) != _form(new) or is_hidden:
            return (old or end.slots[path]).name
    return None


def _is_equal(a: Any, b: Any) -> bool:
    is_plain = kind_of(a) and not isinstance(a, Number) and not isinstance(b, Number)
    return a is b or bool(is_plain and repr(a) == repr(b))


class State:
    def __init__(self) -> None:
        self.carried: set[Path] = set()
        self.counters: dict[Path, int] = {}  # how much each grows in a round
        self._tried: set[tuple[Path, int]] = set()  # such guesses
        self.saved: dict[int, tuple[Tensor, Tensor]] = {}  # those written in place, as they were
        self._given: dict[Any, Path] = {}  # by their memory
        self._written: set[Path] = set()
        self._handed_on: set[Path] = set()
        self._shared: set[Path] = set()
        self._kept: set[Any] = set()  # the memory of outputs and carried tensors
        self._unbounded = ""

    @property
    def lessons(self) -> Any:
        return (
            len(self.carried),
            len(self._tried),
            sum(not time_axes(x) for x, _ in self.saved.values()),
        )

    def forget(self, case: Case, slots: dict[Path, Slot], for_good: bool = False) -> None:
        """Replaces by unknowns what may differ between the rounds of this case, or after them."""
        self.carried |= self.counters.keys() if for_good else set()
        for path, slot in slots.items():
            x = slot.value
            if path in self.carried and isinstance(x, Tensor):
                slot.put(unknown := case.carry(path, x.shape, x.dtype))
                self._given[memory(unknown)] = path
            elif path in self.carried and (kind := kind_of(x)):
                slot.put(Number(case, kind, "tensor", case.carry(path, (), DTYPES[kind])))
            elif path in self.counters and kind_of(x) is int:
                slot.put(x + (case.t - case.phase) * self.counters[path])
            elif id(x) in self.saved:
                x.copy_(case.carry(path, x.shape, x.dtype) if case.phase else self.saved[id(x)][1])

    def will_write(self, place: Any, start: Footprint) -> None:
        if place in self._given:
            self._written.add(self._given[place])
            return
        for x in (slot.value for slot in start.slots.values()):
            if isinstance(x, Tensor) and memory(x) is place and id(x) not in self.saved:
                self.saved[id(x)] = x, x.clone()

    def undo_timed_writes(self) -> bool:
        """Returns whether there were any. An index that is yet to be a counter makes such."""
        timed = [self.saved.pop(key) for key, (x, _) in [*self.saved.items()] if time_axes(x)]
        for x, before in timed:
            x.copy_(before)
        return bool(timed)

    def note_end(
        self, case: Case, end: Footprint, others: Iterable[Any], viewed: Callable[[Any], Any]
    ) -> None:
        """`others` has the memory of what else outlives the round."""
        values = {path: slot.value for path, slot in end.slots.items() if is_value(slot.value)}
        case.ends = {at: x.clone() if id(x) in self.saved else x for at, x in values.items()}
        places = {at: viewed(memory(x)) for at, x in values.items() if isinstance(x, Tensor)}
        uses = Counter([*places.values(), *(others := [*map(viewed, others)])])
        self._shared |= {path for path, place in places.items() if uses[place] > 1}
        self._handed_on |= {self._given[x] for x in places.values() if x in self._given}
        self._kept |= {
            *others,
            *(x for at, x in places.items() if id(values[at]) not in self.saved),
        }

    def guess_counters(self, start: Footprint, end: Footprint) -> None:
        """Within a single round any guess is right, and it makes an index of a plain number."""
        for path in start.changes(end):
            old, new = (x.slots[path].value if path in x.slots else None for x in (start, end))
            step = new - old if type(old) is type(new) is int else 0
            if 0 < abs(step) < _LARGEST_STEP and start.slots[path].writer:
                self._count(path, step)

    def _count(self, path: Path, step: int) -> None:
        self.counters[path] = step
        self._tried.add((path, step))

    def learn(self, case: Case, start: Footprint, end: Footprint) -> None:
        """From a case that is to stand for many rounds, and has left everything in its form."""
        for path in self.carried & case.ends.keys():
            old = start.slots[path].value
            is_free = kind_of(old) is int and not case.is_bounded(old)
            if is_free and factor(case.ends[path], old) > 1:
                self._unbounded = start.slots[path].name
        for path in ({*start.changes(end), *self.counters} - self.carried) & case.ends.keys():
            old, new = start.slots[path].value, end.slots[path].value
            is_counter = path in self.counters and kind_of(old) is int
            gain = affine(new - old, may_ask=False) if kind_of(old) is int else None
            if repr(gain) == repr((0, self.counters[path])) if is_counter else _is_equal(old, new):
                continue
            step = gain and gain[0] * case.low + gain[1]
            tried = [guess for own, guess in self._tried if own == path]
            is_new = isinstance(step, int) and abs(step) < _LARGEST_STEP and step not in tried
            if step is not None and is_new and len(tried) < _GUESSES:
                self._count(path, step)
            else:
                self.carried.add(path)

    def settle(self, cases: Sequence[Case], slots: dict[Path, Slot]) -> None:
        """After the cases of a single round: what they agree on is known, and the rest carried."""
        self.carried = set()
        for path, slot in slots.items():
            if path in cases[-1].ends and id(slot.value) not in self.saved:
                first, *rest = (_plain(case, case.ends.get(path)) for case in cases)
                varies = isinstance(first, Number) or cases[-1].trace.varies(first)
                if varies or not all(_is_equal(first, each) for each in rest):
                    self.carried.add(path)
                elif first is not slot.value:
                    slot.put(first)

    def next_value(self, case: Case, path: Path, wanted: Any) -> Tensor | None:
        if (value := case.ends.get(path)) is None:
            return None
        y = self.saved[id(value)][1] if id(value) in self.saved else case.as_tensor(value)
        return y if form(y) == wanted else None

    def refusal(self) -> Refusal | None:
        """An unknown shares no memory, so a write to one would not reach the tensor's aliases."""
        risky = self._written and (self._written | self._handed_on) & self._shared
        if risky or any(memory(x) in self._kept for x, _ in self.saved.values()):
            return also_kept()
        if self._unbounded:
            return unsupported(
                f"multiplies the integer `{self._unbounded}` in a loop, which could pass 64 bits",
                "make it a float, or bound it with `min` or `%`",
            )
        return None

    def shared(self) -> set[Any]:
        """The memory of the unknowns that stand for a tensor that is also kept elsewhere."""
        return {place for place, path in self._given.items() if path in self._shared}


def _plain(case: Case, value: Any) -> Any:
    is_known_now = isinstance(value, Number) and value.is_positional and not value.reads_length
    return value.at(case.low) if is_known_now else value
