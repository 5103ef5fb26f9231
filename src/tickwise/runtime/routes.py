"""The short way for a push whose shape was seen before: two copies and one bound call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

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
    sources: Sequence[np.ndarray]  # with the shapes of the chunks
    run: Callable[[], int]
    results: Sequence[Views]
    largest_result: tuple[int, ...]  # of the first output
    shortcut: Shortcut


class Routes(dict[tuple[int, ...], Route]):
    """By the shape of the first chunk. Only for models whose streamed inputs are float32."""

    def __init__(self, interface: Interface, worker: Worker) -> None:
        self._interface, self._worker = interface, worker

    def add(self, shape: tuple[int, ...], units: int, streams: int | None = None) -> Route | None:
        """The route for a valid chunk of one stream, or for one array of several."""
        if shape in self or not self._interface.takes_floats:
            return self.get(shape)
        if (shortcut := self._worker.shortcut(streams or 1, units)) is None:
            return None
        if len(self) == _MOST_ROUTES:
            self.clear()
        interface = self._interface
        views, results = (
            [Views(x, port.time_axis or 0, streams) for x, port in zip(*pairs, strict=True)]
            for pairs in (
                (shortcut.sources, interface.streamed),
                (shortcut.results, interface.model.outputs),
            )
        )
        sources = [x[units * n] for x, n in zip(views, interface.machine.input_rates, strict=True)]
        if sources[0].shape != shape:  # the streams stand in place of a batch axis
            sources = [sources[0][:, 0]]
        largest = results[0][len(shortcut.results[0]) // (streams or 1)]
        self[shape] = Route(sources, shortcut.run, results, largest.shape, shortcut)
        return self[shape]


def matching(sources: Sequence[np.ndarray]) -> tuple[Any, Any]:
    """The shape and the buffer of the only chunk; or no shape, and a list for `filled`."""
    return (sources[0].shape, sources[0]) if len(sources) == 1 else (None, [*sources])


def filled(sources: Sequence[np.ndarray], chunks: Sequence[Any]) -> bool:
    """Copies the chunks, if they are float32 arrays of just these shapes."""
    at = len(chunks)
    if at != len(sources):
        return False
    while at:  # `zip` would take as long as a copy
        at -= 1
        x, source = chunks[at], sources[at]
        if type(x) is not ndarray or x.dtype is not FLOAT or x.shape != source.shape:
            return False
        source[...] = x
    return True


def fits(out: Any, shape: tuple[int, ...]) -> bool:
    return (
        type(out) is ndarray and out.shape == shape and out.dtype is FLOAT and out.flags.writeable
    )
