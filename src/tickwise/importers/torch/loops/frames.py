"""Reads and writes of a tensor at an index that moves with the rounds of a loop.

A round works on a copy of its own block of frames. After the loop, the blocks are written back.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.importers.torch.loops import ops
from tickwise.importers.torch.loops.cases import Case
from tickwise.importers.torch.loops.numbers import Number, affine, without_bound
from tickwise.importers.torch.loops.sizes import is_timed, time_axes
from tickwise.importers.torch.loops.state import memory


@dataclass(frozen=True)
class Block:
    """The frames from `start + t * step` on."""

    memory: Any
    layout: str
    dim: int
    step: int
    start: int
    size: int

    @property
    def view(self) -> Any:
        return self.layout, self.dim, self.step

    def lag(self, frame: int) -> int | None:
        """How many rounds ago it held the frame that is now at this offset, if it ever does."""
        rounds, within = divmod(frame - self.start, self.step)
        return -rounds if within < self.size else None


def entries(x: Tensor, index: Any) -> tuple[list[Any], list[tuple[int, int]]]:
    """An index as a list, and for each entry that picks from one axis, its place and that axis."""
    parts = list(index) if isinstance(index, tuple) else [index]
    widths = [
        part.ndim
        if isinstance(part, Tensor) and part.dtype == torch.bool
        else int(not (part is None or part is ... or isinstance(part, bool)))
        for part in parts
    ]
    rest = x.ndim - sum(widths)
    starts = itertools.accumulate(
        rest if p is ... else n for p, n in zip(parts, widths, strict=True)
    )
    return parts, [(at, end - 1) for at, end in enumerate(starts) if widths[at] == 1]


def moves(entry: Any) -> bool:
    ends = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
    return any(isinstance(end, Number) for end in ends)


def picks_by_tensor(x: Tensor, index: Any, varies: Callable[[Any], bool]) -> Refusal | None:
    parts, axes = entries(x, index)
    if any(is_timed(x.shape[dim]) and varies(parts[at]) for at, dim in axes):
        return unsupported(
            "picks frames in a loop with a tensor as the index", "loop over `range` of the length"
        )
    return None


def _check_bounds(case: Case, entry: Any, size: Any) -> None:
    is_caught = isinstance(entry, Number) and case.trace.catches(IndexError)
    if is_caught and (entry >= size or (entry < 0 and entry < -size)):
        raise IndexError("index out of range")


def _overlapping() -> Refusal:
    return unsupported(
        "writes in a loop to frames that other rounds write too, or that earlier ones read",
        "collect the results in a list; add overlapping blocks with `F.fold`",
    )


def writes_everything() -> Refusal:
    return unsupported(
        "changes or copies all of a sequence in each round of a loop",
        "write only that round's frame, as in `y[:, t] = value`, or collect the frames in a list",
    )


class Frames:
    def __init__(self) -> None:
        self.written: dict[Block, Tensor] = {}
        self.read_whole: set[Any] = set()
        self.begin()

    def begin(self) -> None:
        self._own: dict[Block, Tensor] = {}
        self._blocks: dict[Any, tuple[Block, Tensor]] = {}  # by the memory of their copies
        self._copies: dict[Any, Any] = {}  # of what is a view offline, with the memory it views
        self.stale: set[Any] = set()
        self._unwritten: set[Any] = set()

    def will_write(self, place: Any) -> bool:
        """Returns whether it is a round's copy of something."""
        self.stale |= {copy for copy, viewed in self._copies.items() if viewed is place}
        if place in self._copies:
            self._unwritten.add(place)
        elif place in self._blocks:
            self.written.setdefault(*self._blocks[place])
        return place in self._copies or place in self._blocks

    def end(self, case: Case) -> list[Any]:
        """Returns the memory that outlives the round."""
        if self._unwritten:
            raise case.trace.stop(
                unsupported(
                    "writes in place to a view whose position moves with the rounds of a loop",
                    "assign to the tensor itself, as in `buffer[i] = value`",
                )
            )
        case.outputs |= {block: x for block, x in self._own.items() if block in self.written}
        return [*self._blocks]

    def viewed(self, place: Any) -> Any:
        """The memory that this one would be offline."""
        return place if self._copies.get(place) is None else self._copies[place]

    def source(self, place: Any) -> Any:
        """Likewise, but that of the whole sequence for a round's frames."""
        place = self.viewed(place)
        return self._blocks[place][0].memory if place in self._blocks else place

    def get(self, case: Case, x: Tensor, index: Any) -> Tensor:
        parts, axes = entries(x, index)
        for at, dim in sorted(axes, key=lambda pair: not is_timed(x.shape[pair[1]])):
            if moves(parts[at]):
                _check_bounds(case, parts[at], x.shape[dim])
                pick = self._along_time if is_timed(x.shape[dim]) else self._from_table
                x, parts[at] = pick(case, x, dim, parts[at])
        return x[tuple(parts)]

    def set(self, case: Case, x: Tensor, index: Any, value: Any) -> None:
        parts, axes = entries(x, index)
        timed = [(at, dim) for at, dim in axes if moves(parts[at]) and is_timed(x.shape[dim])]
        at, dim = (timed or [(at, dim) for at, dim in axes if moves(parts[at])])[0]
        _check_bounds(case, parts[at], x.shape[dim])
        if isinstance(value, Tensor):
            self._unwritten.discard(memory(value))
        if timed:
            block, parts[at] = self._along_time(case, x, dim, parts[at])
            case.trace.assign(block, tuple(parts), value)
            return
        places, rest = _places(case, parts[at], x.shape[dim])
        if len(places) > 1:
            raise case.trace.stop(_overlapping())
        block = x.movedim(dim, 0)[places].movedim(0, dim)
        case.trace.assign(block, (*parts[:at], rest, *parts[at + 1 :]), value)
        is_it = torch.arange(x.shape[dim], device=x.device) == places % x.shape[dim]
        case.trace.assign(x, ..., torch.where(is_it.view(-1, *[1] * (x.ndim - dim - 1)), block, x))

    def _from_table(self, case: Case, x: Tensor, dim: int, entry: Any) -> tuple[Tensor, Any]:
        places, rest = _places(case, entry, x.shape[dim])
        y = x.movedim(dim, 0)[places].movedim(0, dim)
        self._copies[memory(y)] = memory(x)
        return y, rest

    def _along_time(self, case: Case, x: Tensor, dim: int, entry: Any) -> tuple[Tensor, Any]:
        if len(time_axes(x)) > 1:
            raise case.trace.stop(
                unsupported(
                    "takes rows of a time-by-time tensor in a loop", "use a mask and `matmul`"
                )
            )
        if isinstance(entry, slice):
            return self._sliced(case, x, dim, entry)
        match entry.op, entry.operands:
            case ("floordiv", (Number() as top, int(times))) if times > 0 and not affine(entry):
                self.read_whole.add(viewed := memory(x))
                y = self._along_time(case, x.repeat_interleave(times, dim), dim, top)[0]
                self._copies[memory(y)] = viewed
                return y, 0
        step, start = _line(case, entry)
        if not step:
            return x, start
        if entry < 0:
            self._copies[memory(y := ops.wrapped_frame(x, dim))] = None
            return y, 0
        return self._read(case, x, _block(x, dim, step, start, 1)), 0

    def _sliced(self, case: Case, x: Tensor, dim: int, entry: slice) -> tuple[Tensor, Any]:
        first = 0 if entry.start is None else entry.start
        stop = without_bound(x.shape[dim] if entry.stop is None else entry.stop, x.shape[dim])
        (step, start), (pace, end) = _line(case, first), _line(case, stop)
        if not (step or pace):
            return x, slice(start, end, entry.step)
        if first < 0 or stop < 0:
            raise case.trace.stop(
                not_streamable(
                    "slices from the end in its first rounds, through a negative index",
                    "start the slice at `max(0, ...)`, or pad the sequence on the left",
                )
            )
        if (size := case.only_value(stop - first)) is None:
            raise case.trace.stop(
                unsupported(
                    "reads more frames in each round of a loop than in the one before",
                    "carry a running result, or use `cumsum` or an attention mask",
                )
            )
        if size <= 0:
            return x.new_empty([*x.shape[:dim], 0, *x.shape[dim + 1 :]]), slice(None)
        step, start = (pace, end - size) if pace else (step, start)
        count = case.rounds.count
        last = count - 1 if case.high is None else torch.sym_min(count - 1, case.high)
        need = f"whole blocks of {size} frames in its loop (pad the input, then crop the output)"
        case.rounds.require(x.shape[dim] - start - step * last - size, need)
        return self._read(case, x, _block(x, dim, step, start, size)), slice(None, None, entry.step)

    def _read(self, case: Case, x: Tensor, block: Block) -> Tensor:
        if block not in self._own:
            others = [each for each in self.written if each.memory is block.memory]
            if any(each.view != block.view for each in others):
                raise case.trace.stop(_overlapping())
            is_as_before = block in others or not others
            pieces = [] if is_as_before else [*self._pieces(case, x, block, others)]
            y = original(case, x, block) if is_as_before else pieces[0]
            if len(pieces) > 1:
                y = torch.cat(pieces, block.dim)
                current = (memory(each) for each in pieces if memory(each) in self._blocks)
                self._copies[memory(y)] = next(current, None)
                return y
            self._own[block] = y
            self._blocks.setdefault(memory(y), (block, x))
        return self._own[block]

    def _pieces(
        self, case: Case, x: Tensor, block: Block, written: Sequence[Block]
    ) -> Iterator[Tensor]:
        def source(frame: int) -> tuple[Block | None, int]:
            found = ((each, each.lag(frame)) for each in written)
            return next(((each, lag) for each, lag in found if lag is not None), (None, 0))

        for (owner, lag), run in itertools.groupby(
            range(block.start, block.start + block.size), source
        ):
            first, size = (frames := [*run])[0], len(frames)
            if lag < 0:
                raise case.trace.stop(_overlapping())
            if owner is None or case.t < lag:
                yield original(case, x, replace(block, start=first, size=size))
            else:
                own = self._read(case, x, owner)
                whole = case.earlier(owner, own, lag) if lag else own
                yield whole.narrow(block.dim, (first - owner.start) % owner.step, size)

    def refusal(self) -> Refusal | None:
        for block in self.written:
            if block.memory in self.read_whole:
                return unsupported(
                    "uses all of a sequence in a loop that also writes to it",
                    "read single frames of it, as in `y[:, t - 1]`",
                )
            others = [x for x in self.written if x.memory is block.memory and x != block]
            frames = range(block.start, block.start + block.size)
            if block.size > block.step or any(
                x.lag(at) is not None for x in others for at in frames
            ):
                return _overlapping()
        return None


