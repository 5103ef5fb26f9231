"""Any step as a loop over time. Only what a carry needs stays in the scan; the rest is batched."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import (
    BOOL,
    Length,
    Size,
    Tensor,
    Window,
    length,
)
from tickwise.ops.array import Array, along, from_order, lift, static
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise.complex import Complex, as_complex, is_complex
from tickwise.ops.composites.elementwise.pointwise import cast, logical_and, remainder, where
from tickwise.ops.composites.indexing.gather import note_range, positions
from tickwise.ops.composites.indexing.shapes import expand, select, stack
from tickwise.ops.composites.scans import FinalState
from tickwise.ops.composites.sliding.windows import filled, shifted, windows
from tickwise.ops.composites.staging import Stages, single
from tickwise.ops.primitives.base import joint_frames, producer
from tickwise.ops.primitives.pointwise import Cast
from tickwise.ops.primitives.time import Position
from tickwise.ops.primitives.views import Reshape

# From one item of each sequence and the carries: the next carries, and the outputs.
Step: TypeAlias = Callable[[list[Any], list[Any]], tuple[Sequence[Any], Sequence[Any]]]


def loop(
    step: Step, sequences: Sequence[Any], firsts: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Along axis 0 of the sequences. Returns the last carries, and each output of every step."""
    like_outputs: list[Any] = []

    def on_parts(items: list[Any], carries: list[Any]) -> tuple[list[Array], list[Array]]:
        new, like_outputs[:] = step(_like(sequences, items), _like(firsts, carries))
        pairs = zip(firsts, new, strict=True)
        return _parts(as_complex(y) if is_complex(x) else y for x, y in pairs), _parts(like_outputs)

    parts = _parts(sequences)
    if isinstance(parts[0].shape[0], int):
        lasts, outputs = _unrolled(on_parts, parts, _parts(firsts))
        return _like(firsts, lasts), _like(like_outputs, outputs)
    outputs = _over_time(on_parts, parts, _parts(firsts))
    return [FinalState() for _ in firsts], _like(like_outputs, outputs)


def _parts(values: Iterable[Any]) -> list[Array]:
    """A complex value has two."""
    whole = (as_complex(x) if is_complex(x) else lift(x) for x in values)
    return [part for x in whole for part in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]


def _like(values: Sequence[Any], parts: Iterable[Array]) -> list[Any]:
    rest = iter(parts)
    return [Complex(next(rest), next(rest)) if is_complex(x) else next(rest) for x in values]


def _unrolled(step: Step, sequences: list[Array], carries: Any) -> tuple[list[Any], list[Array]]:
    passes = []
    for index in range(sequences[0].static_size(0, "loops")):
        carries, outputs = step([select(x, 0, index) for x in sequences], list(carries))
        passes.append(outputs)
    return list(carries), [stack(each, 0) for each in zip(*passes, strict=True)]


def _over_time(step: Step, sequences: list[Array], starts: list[Array]) -> list[Array]:
    builder = current()
    if any(x.time_axis is not None for x in starts):
        raise not_streamable("starts from a state that depends on all time", "use a fixed input")
    sequences = [x.isolated(0) for x in sequences]
    if builder.rounds is not None:
        raise unsupported("loops over time within a loop over time", "use `unfold` for one")
    rounds = Rounds(joint_frames([x.tensor for x in sequences]))
    items = [*map(rounds.item, sequences)]
    firsts = {single(x): x for x in (start.in_order() for start in starts)}
    begin, source = len(builder.nodes), builder.source
    builder.rounds = rounds
    try:
        new, outputs = step(items, [from_order(x, None) for x in firsts])
    finally:
        builder.rounds = None
    if any(y.time_axis is not None for y in (*new, *outputs)):
        raise unsupported(
            "computes with a whole sequence in each round of a loop",
            "take one frame of it in each round, as in `x[:, t]`",
        )
    nexts = {
        carry: expand(cast(y, carry.dtype), carry.frame).in_order()
        for carry, y in zip(firsts, new, strict=True)
    }
    stacked = rounds.stacked
    for item in stacked.keys() & builder.index_ranges.keys():
        builder.source = source
        note_range(stacked[item], builder.index_ranges[item])
    builder.source = source
    stages = Stages(builder.nodes[begin:], stacked, firsts, nexts)
    results = stages.results([y.tensor for y in outputs])
    return [Array(x, ((0,), *y.axes)) for x, y in zip(results, outputs, strict=True)]


