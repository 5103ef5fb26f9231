"""A stream for an audio callback."""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tickwise.errors import BadInput
from tickwise.ir import FLOAT
from tickwise.ir.model import Port, leaves
from tickwise.runtime import host_rate, ports
from tickwise.runtime.interface import Interface
from tickwise.runtime.pacing import Paced, Stage
from tickwise.runtime.routes import filled, fits, matching
from tickwise.runtime.seat import Seat
from tickwise.stream import latency
from tickwise.targets.engine import as_array

_PIECE_UNITS = 4096  # longer calls are computed in pieces
_PIECE_BYTES = 256 << 10
_MOST_FRAMES = 1 << 24  # of a block, and of priming


class Processor:
    """Returns `ratio` frames for each frame that it gets: `latency` zeros, then a stream's output.

    Made by `Program.processor`. Calls from several threads take turns.

    >>> program = tw.compile(torch.nn.AvgPool1d(3, 1, 1), torch.zeros(1, 8))
    >>> processor = program.processor()
    >>> processor.latency, processor.process(torch.tensor([[3.0, 6.0, 9.0]]))
    (1, tensor([[0., 3., 6.]]))
    """

    _lock: threading.RLock
    _prime: int
    _latency: int
    _delay: int
    _per_step: tuple[int, ...]
    _paced: Paced
    _sources: list[_Frames]
    _results: list[_Frames]
    _has_short_way: bool

    def __init__(
        self,
        interface: Interface,
        fixed: Sequence[Any],
        block: int | None,
        prime: int,
        periods: tuple[int, int] | None,
    ) -> None:
        self._interface: Interface = interface
        machine = interface.machine
        rate, least = machine.input_rates[0], latency.least_step(machine)
        self._step = least if block is None else _units("block", block, rate, least)
        self._prime = _units("prime", prime, rate, 1)
        interface.check_limit(self._prime)
        seat = Seat(interface, fixed)
        self._seat: Seat = seat
        self._lock = seat.lock
        pace = latency.pace(machine, None if periods else self._step, self._prime)
        most = periods[1] if periods else _piece(interface, self._step)
        self._paced = Paced(interface, seat.worker, seat.handle, pace, most)
        self._stage: Stage = self._paced
        self._latency, self._per_step = pace.latencies[0], pace.per_step
        self._delay = lag = latency.lag(machine, self._latency, self._prime)
        if periods:
            self._stage = outer = host_rate.AtHostRate(self._paced, lag, *periods)
            self._latency = outer.delay + (self._latency - lag) * periods[0] // periods[1]
            self._delay, self._per_step = outer.delay, (self._step,)
        stage, outputs = self._stage, interface.model.outputs
        self._sources = [*map(_Frames, interface.streamed, stage.sources)]
        self._results = [*map(_Frames, outputs, stage.results)]
        is_endless = interface.model.limit is None
        self._has_short_way = interface.takes_floats and interface.gives_one_array and is_endless
        self._latest: tuple[Any, ...] = (None,) * 5
        self._rehearse()

    def _rehearse(self) -> None:
        """Touches all the memory and code that a call needs, and then starts afresh."""
        interface, units = self._interface, self._step
        self._seat.worker.touch(self._seat.handle)
        self.reset()
        if self._prime + self._stage.pushed_by(units) <= interface.machine.longest:
            pairs = zip(interface.streamed, interface.machine.input_rates, strict=True)
            silence = [np.full(x.shape(units * n), _silence(x), x.dtype) for x, n in pairs]
            out = self.process(*silence)
            if interface.model.limit is None:
                self.process(*silence, out=out)
                self.process(*silence, out=out)
        self.reset()

    @property
    def latency(self) -> int:
        """The zeros before the first output: the fewest with which it never runs out."""
        return self._latency

    @property
    def delay(self) -> int:
        """The output frames by which the signal is late, which is what a host has to know.

        It is `latency`, unless the processor is primed or the model drops frames.
        """
        return self._delay

    def process(self, *chunks: Any, out: Any = None) -> Any:
        """Feed one chunk for each streamed input, and get `ratio` times as many frames.

        With `out`, they are written to that array (one for each output), which may be the input.
        """
        lock = self._lock  # see `Stream.push`
        lock.acquire()
        try:
            shape, source, run, units, result = self._latest
            if len(chunks) != 1:
                is_ready = type(source) is list and filled(source, chunks)
            elif (
                is_ready := type(x := chunks[0]) is ndarray
                and x.dtype is FLOAT
                and x.shape == shape
            ):
                source[...] = x
            if is_ready and (out is None or fits(out, result.shape)):
                run(units)
                if out is None:
                    return result.copy()
                out[...] = result
                return out
            if out is None and len(chunks) == len(self._sources) + 1:
                return self.process(*chunks[:-1], out=chunks[-1])
            return self._process(chunks, out)
        finally:
            lock.release()

    def _process(self, chunks: Sequence[Any], out: Any) -> Any:
        interface, stage, step = self._interface, self._stage, self._step
        rates, outputs = interface.machine.input_rates, interface.model.outputs
        ports.check_count("chunk", interface.streamed, chunks)
        units = interface.units([*map(ports.check, interface.streamed, chunks)])
        if units % step:
            raise BadInput(
                f"expected a multiple of {step * rates[0]} frames, got {units * rates[0]}; "
                + self._reason_for_step()
            )
        interface.check_limit(self._seat.received + stage.pushed_by(units))
        counts = [units // step * n for n in self._per_step]
        if out is None:
            targets = [np.empty(y.shape(n), y.dtype) for y, n in zip(outputs, counts, strict=True)]
        else:
            ports.check_count("`out` array", outputs, targets := leaves(out) or [out])
            for port, target, count in zip(outputs, targets, counts, strict=True):
                ports.check_out(port, target, count)
        arrays = [as_array(x) for x in chunks]
        with self._undone_on_error(units):
            for done in range(0, units, stage.most):
                stop = min(units, done + stage.most)
                for source, x, rate in zip(self._sources, arrays, rates, strict=True):
                    part = source.part(x, done * rate, stop * rate)
                    source.first((stop - done) * rate)[...] = part
                stage.run(stop - done)
                for result, y, n in zip(self._results, targets, self._per_step, strict=True):
                    first, last = done * n // step, stop * n // step
                    ports.fill_out(
                        result.port, result.part(y, first, last), result.first(last - first)
                    )
        if self._has_short_way and units <= stage.most:
            views = [x.first(units * n) for x, n in zip(self._sources, rates, strict=True)]
            self._latest = *matching(views), stage.run, units, self._results[0].first(counts[0])
        if out is None:
            flavour = ports.flavour_of(chunks[0])
            return interface.packed([ports.as_flavour(y, flavour) for y in targets])
        written = zip(self._results, targets, counts, strict=True)
        return interface.packed([result.part(y, 0, n) for result, y, n in written])

    def _reason_for_step(self) -> str:
        if self._step == latency.least_step(self._interface.machine):
            return "other lengths stand for no whole number of output frames"
        return "make the processor with block=None to let it take any length"

    @contextlib.contextmanager
    def _undone_on_error(self, units: int) -> Iterator[None]:
        """Ctrl-C may come between the pieces of a long call."""
        seat = self._seat
        if not seat.worker.is_long((seat.handle,), units):
            yield
            return
        state, kept = seat.states.save(seat.handle), [x.copy() for x in self._stage.memory()]
        try:
            yield
        except BaseException:
            seat.states.load(seat.handle, state)
            for array, before in zip(self._stage.memory(), kept, strict=True):
                array[...] = before
            raise

    def set(self, *fixed: Any) -> None:
        """New values of the fixed inputs, as in `Stream.set`."""
        self._seat.set(fixed)

    def reset(self) -> None:
        """Forget all input so far, and prime again. The fixed inputs stay."""
        with self._lock:
            self._seat.start()
            for port, source in zip(self._interface.streamed, self._paced.sources, strict=True):
                source.fill(_silence(port))
            self._stage.restart(self._prime)

    def __reduce__(self) -> Any:
        raise TypeError("a Processor cannot be copied or pickled; make another")


class _Frames:
    """A stage's buffer, laid out like the caller's arrays."""

    def __init__(self, port: Port, buffer: ndarray) -> None:
        self.port, self._axis = port, port.time_axis or 0
        self._view, self._before = np.moveaxis(buffer, 0, self._axis), (slice(None),) * self._axis

    def first(self, frames: int) -> Any:
        return self.part(self._view, 0, frames)

    def part(self, array: Any, first: int, stop: int) -> Any:
        if stop - first == array.shape[self._axis]:
            return array
        return array[(*self._before, slice(first, stop))]


def _silence(port: Port) -> int:
    return 0 if port.index_range is None or 0 in port.index_range else port.index_range.start


def _units(name: str, given: Any, rate: int, multiple: int) -> int:
    if not (isinstance(given, numbers.Integral) and 0 <= (frames := int(given)) <= _MOST_FRAMES):
        raise BadInput(
            f"{name}: expected an int of 0 to {_MOST_FRAMES:,} frames, got {given!r:.40}"
        )
    if frames % (rate * multiple):
        raise BadInput(
            f"{name}: expected a multiple of {rate * multiple} frames, got {frames}; "
            "other lengths stand for no whole number of frames of every input and output"
        )
    return frames // rate


def _piece(interface: Interface, step: int) -> int:
    machine = interface.machine
    widest = max(x.nbytes for x in (*machine.inputs, *machine.outputs))
    units = min(_PIECE_UNITS, _PIECE_BYTES * machine.timing.tick // widest)
    return max(1, units // step) * step
