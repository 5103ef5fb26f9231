"""Many independent streams that share weights and are computed together."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import BadInput
from tickwise.ir import FLOAT
from tickwise.ir.model import Port
from tickwise.runtime import ports, snapshots
from tickwise.runtime.interface import Interface
from tickwise.runtime.routes import Route, Routes
from tickwise.stream import limits
from tickwise.targets.engine import PAST_LIMIT, Held
from tickwise.targets.locks import new_lock


@dataclass(frozen=True)
class _Chunks:
    inputs: list[Any]  # time first, one stream after another
    units: np.ndarray
    flavour: ports.Flavour
    stacked: bool


class Pool:
    """Streams that open and close at any time, of which any subset is pushed in one call.

    Made by `Program.pool`. Calls from several threads take turns.

    >>> pool = tw.compile(torch.nn.AvgPool1d(2), torch.zeros(1, 8)).pool()
    >>> a, b = pool.open(), pool.open()
    >>> pool.push([a, b], [torch.tensor([[1.0, 3.0]]), torch.tensor([[5.0]])])
    [tensor([[2.]]), tensor([], size=(1, 0))]
    """

    def __init__(self, interface: Interface, threads: int) -> None:
        self._interface = interface
        self._states = interface.engine.states("pool")
        self._worker = self._states.worker(threads, "pool")
        self._routes = Routes(interface, self._worker)
        self._handles: dict[int, int] = {}
        self._fixed: dict[int, list[Any]] = {}
        self._ids = itertools.count()  # never reused, so that a closed id stays an error
        self._latest: tuple[list[int], np.ndarray] | None = None
        self._flavour = interface.flavour
        self._lock = new_lock()

    def open(self, *fixed: Any, seed: int | None = None) -> int:
        """Start a stream, given the inputs that are fixed for it, and return its id.

        `seed` is as for `Program.stream`.
        """
        return self._open(self._interface.seeded(fixed, seed), None)

    def _open(self, fixed: Sequence[Any], held: Held | None) -> int:
        own = self._interface.fixed_inputs(fixed)
        with self._lock:
            handle, stream = self._new_place()
            self._start(handle, own)
            if held is not None:
                self._states.write(handle, held)
            self._handles[stream], self._fixed[stream] = handle, own
            return stream

    def _new_place(self) -> tuple[int, int]:
        if len(self._handles) >= limits.MOST_STREAMS:
            raise BadInput(
                f"a pool holds at most {limits.MOST_STREAMS:,} streams; "
                "close some, or open another pool"
            )
        return self._states.acquire(), next(self._ids)

    def fork(self, id: int) -> int:
        """Open an independent copy of a stream, and return its id."""
        with self._lock:
            original = self._handle(id)
            handle, stream = self._new_place()
            self._states.copy(original, self._states, handle)
            self._handles[stream], self._fixed[stream] = handle, self._fixed[int(id)]
            return stream

    def set(self, id: int, *fixed: Any) -> None:
        """New values of a stream's fixed inputs, as in `Stream.set`."""
        self._set(id, self._interface.checked_copies(self._interface.controls, fixed))

    def _set(self, id: int, controls: Sequence[Any]) -> None:
        with self._lock:
            handle = self._handle(id)
            own = [*controls, *self._fixed[int(id)][len(controls) :]]
            adjust = self._worker.adjuster(handle, own)
            self._fixed[int(id)] = own
            adjust()

    def _start(self, handle: int, fixed: Sequence[Any]) -> None:
        self._worker.start(handle, fixed)
        if self._worker.starts_slowly:
            self._routes.clear()

    def push(self, ids: Iterable[int], *chunks: Any) -> Any:
        """Feed these streams; `result[i]` is what stream `ids[i]` would return alone.

        For each streamed input, pass a list with one chunk of any length per id, or one array with
        the streams on axis 0 (a new axis, or in place of a batch axis of size 1). The result is a
        list, or one array with a new axis 0 if an array was pushed and all results are as long.
        """
        interface = self._interface
        with self._lock:
            handles = self._look_up(ids)
            if len(chunks) == 1 and type(x := chunks[0]) is np.ndarray and x.dtype is FLOAT:
                route = self._routes.get(x.shape)
                if (
                    route
                    and len(x) == len(handles)
                    and (result := self._follow(route, handles, x)) is not None
                ):
                    return result
            given = self._check(chunks, len(handles))
            if not len(handles):
                return []
            if interface.model.limit is not None:
                for handle, units in zip(handles.tolist(), given.units.tolist(), strict=True):
                    interface.check_limit(self._states.received(handle) + units)
            units = len(given.inputs[0]) // interface.machine.input_rates[0]
            if self._worker.is_long(handles, units):
                return self._push_undoably(handles, given)
            outputs, frames = self._worker.advance(handles, given.inputs, given.units)
            self._flavour = given.flavour
            if interface.is_plain and type(chunks[0]) is np.ndarray:
                self._routes.add(chunks[0].shape, int(given.units[0]), len(handles))
            return self._results(outputs, frames, given.stacked)

    def _push_undoably(self, handles: np.ndarray, given: _Chunks) -> Any:
        """Ctrl-C stops it, and every stream is then as before."""
        self._routes.clear()  # they would let a signal handler push meanwhile
        undo, flavour = self._worker.checkpoint(handles, given.units), self._flavour
        try:
            self._flavour = given.flavour
            outputs, frames = self._worker.advance(handles, given.inputs, given.units, True)
            return self._results(outputs, frames, given.stacked)
        except BaseException:
            self._flavour = flavour
            undo()
            raise

    def _follow(self, route: Route, handles: np.ndarray, x: np.ndarray) -> Any:
        """The result, or None if the push has to be refused."""
        shortcut = route.shortcut
        shortcut.handles[...], route.sources[0][...] = handles, x
        if (frames := route.run()) == PAST_LIMIT:
            return None
        self._flavour = None
        if frames >= 0:
            return route.results[0][frames].copy()
        return self._results([shortcut.results[0].copy()], shortcut.frames, stacked=True)

    def close(self, id: int) -> Any:
        """End a stream and return its remaining frames."""
        with self._lock:
            handle = self._handle(id)
            total, forget = self._states.received(handle), lambda: self._forget(id, handle)
            return self._interface.ended(self._worker, handle, total, self._flavour, forget)

    def reset(self, id: int) -> None:
        """Make a stream forget its input so far. Its id and fixed inputs stay."""
        with self._lock:
            self._start(self._handle(id), self._fixed[int(id)])

    def snapshot(self, id: int) -> bytes:
        """The state of one stream, which goes on undisturbed. See `Stream.snapshot`."""
        return snapshots.write(self._interface, self._export(id), self._flavour)

    def resume(self, snapshot: bytes) -> int:
        """Open a stream that goes on from a snapshot of this model, and return its id."""
        state, flavour = snapshots.read(self._interface, snapshot)
        is_first, stream = not self._handles, self._import(state)
        if is_first:
            self._flavour = flavour
        return stream

    def _export(self, id: int) -> dict[str, np.ndarray]:
        """A copy of a stream's state, in the form that `runtime.state` describes."""
        with self._lock:
            held = self._states.read(self._handle(id))
            return self._interface.state_form.arrays(held, self._fixed[int(id)])

    def _import(self, state: Mapping[str, np.ndarray]) -> int:
        held, fixed = self._interface.state_form.restored(state)
        return self._open(fixed, held)

    def _discard(self, id: int) -> None:
        """Close a stream without its remaining frames, which works at any length."""
        with self._lock:
            self._forget(id, self._handle(id))

    def _forget(self, id: int, handle: int) -> None:
        del self._handles[int(id)], self._fixed[int(id)]
        self._latest = None
        self._states.release(handle)

    def __reduce__(self) -> Any:
        raise TypeError("a Pool cannot be copied or pickled; make another with `program.pool()`")

    def _handle(self, id: Any) -> int:
        if type(id) is int and id in self._handles:  # which keeps the list of the latest push
            return self._handles[id]
        return int(self._look_up([id])[0])

    def _look_up(self, ids: Any) -> np.ndarray:
        if self._latest is not None and type(ids) is list and self._latest[0] == ids:
            return self._latest[1]
        try:
            listed = list(map(operator.index, ids.tolist() if ports.is_array(ids) else ids))
        except TypeError:
            raise BadInput(f"expected stream ids as returned by `open`, got {ids!r:.80}") from None
        if self._latest is not None and self._latest[0] == listed:
            return self._latest[1]
        try:
            handles = np.fromiter(map(self._handles.__getitem__, listed), np.uint64, len(listed))
        except KeyError as missing:
            raise BadInput(f"stream {missing} is not open in this pool") from None
        if len(set(listed)) < len(listed):
            repeated = next(a for a, b in itertools.pairwise(sorted(listed)) if a == b)
            raise BadInput(f"stream {repeated} is listed twice; join its chunks instead")
        self._latest = listed, handles
        return handles

    def _check(self, chunks: Sequence[Any], streams: int) -> _Chunks:
        interface = self._interface
        if len(chunks) == 1 < len(interface.streamed) and isinstance(chunks[0], tuple | list):
            # One argument for several inputs: a tuple of chunks per stream, or an array per input.
            nested = all(
                isinstance(item, tuple) and len(item) == len(interface.streamed)
                for item in chunks[0]
            )
            chunks = (
                [[item[i] for item in chunks[0]] for i in range(len(interface.streamed))]
                if nested
                else chunks[0]
            )
        ports.check_count("chunk argument", interface.streamed, chunks)
        for given in chunks:
            if not (isinstance(given, list | tuple) or (ports.is_array(given) and given.ndim)):
                raise BadInput(f"expected an array or a list of chunks, got {type(given).__name__}")
            if len(given) != streams:
                raise BadInput(f"expected a chunk for each of {streams} ids, got {len(given)}")
        if not streams:
            return _Chunks([], np.zeros(0, np.int64), self._flavour, False)
        inputs, lengths = zip(*map(self._joined, interface.streamed, chunks), strict=True)
        units = lengths[0] // interface.machine.input_rates[0]
        for counts, rate in zip(lengths, interface.machine.input_rates, strict=True):
            if (rate > 1 or len(lengths) > 1) and (
                wrong := np.flatnonzero(counts != units * rate)
            ).size:
                interface.units([int(counts[wrong[0]]) for counts in lengths])
        stacked = ports.is_array(chunks[0])
        return _Chunks(
            list(inputs), units, ports.flavour_of(chunks[0] if stacked else chunks[0][0]), stacked
        )

    def _joined(self, port: Port, given: Any) -> tuple[Any, np.ndarray]:
        engine, axis = self._interface.engine, port.time_axis or 0
        if not ports.is_array(given):
            lengths = np.array([ports.check(port, chunk) for chunk in given], np.int64)
            joined = engine.join([engine.convert(chunk, port.dtype) for chunk in given], axis)
            return ports.move_axis(joined, axis, 0), lengths
        if given.ndim == len(port.frame) + 1 and axis > 0 and port.frame[0] == 1:
            given = given[:, None]
        ports.check_values(port, given)
        frames = ports.check(port, given[0, ...])
        moved = ports.move_axis(engine.convert(given, port.dtype), axis + 1, 1)
        return moved.reshape(len(given) * frames, *port.frame), np.full(
            len(given), frames, np.int64
        )

    def _results(self, outputs: Sequence[Any], frames: np.ndarray, stacked: bool) -> Any:
        interface, columns = self._interface, []
        for port, y, counts in zip(interface.model.outputs, outputs, frames.T, strict=True):
            axis = port.time_axis or 0
            if counts.min() == counts.max():
                each = y.reshape(len(counts), int(counts[0]), *port.frame)
                columns.append(ports.as_flavour(ports.move_axis(each, 1, axis + 1), self._flavour))
            else:
                laid_out, before = ports.move_axis(y, 0, axis), (slice(None),) * axis
                edges = itertools.pairwise([0, *counts.cumsum().tolist()])
                columns.append(
                    [ports.as_flavour(laid_out[(*before, slice(*e))], self._flavour) for e in edges]
                )
        if interface.model.pack is not None:
            return [interface.packed(results) for results in zip(*columns, strict=True)]
        return columns[0] if stacked else list(columns[0])
