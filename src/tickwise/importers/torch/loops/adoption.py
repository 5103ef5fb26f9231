"""Follows a plain list that stands for a whole sequence, until a variable holds it.

A comprehension builds its list where nothing can reach it. It has too few entries, so no code may
look into it before it is replaced or joined.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tickwise.importers.torch.blame import is_users, users_frames
from tickwise.importers.torch.loops import variables


class Adoption:
    def __init__(self, replacement: Callable[[Any], Any]) -> None:
        """`replacement` gives None for any other value."""
        self._replacement = replacement
        self._traced: dict[FrameType, Any] = {}
        self._before: Any = None
        self.is_waiting = self.was_sliced = False

    def look(self, frame: FrameType) -> None:
        for name, value in [*frame.f_locals.items()]:
            if type(value) in (list, tuple) and (new := self._replacement(value)) is not None:
                variables.assign(frame, name, new)

    def start(self) -> None:
        if not self.is_waiting:
            self.is_waiting, self._before = True, sys.gettrace()
            for frame in users_frames():
                self._follow(frame)
            sys.settrace(self._on_call)

    def stop(self) -> None:
        if self.is_waiting:
            sys.settrace(self._before)
            for frame, (function, of_opcodes) in self._traced.items():
                frame.f_trace, frame.f_trace_opcodes = function, of_opcodes
            self.is_waiting, self.was_sliced, self._traced = False, False, {}

    def _follow(self, frame: FrameType) -> None:
        self._traced[frame] = frame.f_trace, frame.f_trace_opcodes
        frame.f_trace, frame.f_trace_opcodes = self._on_step, True

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if not is_users(frame.f_code.co_filename) or frame.f_back not in self._traced:
            return None
        self._follow(frame)
        return self._on_step

    def _on_step(self, frame: FrameType, event: str, _: Any) -> Any:
        if self.is_waiting:
            self.look(frame)
        if self.is_waiting and event == "opcode":
            self.was_sliced |= variables.instruction(frame).endswith("_SLICE")
        return frame.f_trace
