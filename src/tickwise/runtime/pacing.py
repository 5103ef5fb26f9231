"""Evens out a stream's results, in buffers that are made once."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tickwise.runtime import ports
from tickwise.runtime.interface import Interface
from tickwise.stream.latency import Pace
from tickwise.targets.engine import Shortcut, Worker, room_for


class Stage(Protocol):
    """Reads its input at the start of `sources`, and leaves frames at the start of `results`."""

    most: int  # units in one run
    sources: Sequence[np.ndarray]
    results: Sequence[np.ndarray]

    def run(self, units: int) -> None: ...

    def pushed_by(self, units: int) -> int:
        """The units that the stream gets, if the stage gets these next."""

    def restart(self, prime: int) -> object:
        """For a stream that has just been started. It gets `prime` units of the sources first."""

    def memory(self) -> list[np.ndarray]:
        """All that it keeps between runs."""


class _Queue:
    """The frames of one output that the stream has given and the caller has yet to take."""

    def __init__(self, result: np.ndarray, latency: int, most_held: int) -> None:
        self.frame_bytes = result[0].nbytes
        self.buffer = np.full((most_held + len(result)) * self.frame_bytes, 0, np.uint8)
        self.counts = np.zeros(2, np.int64)  # bytes: in the buffer, and of the zeros still due
        self._latency = latency * self.frame_bytes
        self._result = result.reshape(-1).view(np.uint8).data
        self._held, self._counts = self.buffer.data, self.counts.data
        self._zeros = np.full(result.nbytes, 0, np.uint8).data

    def restart(self) -> None:
        self.counts[:] = 0, self._latency

    def exchange(self, given: int, wanted: int) -> None:
        """Takes the frames that are in the result, and puts those that are due in their place."""
        result, held, counts = self._result, self._held, self._counts
        given, wanted = given * self.frame_bytes, wanted * self.frame_bytes
        stop = counts[0] + given
        held[counts[0] : stop] = result[:given]
        if silent := min(counts[1], wanted):
            result[:silent] = self._zeros[:silent]
            counts[1] -= silent
        taken = wanted - silent
        result[silent:wanted] = held[:taken]
        held[: stop - taken] = held[taken:stop]
        counts[0] = stop - taken


class Paced:
    """A stream that gives frames in proportion to those that it takes."""

    def __init__(
        self, interface: Interface, worker: Worker, handle: int, pace: Pace, most: int
    ) -> None:
        machine = interface.machine
        shortcut = worker.shortcut(1, most) or _detour(interface, worker, most)
        shortcut.handles[0] = handle
        self.most, self.sources, self.results = most, shortcut.sources, shortcut.results
        self._shortcut = shortcut  # its call holds only the addresses of its arrays
        self._run, self._step, self._latency = shortcut.run, pace.step, pace.latencies[0]
        self._units, self._frames = shortcut.units.data, shortcut.frames[0].data
        self._queues = [
            (at, pace.per_step[at], _Queue(result, latency, latency + y.rows + max(0, -delay)))
            for at, (y, delay, latency, result) in enumerate(
                zip(
                    machine.outputs,
                    machine.output_delays,
                    pace.latencies,
                    self.results,
                    strict=True,
                )
            )
            if latency or delay or pace.step % machine.timing.tick
        ]
        for buffer in self.results:
            buffer.fill(0)

    def run(self, units: int) -> None:
        self._units[0] = units
        self._run()
        for at, per_step, queue in self._queues:
            queue.exchange(self._frames[at], units // self._step * per_step)

    def pushed_by(self, units: int) -> int:
        return units

    def restart(self, prime: int) -> np.ndarray | None:
        """Returns the last frame that priming gave, unless zeros are to follow it."""
        for *_, queue in self._queues:
            queue.restart()
        last = None
        for done in range(0, prime, self.most):
            self._units[0] = min(self.most, prime - done)
            if (frames := self._run()) and not self._latency:
                last = self.results[0][frames - 1]
        return last

    def memory(self) -> list[np.ndarray]:
        return [array for *_, queue in self._queues for array in (queue.buffer, queue.counts)]


def _detour(interface: Interface, worker: Worker, most: int) -> Shortcut:
    """The same interface, for a back end that has no shortcut."""
    machine, engine = interface.machine, interface.engine
    handles, units = np.zeros(1, np.uint64), np.zeros(1, np.int64)
    frames = np.zeros((1, len(machine.outputs)), np.int64)
    sources, results = (
        [np.empty((n, *x.frame), x.dtype) for n, x in zip(sizes, tensors, strict=True)]
        for sizes, tensors in (
            ([most * rate for rate in machine.input_rates], machine.inputs),
            (room_for(machine, 1, most), machine.outputs),
        )
    )

    def run() -> int:
        pairs = zip(sources, machine.input_rates, strict=True)
        inputs = [engine.convert(x[: units[0] * rate], x.dtype) for x, rate in pairs]
        outputs, frames[...] = worker.advance(handles, inputs, units)
        for result, y in zip(results, outputs, strict=True):
            result[: len(y)] = ports.as_flavour(y, None)
        return int(frames[0, 0])

    return Shortcut(handles, units, sources, run, results, frames)
