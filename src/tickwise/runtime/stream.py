"""One live stream."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tickwise.backends.engine import States
from tickwise.ir import FLOAT
from tickwise.ir.model import leaves
from tickwise.runtime import ports
from tickwise.runtime.interface import Interface

_MOST_ROUTES = 256


class _Results(dict[int, ndarray]):
    """Views of a shortcut's result in the caller's layout, by their number of frames."""

    def __init__(self, result: ndarray, time_axis: int) -> None:
        self.result, self.time_axis = result, time_axis

    def __missing__(self, frames: int) -> ndarray:
        view: ndarray = ports.move_axis(self.result[:frames], 0, self.time_axis)
        self[frames] = view
        return view


class _Route(NamedTuple):
    """Everything that a push of one shape needs, so that the next one looks nothing up."""

    source: ndarray
    run: Callable[[], int]
    results: _Results
    largest_result: tuple[int, ...]


class Stream:
    """Takes input chunk by chunk, and returns each output frame as soon as it is final.

    Made by `Program.stream`. Calls from several threads take turns.
    """

    def __init__(self, interface: Interface, states: States, fixed: Sequence[Any]) -> None:
        self._interface, self._states = interface, states
        self._fixed = interface.fixed_inputs(fixed)
        self._worker, self._handle = states.worker(), states.acquire()
        self._flavour = interface.flavour
        self._routes: dict[tuple[int, ...], _Route] = {}
        self._lock = threading.Lock()
        self._worker.start(self._handle, self._fixed)

    def push(self, *chunks: Any, out: Any = None) -> Any:
        """Feed one chunk, of any length, for each streamed input; get the frames now final.

        With `out`, they are written to the start of that array (one for each output), and the
        part that was filled is returned.

        >>> stream = tw.compile(torch.nn.AvgPool1d(2), torch.zeros(1, 8)).stream()
        >>> stream.push(torch.tensor([[1.0, 3.0, 5.0]])), stream.push(torch.tensor([[7.0]]))
        (tensor([[2.]]), tensor([[6.]]))
        """
        with self._lock:
            if len(chunks) == 1 and type(chunk := chunks[0]) is ndarray and chunk.dtype is FLOAT:
                route = self._routes.get(chunk.shape)
                if route is not None and (out is None or _fits(out, route[3])):
                    route[0][...] = chunk
                    if (frames := route[1]()) >= 0:
                        self._flavour = None
                        result = route[2][frames]
                        if out is None:
                            return result.copy()
                        if result.shape == route[3]:
                            out[...] = result
                            return out
                        return ports.fill_out(self._interface.model.outputs[0], out, result)
            return self._push(chunks, out)

    def _push(self, chunks: Sequence[Any], out: Any) -> Any:
        interface = self._interface
        if out is None and (result := self._push_tensor(chunks)) is not None:
            return result
        inputs, units = interface.chunks(chunks)
        received = self._states.received(self._handle)
        interface.check_limit(received + units)
        targets = None if out is None else self._checked_targets(out, received, units)
        self._flavour = ports.flavour_of(chunks[0])
        route = self._route(tuple(chunks[0].shape), units)
        if route is None:
            handles = np.array([self._handle], np.uint64)
            outputs = self._worker.advance(handles, inputs, np.array([units], np.int64))[0]
            results = interface.laid_out(outputs)
        else:
            route.source[...] = ports.move_axis(inputs[0], 0, interface.streamed[0].time_axis or 0)
            result = route.results[route.run()]
            results = [result if targets else result.copy()]
        if targets is None:
            return interface.packed([ports.as_flavour(y, self._flavour) for y in results])
        filled = zip(interface.model.outputs, targets, results, strict=True)
        return interface.packed([ports.fill_out(*triple) for triple in filled])

    def _push_tensor(self, chunks: Sequence[Any]) -> Any:
        """The short way for a float32 torch tensor of a shape seen before; else None."""
        if len(chunks) != 1 or not ports.is_tensor(chunk := chunks[0]):
            return None
        route = self._routes.get(chunk.shape)
        if route is None or (array := ports.plain_view(chunk)) is None:
            return None
        route.source[...] = array
        if (frames := route.run()) < 0:
            return None
        self._flavour = chunk.device
        return ports.as_tensor(route.results[frames].copy())

    def _checked_targets(self, out: Any, received: int, units: int) -> Sequence[Any]:
        outputs, emitted = self._interface.model.outputs, self._interface.program.emitted
        targets = leaves(out) or [out]
        ports.check_count("`out` array", outputs, targets)
        for port, target, before, after in zip(
            outputs, targets, emitted(received), emitted(received + units), strict=True
        ):
            ports.check_out(port, target, after - before)
        return targets

    def _route(self, shape: tuple[int, ...], units: int) -> _Route | None:
        streamed, model = self._interface.streamed, self._interface.model
        if shape not in self._routes and len(streamed) == 1 and model.pack is None:
            shortcut = (
                self._worker.shortcut(self._handle, units) if streamed[0].dtype == FLOAT else None
            )
            if shortcut is not None:
                if len(self._routes) == _MOST_ROUTES:
                    self._routes.clear()
                results = _Results(shortcut.result, model.outputs[0].time_axis or 0)
                source = ports.move_axis(shortcut.source, 0, streamed[0].time_axis or 0)
                # No `out` has this shape unless the result is float32, which `_fits` assumes.
                largest = (
                    results[len(shortcut.result)].shape if shortcut.result.dtype == FLOAT else (-1,)
                )
                self._routes[shape] = _Route(source, shortcut.run, results, largest)
        return self._routes.get(shape)

    def flush(self) -> Any:
        """End the input and return the remaining frames. The stream is then fresh again."""
        with self._lock:
            total = self._states.received(self._handle)
            outputs = self._interface.tail(self._worker, self._handle, total)
            self._worker.start(self._handle, self._fixed)
            return self._interface.result(outputs, self._flavour)

    def reset(self) -> None:
        """Forget all input so far. The fixed inputs stay."""
        with self._lock:
            self._worker.start(self._handle, self._fixed)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Stream cannot be copied or pickled; open another with `program.stream()`"
        )


def _fits(out: Any, shape: tuple[int, ...]) -> bool:
    return (
        type(out) is ndarray and out.shape == shape and out.dtype is FLOAT and out.flags.writeable
    )
