"""One run of a loop's body, which stands for all the rounds that give the same answers."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tickwise.errors import Blocker, unsupported
from tickwise.importers.torch.blame import running_at, users_frames
from tickwise.importers.torch.loops import ops
from tickwise.importers.torch.loops.numbers import (
    COMPARISONS,
    DTYPES,
    Number,
    affine,
    kind_of,
    period,
)
from tickwise.importers.torch.loops.sizes import form
from tickwise.importers.torch.reach import Path
from tickwise.torch_private import is_known

if TYPE_CHECKING:
    from tickwise.importers.torch.loops.tracing import LoopTrace

_MOST_TRIED = 32  # rounds, each a case of its own, to learn a number that must be plain
_MOST_VALUES, _LONGEST_PERIOD = 16, 4096  # likewise, of one that repeats, such as `t % 3`


@dataclass
class Rounds:
    """What the cases of one loop share."""

    count: Any
    device: torch.device
    carries: dict[tuple[Hashable, Any], int] = field(default_factory=dict)  # by key and form
    depths: dict[Hashable, int] = field(default_factory=dict)  # how far back an output is read
    needs: dict[str, tuple[Any, str]] = field(default_factory=dict)  # a slack, and what it means

    def require(self, slack: Any, need: str) -> None:
        if not is_known(slack >= 0):
            self.needs[str(slack)] = slack, need


@dataclass(frozen=True)
class Line:
    """The key of a carry that holds the last values of an output, the latest first."""

    output: Hashable
    depth: int


@dataclass(eq=False)
class Case:
    """It holds from round `low` to `high`, if there is one, where each of its facts is as noted."""

    trace: LoopTrace
    rounds: Rounds
    serial: int
    phase: int  # the first round that its siblings cover
    high: int | None
    script: tuple[bool, ...]  # for each open question, whether to give the second answer
    asked: int = 0
    facts: dict[str, tuple[Number, bool]] = field(default_factory=dict)
    ends: dict[Path, Any] = field(default_factory=dict)  # the tensors and numbers that it leaves
    outputs: dict[Hashable, Tensor] = field(default_factory=dict)
    blocker: Blocker | None = None  # which only counts if this run is kept
    _given: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.low = self.phase
        self.t: Any = Number(self, int, "round")

    @property
    def round(self) -> Tensor:
        return self._leaf(ops.ROUND, (), torch.int64)

    def _leaf(self, carry: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if carry not in self._given:
            own = self.rounds
            self._given[carry] = ops.given(own.count, self.serial, carry, shape, dtype, own.device)
            self.trace.note_varying(self._given[carry])
        return self._given[carry]

    def carry(self, key: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        carries = self.rounds.carries
        number = carries.setdefault((key, (tuple(map(str, shape)), dtype)), len(carries))
        return self._leaf(number, shape, dtype)

    def item(self, sequence: Tensor) -> Tensor:
        self.trace.note_varying(found := ops.item_of(sequence, self.serial))
        return found  # type: ignore[no-any-return]

    def earlier(self, output: Hashable, like: Tensor, lag: int) -> Tensor:
        depth = self.rounds.depths[output] = max(self.rounds.depths.get(output, 0), lag)
        return self.carry(Line(output, depth), (depth, *like.shape), like.dtype)[lag - 1]

    def next_line(self, line: Line, wanted: Any) -> Tensor | None:
        latest = self.outputs.get(line.output)
        if latest is None or form(latest := latest[None])[0][1:] != wanted[0][1:]:
            return None
        if line.depth == 1:
            return latest
        return torch.cat([latest, self.earlier_line(line, latest)[:-1]])

    def earlier_line(self, line: Line, latest: Tensor) -> Tensor:
        return self.carry(line, (line.depth, *latest.shape[1:]), latest.dtype)

    def as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Number):
            return value.tensor()
        return torch.full((), value, dtype=DTYPES[kind_of(value) or int], device=self.rounds.device)

    def condition(self, rounds: Tensor | None = None) -> Tensor:
        """Whether it is the case in its own round, or else in each of these."""
        t = self.round if rounds is None else rounds
        tests = [t == self.low] if self.low == self.high else [t >= self.low]
        tests += [] if self.high in (None, self.low) else [t <= self.high]
        tests += [
            x.tensor(rounds) if is_so else ~x.tensor(rounds) for x, is_so in self.facts.values()
        ]
        return functools.reduce(torch.logical_and, tests)

    def may_hold(self, t: int) -> bool:
        facts = ((x, is_so) for x, is_so in self.facts.values() if _is_plain(x))
        is_inside = self.low <= t and (self.high is None or t <= self.high)
        return is_inside and all(x.at(t) == is_so for x, is_so in facts)

    def is_bounded(self, n: Number) -> bool:
        """Whether it only holds where something that is computed from `n` is below a limit."""
        orders = ((x, is_so) for x, is_so in self.facts.values() if x.op in COMPARISONS[:4])
        lesser = (x.operands[(x.op in ("lt", "le")) != is_so] for x, is_so in orders)
        return any(repr(n) in repr(x) for x in lesser)

    def only_value(self, n: Any) -> Any:
        """The plain number, if it is one of few; each of these then gets a case. Else None."""
        if not isinstance(n, Number):
            return n
        match affine(n):
            case (0, int(value)):
                return value
        match period(n):
            case (rounds, 0) if self.high != self.low and rounds <= _LONGEST_PERIOD:
                *values, last = dict.fromkeys(n.at(self.low + t) for t in range(rounds))
                if len(values) < _MOST_VALUES:
                    return next((x for x in values if n == x), last)
        if self.high is None or self.high - self.low > _MOST_TRIED or not _is_plain(n):
            return None
        while not self._is_before(self.low + 1):
            pass
        return n.at(self.low)

    def decide(self, question: Number) -> bool:
        if self.trace.case is not self:
            raise self.trace.stop(
                unsupported(
                    "decides on a number that a loop over time left behind",
                    "collect it in every round, and use `torch.where`",
                )
            )
        if question.op in COMPARISONS:
            line = affine(question.apply("sub", *question.operands))
            if line is not None and (line[0] or isinstance(line[1], int)):
                return self._compare(question.op, *line)
        if not _is_plain(question):
            return self._unless_forced(question)
        usual: bool = question.at(self.low)
        return usual if self.low == self.high else self._fact(repr(question), question, usual)

    def _unless_forced(self, question: Number) -> bool:
        """An answer after which the model raises needs no case."""
        calls = tuple(map(running_at, users_frames()))
        place = calls, self.low, self.high, tuple(is_so for _, is_so in self.facts.values())
        if place in self.trace.forced:
            return self.trace.forced[place]
        answer = self._fact(repr(question), question, False)
        self.trace.latest = place, answer
        return answer

    def _compare(self, op: str, a: int, b: Any) -> bool:
        """`a * t + b` with 0."""
        if op in ("eq", "ne"):
            return (self._compare("le", a, b) and self._compare("ge", a, b)) == (op == "eq")
        return self._is_negative(a, b - (op in ("le", "gt"))) == (op in ("lt", "le"))

    def _is_negative(self, a: int, b: Any) -> bool:
        if a < 0:
            return not self._is_negative(-a, -b - 1)
        if isinstance(b, int):
            return self._is_before(-(b // a)) if a else b < 0
        own = self.rounds
        if is_known(a * (own.count - 1) + b < 0) or is_known(a * self.low + b >= 0):
            return not is_known(a * self.low + b >= 0)
        inside = self.item(ops.rounds_before(-b, a, own.count, own.device))
        return self._fact(f"{a} t + {b} < 0", Number(self, bool, "tensor", inside), True)

    def _is_before(self, end: int) -> bool:
        if end <= self.low or (self.high is not None and self.high < end):
            return self.low < end
        if self._is_second_answer():
            self.low = end
        else:
            self.high = end - 1
        return self.low < end

    def _fact(self, key: str, question: Number, usual: bool) -> bool:
        if key not in self.facts:
            self.facts[key] = question, usual != self._is_second_answer()
        return self.facts[key][1]

    def _is_second_answer(self) -> bool:
        self.asked += 1
        if self.asked > len(self.script) + _MOST_TRIED:
            raise self.trace.stop(too_many_cases())
        return self.asked <= len(self.script) and self.script[self.asked - 1]

    def siblings(self) -> list[tuple[bool, ...]]:
        """The scripts that differ from this one's answers first in a question that it opened."""
        return [
            (*self.script, *[False] * extra, True) for extra in range(self.asked - len(self.script))
        ]


def _is_plain(n: Number) -> bool:
    return n.is_positional and not n.reads_length


def too_many_cases() -> Any:
    return unsupported(
        "can take too many paths through one round of a loop",
        "use `torch.where` instead of `if` and `while`, and pad instead of slicing less at first",
    )
