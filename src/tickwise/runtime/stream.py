"""One live stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tickwise.ir import FLOAT
from tickwise.ir.model import leaves
from tickwise.runtime import ports, snapshots
from tickwise.runtime.interface import Interface
from tickwise.runtime.routes import Route, Routes
from tickwise.targets.engine import States
from tickwise.targets.locks import new_lock

_NO_ROUTE = (None,) * 5


class Stream:
    """Takes input chunk by chunk, and returns each output frame as soon as it is final.

    Made by `Program.stream`. Calls from several threads take turns.
    """

    def __init__(
        self, interface: Interface, states: States, fixed: Sequence[Any], threads: int = 1
    ) -> None:
        self._interface, self._states = interface, states
        self._fixed = interface.fixed_inputs(fixed)
        self._worker, self._handle = states.worker(threads), states.acquire()
        self._flavour = interface.flavour
        self._routes = Routes(interface, self._worker)
        self._latest: tuple[Any, ...] = _NO_ROUTE  # of the latest push, if that was NumPy
        self._lock = new_lock()
        self._worker.start(self._handle, self._fixed)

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
            chunk = chunks[0] if len(chunks) == 1 else None
            if type(chunk) is ndarray and chunk.dtype is FLOAT:
                shape, source, run, results, largest = self._latest
                if chunk.shape == shape and (out is None or _fits(out, largest)):
                    source[...] = chunk
                    if (frames := run()) >= 0:
                        if out is None:
                            return results[frames].copy()
                        if results[frames].size == out.size:
                            out[...] = results[frames]
                            return out
                        port = self._interface.model.outputs[0]
                        return ports.fill_out(port, out, results[frames])
            return self._push(chunks, out)
        finally:
            lock.release()

    def _push(self, chunks: Sequence[Any], out: Any) -> Any:
        interface = self._interface
        if out is None and (result := self._push_known_shape(chunks)) is not None:
            return result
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
            route.source[...] = ports.move_axis(inputs[0], 0, interface.streamed[0].time_axis or 0)
            result = route.results[route.run()]
            results = [result if targets else result.copy()]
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
        filled = zip(interface.model.outputs, targets, results, strict=True)
        return interface.packed([ports.fill_out(*triple) for triple in filled])

    def _push_known_shape(self, chunks: Sequence[Any]) -> Any:
        """The short way for a float32 chunk of a shape seen before; else None."""
        if len(chunks) != 1 or (array := ports.plain_view(chunks[0])) is None:
            return None
        if (route := self._routes.get(array.shape)) is None:
            return None
        route.source[...] = array
        if (frames := route.run()) < 0:
            return None
        self._note(chunks[0], route)
        result = route.results[frames].copy()
        return result if array is chunks[0] else ports.as_tensor(result)

    def _note(self, chunk: Any, route: Route | None) -> None:
        self._flavour, self._latest = ports.flavour_of(chunk), _NO_ROUTE
        if route is not None and self._flavour is None:
            self._latest = chunk.shape, route.source, route.run, route.results, route.largest_result

    def _forget_routes(self) -> None:
        self._routes.clear()
        self._latest = _NO_ROUTE

    def _restart(self) -> None:
        self._worker.start(self._handle, self._fixed)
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

    def snapshot(self) -> bytes:
        """The state so far, for `Program.resume` or `Pool.resume`. The stream goes on undisturbed.

        >>> program = tw.compile(torch.nn.AvgPool1d(2), torch.zeros(1, 8))
        >>> stream = program.stream()
        >>> _ = stream.push(torch.tensor([[1.0]]))
        >>> program.resume(stream.snapshot()).push(torch.tensor([[3.0]]))
        tensor([[2.]])
        """
        with self._lock:
            state = self._interface.state_form.arrays(self._states.read(self._handle), self._fixed)
            return snapshots.write(self._interface, state, self._flavour)

    @classmethod
    def _resumed(cls, interface: Interface, snapshot: bytes, threads: int) -> Stream:
        state, flavour = snapshots.read(interface, snapshot)
        held, fixed = interface.state_form.restored(state)
        stream = cls(interface, interface.engine.states("stream"), fixed, threads)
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
            "a Stream cannot be copied or pickled; use `program.resume(stream.snapshot())`"
        )


def _fits(out: Any, shape: tuple[int, ...]) -> bool:
    return (
        type(out) is ndarray and out.shape == shape and out.dtype is FLOAT and out.flags.writeable
    )
