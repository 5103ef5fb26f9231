"""Watches a trace as it grows, since one that unrolls a loop over time can take hours."""

import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tickwise.torch_private import expression, guards_of_tensor, place_of_guard

LOOP = re.compile(r"\bfor\b.*\bin\b|\bunbind\(")
_FEW_ROUNDS = 8
_LONG = 1 << 24


class LoopOverTime(Exception):
    def __init__(self, place: traceback.FrameSummary) -> None:
        self.place = place


def grows(size: Any) -> bool:
    """Whether a SymPy size follows the length, unlike a remainder or a constant in disguise."""
    late = size.subs(dict.fromkeys(size.free_symbols, _LONG))
    return bool(late.is_number and late > _LONG**0.5)


def _fixed_count(condition: Any) -> int:
    """The number to which a guard fixes a size that grows with the length, else 0."""
    is_fixed = condition.is_Equality and condition.rhs.is_Integer and grows(condition.lhs)
    return int(condition.rhs) if is_fixed else 0


class Watch(TorchFunctionMode):
    """Counts calls, and finds the user's line behind each guard that fixes a size."""

    def __init__(self, is_users: Callable[[str], bool], most_calls: float) -> None:
        super().__init__()
        self.is_users, self.most_calls = is_users, most_calls
        self.calls = self.seen = 0
        self.guards: Sequence[Any] | None = None
        self.places: dict[Any, list[traceback.FrameSummary]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self.guards is None and args:
            self.guards = guards_of_tensor(args[0])
        self.read_guards(in_call=False)
        self.calls += 1
        if self.calls > self.most_calls:
            raise RuntimeError("the trace grows with the length")
        if func in (torch.unbind, torch.Tensor.unbind) and args:  # itself slow on a long input
            size = args[0].shape[args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)]
            if isinstance(size, torch.SymInt) and grows(expression(size)):
                for place in self.innermost(traceback.extract_stack()):
                    raise LoopOverTime(place)
        result = func(*args, **(kwargs or {}))
        self.read_guards(in_call=True)
        return result

    def innermost(self, stack: Sequence[Any]) -> list[traceback.FrameSummary]:
        """The last frame of the user's code, if there is one."""
        frames = (frame for frame in stack if isinstance(frame, traceback.FrameSummary))
        return [frame for frame in frames if self.is_users(frame.filename)][-1:]

    def read_guards(self, in_call: bool) -> None:
        for guard in (self.guards or ())[self.seen :]:
            self.seen += 1
            if not (count := _fixed_count(guard.expr)):
                continue
            stack = traceback.extract_stack() if in_call else [place_of_guard(guard)]
            for place in self.innermost(stack):
                self.places[guard.expr] = [place]
                if count > _FEW_ROUNDS and LOOP.search(place.line or ""):
                    raise LoopOverTime(place)
