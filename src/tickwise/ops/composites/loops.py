"""Any step as a loop over time. Only what a carry needs stays in the scan; the rest is batched."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import BOOL, Graph, Kind, Length, Node, Role, Size, Tensor, Window, constant, length
from tickwise.ops import primitives
from tickwise.ops.array import Array, along, from_order, lift, static
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise.complex import Complex, as_complex, is_complex
from tickwise.ops.composites.elementwise.pointwise import cast, logical_and, remainder, where
from tickwise.ops.composites.indexing.gather import note_range, positions
from tickwise.ops.composites.indexing.shapes import expand, select, stack
from tickwise.ops.composites.scans import FinalState
from tickwise.ops.composites.sliding.windows import filled, shifted, windows
from tickwise.ops.primitives.base import joint_frames, producer
from tickwise.ops.primitives.pointwise import ADD, Cast
from tickwise.ops.primitives.products import Dense
from tickwise.ops.primitives.time import Position
from tickwise.ops.primitives.views import Concat, Reshape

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
    firsts = {_single(x): x for x in (start.in_order() for start in starts)}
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
    nodes = _with_split_products(builder.nodes[begin:], firsts)
    cut = _Cut(nodes, stacked, rounds.frames)
    cut.scan(firsts, nexts, [y.tensor for y in outputs], source)
    results = [Array(cut.for_all_time(y.tensor), ((0,), *y.axes)) for y in outputs]
    builder.source = source
    return results


class Rounds:
    """The loop over time whose step is being built."""

    def __init__(self, frames: Any) -> None:
        self.frames = frames
        self.stacked: dict[Tensor, Tensor] = {}  # the sequence of each item

    def item(self, sequence: Array) -> Array:
        x = sequence.isolated(0)
        self.stacked[item := _single(x.tensor)] = x.tensor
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
        current().require(slack, f"whole blocks of {size} frames in its loop")
        return self.item(blocks_of(x, axis, offset, step, size, self.frames))


def _single(x: Tensor) -> Tensor:
    return Tensor(None, x.frame, x.dtype)


class _Cut:
    """Sorts the nodes of a step into those before the scan, within it and after it."""

    def __init__(self, nodes: list[Node], stacked: dict[Tensor, Tensor], frames: Any) -> None:
        self.nodes, self.frames = nodes, frames
        self.stacked = stacked  # for a tensor of one step, the tensor of all steps
        self.varying = _after(nodes, stacked)

    def scan(
        self,
        firsts: dict[Tensor, Tensor],
        nexts: dict[Tensor, Tensor],
        wanted: Sequence[Tensor],
        source: str,
    ) -> None:
        carries = self._live(nexts, wanted)
        recurrent = _after(self.nodes, carries)
        self.varying |= recurrent
        if not carries:
            return
        updates = [nexts[carry] for carry in carries]
        given = self._given(updates, wanted, recurrent)
        body = self._body([*updates, *given], recurrent)
        made = {*carries, *(y for node in body for y in node.outputs)}
        read = dict.fromkeys([*(x for node in body for x in node.inputs), *updates])
        outer = [x for x in read if x not in made and x.kind is not Kind.CONSTANT]
        items = [x for x in outer if x in self.varying] or [next(iter(self.stacked))]
        captured = [x for x in outer if x not in self.varying]
        sequences = [self.for_all_time(x) for x in items]
        graph = _copy(Graph((*items, *carries, *captured), tuple(body), (*updates, *given)))
        current().source = source
        results = primitives.scan(graph, sequences, [firsts[x] for x in carries], captured, axis=0)
        self.stacked.update(zip(given, results, strict=True))

    def _live(self, nexts: dict[Tensor, Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
        live: list[Tensor] = []
        while True:
            needs = [*wanted, *(nexts[carry] for carry in live)]
            read = {*needs, *(x for node in self._before(needs) for x in node.inputs)}
            if live == (live := [carry for carry in nexts if carry in read]):
                return live

    def _before(self, results: Sequence[Tensor]) -> Sequence[Node]:
        return Graph((), tuple(self.nodes), tuple(results)).pruned().nodes

    def _given(
        self, updates: Sequence[Tensor], wanted: Sequence[Tensor], recurrent: Collection[Tensor]
    ) -> list[Tensor]:
        """What the scan gives. A large state stays inside, unless a weight waits for it."""
        inside = set(self._before(updates))
        after = [x for x in self._before(wanted) if x not in inside and x.outputs[0] in recurrent]
        made = {y for node in after for y in node.outputs}
        read = dict.fromkeys([*wanted, *(x for node in after for x in node.inputs)])
        early = [x for x in read if x in recurrent and x not in made]
        late = [x for x in dict.fromkeys(wanted) if x in recurrent]
        has_weights = any(isinstance(node.op, Dense) for node in after)
        is_small = sum(x.nbytes for x in early) <= 2 * sum(x.nbytes for x in late)
        return early if has_weights or is_small else late

    def _body(self, results: Sequence[Tensor], recurrent: Collection[Tensor]) -> list[Node]:
        """A view of an item is taken inside, since it may repeat what it is taken of."""
        needed, kept = set(results), []
        for node in reversed(self.nodes):
            y = node.outputs[0]
            is_view = node.op.role is Role.VIEW and y in self.varying
            if needed.intersection(node.outputs) and (y in recurrent or is_view):
                needed.update(node.inputs)
                kept.append(node)
        return kept[::-1]

    def for_all_time(self, x: Tensor) -> Tensor:
        if x not in self.varying:
            return primitives.repeat(x, self.frames)
        builder, stacked = current(), self.stacked
        needed, missing = {x}, []
        for node in reversed(self.nodes):
            if any(y in needed and y in self.varying and y not in stacked for y in node.outputs):
                needed.update(node.inputs)
                missing.append(node)
        for node in reversed(missing):
            builder.source = node.source
            outputs = [Tensor(self.frames, y.frame, y.dtype) for y in node.outputs]
            builder.add(node.op, [stacked.get(each, each) for each in node.inputs], outputs)
            stacked.update(zip(node.outputs, outputs, strict=True))
        return stacked[x]


def _with_split_products(nodes: list[Node], carries: Iterable[Tensor]) -> list[Node]:
    """A weight on a frame and a state side by side is two, of which one need not wait."""
    recurrent, found = _after(nodes, carries), []
    for node in nodes:
        join = producer(node.inputs[0], Concat) if node.op == Dense(1) else None
        parts = join[1].inputs if join and join[0].axis == len(node.inputs[0].frame) else ()
        waits = [x in recurrent for x in parts]
        if len(parts) != 2 or waits[0] == waits[1] or len(node.inputs[1].frame) != 2:
            found.append(node)
            continue
        (_, matrix, bias), y = node.inputs, node.output
        halves = np.split(matrix.held.read(), [parts[0].frame[-1]], 1)
        biases = [bias, constant(np.zeros(bias.frame, bias.dtype))]
        shares = _single(y), _single(y)
        for x, half, own, share in zip(parts, halves, biases, shares, strict=True):
            operands = x, constant(half, matrix.name), own
            found.append(Node(node.op, operands, (share,), node.source))
        found.append(Node(ADD, shares, (y,), node.source))
    return found


def _after(nodes: Sequence[Node], sources: Iterable[Tensor]) -> set[Tensor]:
    found = set(sources)
    for node in nodes:
        if found.intersection(node.inputs):
            found.update(node.outputs)
    return found


def _copy(graph: Graph) -> Graph:
    """With tensors of its own, since a tensor belongs to one graph."""
    own = {x: _single(x) for x in (*graph.inputs, *(y for n in graph.nodes for y in n.outputs))}

    def renamed(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(own.get(x, x) for x in tensors)

    nodes = (Node(n.op, renamed(n.inputs), renamed(n.outputs), n.source) for n in graph.nodes)
    return Graph(renamed(graph.inputs), tuple(nodes), renamed(graph.outputs))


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
