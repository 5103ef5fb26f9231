"""One live stream."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tickwise.backends.engine import States
from tickwise.ir import FLOAT
from tickwise.ir.model import leaves
from tickwise.runtime import ports
from tickwise.runtime.interface import Interface
from tickwise.runtime.routes import Routes


class Stream:
    """Takes input chunk by chunk, and returns each output frame as soon as it is final.

    Made by `Program.stream`. Calls from several threads take turns.
    """

    def __init__(self, interface: Interface, states: States, fixed: Sequence[Any]) -> None:
        self._interface, self._states = interface, states
        self._fixed = interface.fixed_inputs(fixed)
        self._worker, self._handle = states.worker(), states.acquire()
        self._flavour = interface.flavour
        self._routes = Routes(interface, self._worker)
        self._find_route = self._routes.get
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
                route = self._find_route(chunk.shape)
                if route is not None and (out is None or _fits(out, route.largest_result)):
                    route.source[...] = chunk
                    if (frames := route.run()) >= 0:
                        self._flavour = None
                        result = route.results[frames]
                        if out is None:
                            return result.copy()
                        if result.size == out.size:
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
        route = self._routes.add(tuple(chunks[0].shape), units)
        if route is None:
            handles = np.array([self._handle], np.uint64)
            outputs = self._worker.advance(handles, inputs, np.array([units], np.int64))[0]
            results = interface.laid_out(outputs)
        else:
            route.shortcut.handles[0] = self._handle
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