class Rounds:
    """The loop over time whose step is being built."""

    def __init__(self, frames: Any) -> None:
        self.frames = frames
        self.stacked: dict[Tensor, Tensor] = {}  # the sequence of each item

    def item(self, sequence: Array) -> Array:
        x = sequence.isolated(0)
        self.stacked[item := single(x.tensor)] = x.tensor
        return Array(item, x.axes[1:])

    @contextlib.contextmanager
    def left(self) -> Iterator[None]:
        """For computing a further sequence."""
        current().rounds = None
        try:
            yield
        finally:
            current().rounds = self

    def line(self, index: Tensor) -> tuple[int, int] | None:
        """`(a, b)` if this integer is `a * t + b` in round `t`."""
        if index.frame_size > 1 or index.dtype.kind != "i":
            return None
        if index.scalar is not None:
            return 0, int(index.scalar)
        if index in self.stacked:
            return (1, 0) if producer(self.stacked[index], Position) else None
        if (node := current().producers.get(index)) is None:
            return None
        match [*map(self.line, node.inputs)]:
            case [(a, b)] if isinstance(node.op, Cast | Reshape):
                return a, b
            case [(a, b), (c, d)] if node.op.name in ("add", "sub"):
                return (a + c, b + d) if node.op.name == "add" else (a - c, b - d)
            case [(0, k), (a, b)] | [(a, b), (0, k)] if node.op.name == "mul":
                return a * k, b * k
        return None

    def frames_of(self, x: Array, first: Array, stop: Array | None = None) -> Array:
        """Those of this round, from index `first` to `stop`; or only the first."""
        start = self.line(first.tensor)
        end = self.line(stop.tensor) if stop else start and (start[0], start[1] + 1)
        if not (start and end and start[0] == end[0] > 0 and 0 <= start[1] < end[1]):
            raise unsupported(
                "picks frames in a loop at an index that does not move forwards evenly",
                "index time with `t * step + start`, for constants that are not negative",
            )
        (step, offset), size, axis = start, end[1] - start[1], x.time_axis or 0
        slack = x.shape[axis] - offset - step * (self.frames - 1) - size
        need = f"whole blocks of {size} frames" if size > 1 else "every frame that is read"
        current().require(slack, f"{need} in its loop")
        return self.item(blocks_of(x, axis, offset, step, size, self.frames))


def blocks_of(x: Array, dim: int, start: int, step: int, size: int, count: Size) -> Array:
    """`x.narrow(dim, start + t * step, size)` for each `t`, on a new axis 0. Outside is zero."""
    axis = x.axis(dim)
    if length.rate(count) * step != length.rate(x.shape[axis]):
        raise not_streamable(
            "loops over a sequence at another pace than it arrives",
            "let the loop reach the end of every sequence that it reads",
        )
    taken = windows(x, axis, Window(size, step, start=start, fill=0.0), count)
    return taken.move(axis, 0).move(-1, axis + 1)


def with_blocks(x: Array, blocks: Array, dim: int, start: int, step: int) -> Array:
    """`x` with the blocks that `blocks_of` would take replaced. They must not overlap."""
    axis, count = x.axis(dim), blocks.shape[0]
    frames, size = x.shape[axis], blocks.static_size(axis + 1, "writes")
    assert isinstance(frames, Length)
    blocks = shifted(blocks, axis + 1, 0, step, 0.0).move(0, axis).merge(axis, axis + 1)
    new = shifted(blocks, axis, -start, frames, 0.0)
    if start == 0 and size == step and length.never_negative(count * step - frames):
        return new
    inside = shifted(filled([count * step], True, BOOL), 0, -start, frames, 0.0)
    if size < step:
        inside = logical_and(inside, remainder(positions(frames) - start, step) < size)
    return where(along(inside, axis, x.rank), new, x)


def first_frames(
    x: Array, dim: int, start: int, size: int, rounds: Sequence[int], count: Size
) -> Array:
    """`x.narrow(dim, start, size)` for each of `count` rounds, of which only these must be right.

    `rounds` is the first one, then the last one if there is any.
    """
    step = length.rate(x.shape[dim]) / length.rate(count)
    current().require(x.shape[dim] - start - size, f"at least {start + size} frames")
    if step.denominator != 1:
        raise unsupported(
            "reads the first frames of a sequence that is slower than the loop",
            "stretch it with `repeat_interleave` first",
        )
    is_once = len(rounds) == 2 and rounds[0] == rounds[1]
    at = rounds[0] if is_once else min(rounds[0], -(-start // int(step)))
    blocks = blocks_of(x, dim, start - at * int(step), int(step), size, count)
    if is_once:
        return blocks

    def hold(items: list[Any], carries: list[Any]) -> tuple[list[Any], list[Any]]:
        held = where(items[0] <= at, items[1], carries[0])
        return [held], [held]

    assert isinstance(count, Length)
    zeros = lift(np.zeros(static(blocks.shape[1:]), x.dtype))
    held: Array = loop(hold, [positions(count), blocks], [zeros])[1][0]
    return held
