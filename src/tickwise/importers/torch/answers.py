"""Answers for a model that asks, in Python, whether a tensor is true.

The trace cannot know, so every answer is tried. One after which the model raises needs no result.
"""

import dis
import traceback
from dataclasses import dataclass, field
from typing import Any

from tickwise.importers.torch.blame import is_users, running_at, users_frames

_MOST_OPEN = 3  # questions in one trace that may go either way


class TooManyQuestions(Exception):
    pass


@dataclass(frozen=True)
class Question:
    """The same calls, after the same answers. Layers in a loop ask the same question."""

    calls: tuple[Any, ...]
    earlier: tuple[bool, ...]
    stack: traceback.StackSummary = field(compare=False)
    callers: list[int] = field(compare=False)  # the id of each method's object, innermost first


@dataclass
class Answers:
    """Those of one trace. Beyond its `script`, it says no."""

    script: tuple[bool, ...]
    forced: dict[Question, bool]  # the other answer makes the model raise
    given: list[bool] = field(default_factory=list)
    asked: list[Question] = field(default_factory=list)

    @property
    def is_exhausted(self) -> bool:
        return len(self.asked) > _MOST_OPEN

    @property
    def deciding(self) -> Question:
        """The last question that was answered with yes, or else the last."""
        pairs = zip(self.asked, self.given, strict=False)
        return [self.asked[-1], *(question for question, yes in pairs if yes)][-1]

    def next(self) -> bool:
        own = users_frames()
        calls = tuple(map(running_at, own))
        callers = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(own[0])]
        stack = traceback.extract_stack(own[0], limit=1)
        question = Question(calls, tuple(self.given), stack, callers)
        if question in self.forced:
            return self.forced[question]
        self.asked.append(question)
        if self.is_exhausted:
            raise TooManyQuestions
        self.given.append([*self.script[len(self.given) :], False][0])
        return self.given[-1]


def is_own_raise(cause: BaseException | None) -> bool:
    """Whether a `raise` or `assert` of the model's made it, and not a failure to trace."""
    last = cause.__traceback__ if cause else None
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not is_users((code := last.tb_frame.f_code).co_filename):
        return False
    return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