def original(case: Case, x: Tensor, block: Block) -> Tensor:
    """As it was before the loop."""
    geometry = block.dim, block.start, block.step, block.size
    return case.item(ops.blocks_of(x, *geometry, case.rounds.count))


def _block(x: Tensor, dim: int, step: int, start: int, size: int) -> Block:
    return Block(memory(x), str((x.shape, x.stride(), x.storage_offset())), dim, step, start, size)


def _line(case: Case, index: Any) -> tuple[int, int]:
    match affine(index):
        case (step, int(start)) if step >= 0:
            return step, start
        case None:
            refusal = unsupported(
                "picks frames in a loop at an index that does not move evenly",
                "index time with `t * step + start`, for constants `step` and `start`",
            )
        case _:
            refusal = not_streamable(
                "picks frames in a loop by their distance from the end",
                "run the loop forwards, and count from the start",
            )
    raise case.trace.stop(refusal)


def _places(case: Case, entry: Any, entries: int) -> tuple[Tensor, Any]:
    """The indices on an axis of fixed size, and the entry that is then left to apply."""
    if isinstance(entry, slice):
        first = 0 if entry.start is None else entry.start
        size = case.only_value((entries if entry.stop is None else entry.stop) - first)
        if size is None or size < 1 or first < 0:
            raise case.trace.stop(
                unsupported(
                    "slices a tensor to another size in each round of a loop",
                    "take the same number of entries in every round, or use a mask",
                )
            )
        places = case.as_tensor(first) + torch.arange(size, device=case.rounds.device)
        return places, slice(None, None, entry.step)
    if case.high is None or (line := affine(entry, may_ask=False)) is None:
        return entry.tensor()[None], 0
    # These rounds must not bound the stream, as a table that every round reads does.
    ends = [line[0] * t + line[1] for t in (case.low, case.high)]
    is_inside = all(isinstance(end, int) and -entries <= end < entries for end in ends)
    return (entry.tensor().clamp(min(ends), max(ends)) if is_inside else entry.tensor())[None], 0
