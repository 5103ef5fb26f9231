"""The short way for a push whose shape was seen before: two copies and one bound call."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tickwise.ir import FLOAT
from tickwise.runtime.interface import Interface
from tickwise.targets.engine import Shortcut, Worker

_MOST_ROUTES = 256


class Views(dict[int, np.ndarray]):
    """Views of a buffer in the caller's layout, by their number of frames."""

    def __init__(self, buffer: np.ndarray, time_axis: int, streams: int | None) -> None:
        self._buffer, self._time_axis, self._streams = buffer, time_axis, streams

    def __missing__(self, frames: int) -> np.ndarray:
        count, frame = self._streams or 1, self._buffer.shape[1:]
        each = self._buffer[: count * frames].reshape(count, frames, *frame)
        view = np.moveaxis(each, 1, self._time_axis + 1)
        self[frames] = view if self._streams else view[0]
        return self[frames]


@dataclass(frozen=True, slots=True)
class Route:
    source: np.ndarray  # has the shape of the chunk
    run: Callable[[], int]
    results: Views
    largest_result: tuple[int, ...]
    shortcut: Shortcut


class Routes(dict[tuple[int, ...], Route]):
    """By the shape of the chunk. Only for models from one float32 array to another."""

    def __init__(self, interface: Interface, worker: Worker) -> None:
        model, self._worker = interface.model, worker
        self._ports = (*interface.streamed, *model.outputs)
        self._rate = interface.machine.input_rates[0]
        plain = len(self._ports) == 2 and model.pack is None
        self._possible = plain and all(port.dtype == FLOAT for port in self._ports)

    def add(self, shape: tuple[int, ...], units: int, streams: int | None = None) -> Route | None:
        """The route for a valid chunk of one stream, or for one array of several."""
        if shape in self or not self._possible:
            return self.get(shape)
        if (shortcut := self._worker.shortcut(streams or 1, units)) is None:
            return None
        if len(self) == _MOST_ROUTES:
            self.clear()
        sources, results = (
            Views(buffer, port.time_axis or 0, streams)
            for buffer, port in zip((shortcut.source, shortcut.result), self._ports, strict=True)
        )
        source, largest = (
            sources[units * self._rate],
            results[len(shortcut.result) // (streams or 1)],
        )
        source = source if source.shape == shape else source[:, 0]
        self[shape] = Route(source, shortcut.run, results, largest.shape, shortcut)
        return self[shape]
