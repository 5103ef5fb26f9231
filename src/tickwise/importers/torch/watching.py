"""Watches a trace as it grows: what the model's Python decides, and what freezes the length."""

import contextlib
import math
import sys
import traceback
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.overrides import TorchFunctionMode

from tickwise.importers.torch.answers import Answers
from tickwise.importers.torch.blame import is_users, running_at, users_frames
from tickwise.importers.torch.rehearsal import Caches
from tickwise.torch_private import expression, guards_of_tensor, place_of_guard

_FEW_FRAMES = 8  # fixing a size to no more than this may only mean that the example is short
_LONG = 1 << 24
_STAND_INS = tuple(str(Path(__file__).with_name(name)) for name in ("pinning.py", "scalars.py"))
_CONVERSIONS = {
    torch.SymBool: ("__bool__", "__int__"),
    torch.SymInt: ("__int__", "__index__"),
    torch.SymFloat: ("__bool__", "__float__"),
}


class Pinned(Exception):
    """The trace can only be right for the example's length. One that went on could take hours."""

    def __init__(self, frames: Sequence[FrameType], block: float) -> None:
        self.place = _place(frames)
        self.namespace = frames[0].f_globals if frames else None
        self.block = block  # in a loop over blocks of frames: the share of the input in one


def _place(frames: Sequence[FrameType]) -> Sequence[traceback.FrameSummary]:
    return traceback.extract_stack(frames[0], limit=1) if frames else ()


def grows(size: Any) -> bool:
    """Whether a SymPy size follows the length, unlike a remainder or a constant in disguise."""
    late = size.subs(dict.fromkeys(size.free_symbols, _LONG))
    return bool(late.is_number and abs(late) > _LONG**0.5)


class Watch(TorchFunctionMode):
    def __init__(
        self, answers: Answers, caches: Caches, most_calls: float, shadowed: Container[int]
    ) -> None:
        """`shadowed` has the ids of the namespaces whose builtins keep sizes symbolic."""
        super().__init__()
        self.shadowed = shadowed
        self.answers, self.caches, self.most_calls = answers, caches, most_calls
        self.calls = self._read = 0
        self.guards: Sequence[Any] = ()
        self.sizes: dict[Any, int] = {}  # each symbol's value in the example
        self.places: dict[Any, Sequence[traceback.FrameSummary]] = {}  # of conditions
        self.branches: list[Any] = []  # the conditions that the model's own Python relied on
        self.sets_the_seed = False
        self.path: list[Hashable] = []
        self.pinned: Pinned | None = None  # kept, since the model may catch it

    def start(self, inputs: Sequence[torch.Tensor], example: Sequence[torch.Tensor]) -> None:
        for x, actual in zip(inputs, example, strict=True):
            if (guards := guards_of_tensor(x)) is not None:
                self.guards = guards
            pairs = zip(x.shape, actual.shape, strict=True)
            self.sizes |= {expression(a): b for a, b in pairs if isinstance(a, torch.SymInt)}

    def stop(self, block: float = 0) -> Pinned:
        self.pinned = self.pinned or Pinned(users_frames(), block)
        return self.pinned

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.calls += 1
        if self.calls > self.most_calls:
            raise self.stop()
        frames = users_frames()
        self.caches.remember((f.f_globals for f in frames), is_users)  # before they store a result
        if frames and self.path[-1:] != [place := running_at(frames[0])]:
            self.path.append(place)
        self._read_guards(in_call=False)
        result = func(*args, **(kwargs or {}))
        self._read_guards(in_call=True)
        return result

    def _read_guards(self, in_call: bool) -> None:
        for guard in self.guards[self._read :]:
            self._read += 1
            condition = guard.expr
            place = _place(users_frames()) if in_call else [place_of_guard(guard)]
            self.places.setdefault(condition, place)
            is_fixed = in_call and condition.is_Equality and condition.rhs.is_Integer
            is_fixed = is_fixed and condition.rhs > _FEW_FRAMES and grows(condition.lhs)
            if is_fixed and self.most_calls == math.inf:  # nothing else would stop a loop
                raise self.stop()

    @contextlib.contextmanager
    def seeing_branches(self) -> Iterator[None]:
        """Guards alone do not show them all: torch assumes that no size is 1, and asks nothing."""
        with contextlib.ExitStack() as patches:
            for kind, names in _CONVERSIONS.items():
                for name in names:
                    watched = self._watched(getattr(kind, name))
                    patches.enter_context(mock.patch.object(kind, name, watched))
            yield

    @contextlib.contextmanager
    def seeing_seeds(self) -> Iterator[None]:
        def note(*_: Any) -> None:
            self.sets_the_seed |= is_users(sys._getframe(1).f_code.co_filename)

        with mock.patch("torch.manual_seed", note), mock.patch("torch.random.manual_seed", note):
            yield

    def _watched(self, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def converted(symbolic: Any) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            files = (f.f_code.co_filename for f in frames if f.f_globals is not vars(torch))
            caller, value = next(files, "<"), expression(symbolic)
            if not (is_users(caller) or caller in _STAND_INS) or not value.free_symbols:
                return convert(symbolic)
            is_truth = convert.__name__ == "__bool__" or isinstance(symbolic, torch.SymBool)
            if not value.free_symbols <= self.sizes.keys():
                return self.answers.next() if convert.__name__ == "__bool__" else convert(symbolic)
            users = users_frames()
            can_shadow = any(id(frame.f_globals) not in self.shadowed for frame in users[:1])
            if not is_truth and (can_shadow or grows(value)):
                raise self.stop()
            before, result = len(self.guards), convert(symbolic)
            if isinstance(symbolic, torch.SymBool):
                held = value if result else sympy.Not(value)
            else:
                held = sympy.Ne(value, 0) if is_truth and result else sympy.Eq(value, +result)
            self.branches.append(held)
            self.path.append(result)
            place = _place(users)
            self.places |= dict.fromkeys((held, *(g.expr for g in self.guards[before:])), place)
            return result

        return converted
