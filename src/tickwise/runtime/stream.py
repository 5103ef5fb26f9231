"""One live stream."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tickwise.ir import FLOAT
from tickwise.ir.model import leaves
from tickwise.runtime import ports, snapshots
from tickwise.runtime.interface import Interface
from tickwise.runtime.routes import Route, filled, fits, matching
from tickwise.runtime.seat import Seat

_NO_ROUTE = (None,) * 5
_MOST_SPARE_SEATS = 32


class Stream:
    """Takes input chunk by chunk, and returns each output frame as soon as it is final.

    Made by `Program.stream`. Calls from several threads take turns.
    """

    def __init__(
        self, seat: Seat, flavour: ports.Flavour, spare: deque[Seat] | None = None
    ) -> None:
        self._seat, self._flavour, self._spare = seat, flavour, spare
        self._interface, self._states, self._worker = seat.interface, seat.states, seat.worker
        self._handle, self._routes, self._lock = seat.handle, seat.routes, seat.lock
        self._latest: tuple[Any, ...] = _NO_ROUTE  # of the latest push, if that was plain NumPy

    @classmethod
    def _started(cls, seat: Seat) -> Stream:
        seat.start()
        return cls(seat, seat.interface.flavour)

    def __del__(self) -> None:
        if self._spare is not None:
            self._spare.append(self._seat)

    def push(self, *chunks: Any, out: Any = None) -> Any:
        """Feed one chunk, of any length, for each streamed input; get the frames now final.

        With `out`, they are written to the start of that array (one for each output), and the
        part that was filled is returned.

        >>> stream = tw.compile(torch.nn.AvgPool1d(2), torch.zeros(1, 8)).stream()
        >>> stream.push(torch.tensor([[1.0, 3.0, 5.0]])), stream.push(torch.tensor([[7.0]]))
        (tensor([[2.]]), tensor([[6.]]))
        """
        # Each line up to the first return is timed: `with` alone would cost a tenth of the call.
        lock = self._lock
        lock.acquire()
        try:
            shape, source, run, results, largest = self._latest
            if len(chunks) != 1:
                is_ready = type(source) is list and filled(source, chunks)
            elif (
                is_ready := type(x := chunks[0]) is ndarray
                and x.dtype is FLOAT
                and x.shape == shape
            ):
                source[...] = x
            if is_ready and (out is None or fits(out, largest)) and (frames := run()) >= 0:
                if out is None:
                    return results[frames].copy()
                if results[frames].size == out.size:
                    out[...] = results[frames]
                    return out
                return ports.fill_out(self._interface.model.outputs[0], out, results[frames])
            result = self._push_known_shapes(chunks, out)
            return self._push(chunks, out) if result is None else result
        finally:
            lock.release()

    def _push(self, chunks: Sequence[Any], out: Any) -> Any:
        interface = self._interface
        inputs, units = interface.chunks(chunks)
        received = self._states.received(self._handle)
        interface.check_limit(received + units)
        targets = None if out is None else self._checked_targets(out, received, units)
        if self._worker.is_long((self._handle,), units):
            return self._push_undoably(chunks[0], inputs, units, targets)
        route = self._routes.add(tuple(chunks[0].shape), units)
        self._note(chunks[0], route)
        if route is None:
            handles = np.array([self._handle], np.uint64)
            outputs = self._worker.advance(handles, inputs, np.array([units], np.int64))[0]
            results = interface.laid_out(outputs)
        else:
            route.shortcut.handles[0] = self._handle
            for source, x, port in zip(route.sources, inputs, interface.streamed, strict=True):
                source[...] = ports.move_axis(x, 0, port.time_axis or 0)
            route.run()
            pairs = zip(route.results, route.shortcut.frames[0].tolist(), strict=True)
            results = [views[n] if targets else views[n].copy() for views, n in pairs]
        return self._delivered(results, targets)

    def _push_undoably(
        self, chunk: Any, inputs: Sequence[Any], units: int, targets: Sequence[Any] | None
    ) -> Any:
        """Ctrl-C stops it, and the stream is then as before."""
        handles, counts = np.array([self._handle], np.uint64), np.array([units], np.int64)
        self._forget_routes()  # they would let a signal handler push meanwhile
        undo, flavour = self._worker.checkpoint(handles, counts), self._flavour
        try:
            self._flavour = ports.flavour_of(chunk)
            outputs = self._worker.advance(handles, inputs, counts, True)[0]
            return self._delivered(self._interface.laid_out(outputs), targets)
        except BaseException:
            self._flavour = flavour
            undo()
            raise

    def _delivered(self, results: Sequence[Any], targets: Sequence[Any] | None) -> Any:
        interface = self._interface
        if targets is None:
            return interface.packed([ports.as_flavour(y, self._flavour) for y in results])
        triples = zip(interface.model.outputs, targets, results, strict=True)
        return interface.packed([ports.fill_out(*triple) for triple in triples])

    def _push_known_shapes(self, chunks: Sequence[Any], out: Any) -> Any:
        """The short way for float32 chunks of shapes seen before; else None."""
        route = self._routes.get(getattr(chunks[0], "shape", ())) if chunks else None
        if route is None:
            return None
        if not filled(route.sources, [*map(ports.plain_view, chunks)]):
            return None
        pack, port = self._interface.model.pack, self._interface.model.outputs[0]
        if out is not None and not (
            self._interface.gives_one_array and fits(out, route.largest_result)
        ):
            return None
        if (frames := route.run()) < 0:
            return None
        self._note(chunks[0], route)
        if out is not None:
            return ports.fill_out(port, out, route.results[0][frames])
        if pack is None:
            result = route.results[0][frames].copy()
            return result if self._flavour is None else ports.as_tensor(result)
        pairs = zip(route.results, route.shortcut.frames[0].tolist(), strict=True)
        results = [views[n].copy() for views, n in pairs]
        return pack(results if self._flavour is None else [*map(ports.as_tensor, results)])

    def _note(self, chunk: Any, route: Route | None) -> None:
        self._flavour, self._latest = ports.flavour_of(chunk), _NO_ROUTE
        if route is not None and self._flavour is None and self._interface.gives_one_array:
            self._latest = (
                *matching(route.sources),
                route.run,
                route.results[0],
                route.largest_result,
            )

    def _forget_routes(self) -> None:
        self._routes.clear()
        self._latest = _NO_ROUTE

    def _restart(self) -> None:
        self._seat.start()
        if self._worker.starts_slowly:
            self._forget_routes()

    def _checked_targets(self, out: Any, received: int, units: int) -> Sequence[Any]:
        outputs, emitted = self._interface.model.outputs, self._interface.machine.emitted
        targets = leaves(out) or [out]
        ports.check_count("`out` array", outputs, targets)
        for port, target, before, after in zip(
            outputs, targets, emitted(received), emitted(received + units), strict=True
        ):
            ports.check_out(port, target, after - before)
        return targets

    def flush(self) -> Any:
        """End the input and return the remaining frames. The stream is then fresh again."""
        with self._lock:
            total = self._states.received(self._handle)
            return self._interface.ended(
                self._worker, self._handle, total, self._flavour, self._restart
            )

    def reset(self) -> None:
        """Forget all input so far. The fixed inputs stay."""
        with self._lock:
            self._restart()

    def set(self, *fixed: Any) -> None:
        """New values of the fixed inputs, for the frames that are computed from now on.

        What was computed before stays. `flush`, `reset` and snapshots keep the new values.
        """
        self._seat.set(fixed)

    def fork(self) -> Stream:
        """An independent copy, for the cost of copying the state.

        >>> stream = tw.compile(torch.nn.AvgPool1d(2), torch.zeros(1, 8)).stream()
        >>> _ = stream.push(torch.tensor([[1.0]]))
        >>> stream.fork().push(torch.tensor([[3.0]])), stream.push(torch.tensor([[5.0]]))
        (tensor([[2.]]), tensor([[3.]]))
        """
        own = self._seat
        if self._spare is None and own.threads == 1:  # a spare team would keep its threads
            self._spare = deque(maxlen=_MOST_SPARE_SEATS)
        try:
            seat = (self._spare or deque()).pop()
        except IndexError:
            seat = Seat(self._interface, own.fixed, own.threads)
        if seat.worker.starts_slowly:
            seat.routes.clear()
        with self._lock:
            seat.copy_from(own)
            return Stream(seat, self._flavour, self._spare)

    def snapshot(self) -> bytes:
        """The state so far, for `Program.resume` or `Pool.resume`. The stream goes on undisturbed.

        >>> program = tw.compile(torch.nn.AvgPool1d(2), torch.zeros(1, 8))
        >>> stream = program.stream()
        >>> _ = stream.push(torch.tensor([[1.0]]))
        >>> program.resume(stream.snapshot()).push(torch.tensor([[3.0]]))
        tensor([[2.]])
        """
        with self._lock:
            state = self._interface.state_form.arrays(
                self._states.read(self._handle), self._seat.fixed
            )
            return snapshots.write(self._interface, state, self._flavour)

    @classmethod
    def _resumed(cls, interface: Interface, snapshot: bytes, threads: int) -> Stream:
        state, flavour = snapshots.read(interface, snapshot)
        held, fixed = interface.state_form.restored(state)
        stream = cls._started(Seat(interface, fixed, threads))
        stream._states.write(stream._handle, held)
        stream._flavour = flavour
        return stream

    def _save(self) -> Any:
        with self._lock:
            return self._states.save(self._handle)

    def _load(self, saved: Any) -> None:
        with self._lock:
            self._states.load(self._handle, saved)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Stream cannot be copied or pickled; use `stream.fork()` or `stream.snapshot()`"
        )
