"""What one stream needs to run alone. A fork takes over the seat of a stream that is gone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from tickwise.ir import FLOAT
from tickwise.runtime import ports
from tickwise.runtime.interface import Interface
from tickwise.runtime.routes import Routes
from tickwise.targets.engine import States
from tickwise.targets.locks import new_lock


class Seat:
    """Its state holds nothing until `start` or `copy_from`."""

    def __init__(
        self,
        interface: Interface,
        fixed: Sequence[Any],
        threads: int = 1,
        states: States | None = None,
    ) -> None:
        self.interface, self.threads, self.fixed = interface, threads, interface.fixed_inputs(fixed)
        self.states = states or interface.engine.states("stream")
        self.worker, self.handle = self.states.worker(threads), self.states.acquire()
        self.routes, self.lock = Routes(interface, self.worker), new_lock()
        self._adjust = self.worker.adjuster(self.handle, self.fixed)
        self._controls = self.fixed[: len(interface.controls)]
        # The shapes of float32 arrays that need no other check.
        self._plain = [x.shape if x.dtype is FLOAT else None for x in self._controls]

    @property
    def received(self) -> int:
        return self.states.received(self.handle)

    def start(self) -> None:
        self.worker.start(self.handle, self.fixed)

    def copy_from(self, other: Seat) -> None:
        other.states.copy(other.handle, self.states, self.handle)
        for own, value in zip(self.fixed, other.fixed, strict=True):
            own[...] = value

    def set(self, given: Sequence[Any]) -> None:
        values = [x if type(x) is ndarray else ports.plain_view(x) for x in given]
        shapes = [x.shape if x is not None and x.dtype is FLOAT else "other" for x in values]
        if shapes != self._plain:
            values = self.interface.checked_copies(self.interface.controls, given)
        with self.lock:
            self.states.received(self.handle)  # refuses in the middle of a long call
            try:
                for at, value in enumerate(values):
                    self._controls[at][...] = value
            finally:
                self._adjust()
