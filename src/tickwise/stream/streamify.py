"""Rewrites an offline graph into the graph of one tick, with histories and carries as variables."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tickwise.ir import (
    BOOL,
    INDEX,
    TIME,
    Fill,
    Graph,
    Kind,
    Node,
    Size,
    Tensor,
    Window,
    constant,
    length,
)
from tickwise.ops import primitives
from tickwise.ops.builder import Builder
from tickwise.ops.composites.elementwise.pointwise import WHERE
from tickwise.ops.table import Role, role_of
from tickwise.stream.timing import Timing, is_framewise, scans_time


@dataclass(frozen=True)
class Edges:
    """What a history must hold around the signal, whose frames are 0 to `frames - 1`."""

    fill: Fill
    delay: int
    frames: Size
    left: int  # how many frames are read before the signal,
    right: int  # and after it


@dataclass(frozen=True)
class StepGraph:
    step: Graph  # (tick, *streamed inputs) -> outputs
    setup: Graph  # fixed inputs -> the first value of each of `variables`
    variables: tuple[Tensor, ...]
    timing: Timing
    input_rates: tuple[int, ...]  # frames per unit of T
    output_delays: tuple[int, ...]
    output_lengths: tuple[Size, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.step.inputs[1:]

    @cached_property
    def histories(self) -> list[Node]:
        return [node for node in self.step.nodes if node.op == primitives.REMEMBER]

    @cached_property
    def carries(self) -> list[Tensor]:
        """The variables that scans change. The others follow from the fixed inputs."""
        scans = filter(scans_time, self.step.nodes)
        return [x for node in scans for x in node.inputs[-len(node.outputs) :]]

    @cached_property
    def no_end(self) -> int:
        """The T of a stream that has not ended: above any real one, yet safe to compute with."""
        return 2**58 // (self.timing.tick * max(map(self.timing.per_tick, self.timing.delays)))

    def next_tick(self, total: int) -> int:
        """The first tick that has not run once T = `total` is pushed."""
        return (total + self.timing.lead) // self.timing.tick if total else self.timing.first_tick

    def emitted(self, total: int) -> list[int]:
        """The frames of each output that a stream has returned once T = `total` is pushed."""
        ticks = (total + self.timing.lead) // self.timing.tick
        pairs = zip(self.step.outputs, self.output_delays, strict=True)
        return [max(0, ticks * y.rows - delay) if total else 0 for y, delay in pairs]

    def tail(self, total: int) -> list[int]:
        """The frames of each output that are left to flush then."""
        pairs = zip(self.output_lengths, self.emitted(total), strict=True)
        return [max(0, length.value_at(size, total) - done) if total else 0 for size, done in pairs]

    @property
    def longest_tails(self) -> list[int]:
        """The most frames of each output that a flush can return."""
        ticks = (TIME + self.timing.lead) // self.timing.tick
        ends = zip(self.output_lengths, self.step.outputs, self.output_delays, strict=True)
        lefts = (size - (ticks * y.rows - delay) for size, y, delay in ends)
        return [max(0, int(length.every_value(left).max())) for left in lefts]


@dataclass(frozen=True)
class _Read:
    """`tensor` through `window`, by a reader with this delay and length."""

    tensor: Tensor
    window: Window
    delay: int
    frames: Size

    @property
    def right(self) -> int:
        assert self.tensor.frames is not None
        end = self.window.start + (self.frames - 1) * self.window.stride + self.window.span
        return max(0, int(length.every_value(end - self.tensor.frames).max()))


def streamify(graph: Graph, timing: Timing) -> StepGraph:
    return _Streamifier(graph, timing).run()


class _Streamifier:
    def __init__(self, graph: Graph, timing: Timing) -> None:
        self.graph, self.timing = graph, timing
        self.builder = Builder()
        self.tick = Tensor(1, (), INDEX)
        self.producers = {y: node for node in graph.nodes for y in node.outputs}
        self.readers = graph.readers()
        self.versions: dict[tuple[Tensor, int], Tensor] = {}  # by offline tensor and delay
        self.histories: dict[tuple[Tensor, str], Tensor] = {}  # by offline tensor and fill
        self.first_values: dict[Tensor, Tensor] = {}
        self.fixed: dict[Tensor, Tensor] = {}
        self.reads: dict[Tensor, list[_Read]] = {}
        for node in graph.nodes:
            for read in self.reads_of(node):
                self.reads.setdefault(read.tensor, []).append(read)

    def run(self) -> StepGraph:
        graph, timing = self.graph, self.timing
        streamed = [x for x in graph.inputs if x.frames is not None]
        inputs = [self.like(x) for x in streamed]
        self.versions = {(x, timing.delays[x]): y for x, y in zip(streamed, inputs, strict=True)}
        with self.builder.active():
            for node in graph.nodes:
                y = node.outputs[0]
                if y.frames is not None and y not in timing.elastic:
                    self.convert(node, timing.delays[y])
            outputs = [self.version(y, timing.delays[y]) for y in graph.outputs]
        step = self.builder.graph([self.tick, *inputs], outputs)
        used = {x for node in step.nodes for x in node.inputs}
        variables = tuple(variable for variable in self.first_values if variable in used)
        setup = Graph(
            tuple(x for x in graph.inputs if x.frames is None),
            graph.nodes,
            tuple(self.first_values[variable] for variable in variables),
        )
        return StepGraph(
            step,
            setup.pruned(),
            variables,
            timing,
            tuple(int(length.rate(x.frames or 0)) for x in streamed),
            tuple(timing.delays[y] for y in graph.outputs),
            tuple(y.frames or 0 for y in graph.outputs),
        )

    def reads_of(self, node: Node) -> list[_Read]:
        y = node.outputs[0]
        if y.frames is None or role_of(node.op) is Role.UNFOLD:
            return []
        delay = self.timing.delays[y]
        if role_of(node.op) is Role.WINDOW:
            return [_Read(node.inputs[0], node.attrs["window"], delay, y.frames)]
        timed = [x for x in node.inputs if x.frames is not None and x not in self.timing.elastic]
        return [_Read(x, Window(), delay, y.frames) for x in timed]

    def like(self, x: Tensor) -> Tensor:
        return Tensor(self.timing.per_tick(x), x.frame, x.dtype)

    def variable(self, first_value: Tensor) -> Tensor:
        variable = Tensor(None, first_value.frame, first_value.dtype, Kind.VARIABLE)
        self.first_values[variable] = first_value
        return variable

    def version(self, x: Tensor, delay: int) -> Tensor:
        """An offline tensor as the step graph has it at this delay."""
        if x.kind is Kind.CONSTANT:
            return x
        if x.frames is None:
            if x not in self.fixed:
                self.fixed[x] = self.variable(x)
            return self.fixed[x]
        if (x, delay) not in self.versions:
            if x in self.timing.elastic:
                source = self.builder.source
                self.convert(self.producers[x], delay)
                self.builder.source = source
            else:
                self.versions[x, delay] = self.taps(_Read(x, Window(), delay, x.frames))
        return self.versions[x, delay]

    def convert(self, node: Node, delay: int) -> None:
        self.builder.source = node.source
        role, y = role_of(node.op), node.outputs[0]
        if role is Role.WINDOW:
            outputs = [self.taps(*self.reads_of(node))]
        elif role is Role.UNFOLD:
            x = self.version(node.inputs[0], self.timing.delays[node.inputs[0]])
            outputs = [self.builder.emit(primitives.RESHAPE, [x], self.like(y))]
        elif role is Role.SOURCE:
            outputs = [self.source(node, delay)]
        elif scans_time(node):
            outputs = self.scan(node, delay)
        else:
            assert is_framewise(node)
            inputs = [self.version(x, delay) for x in node.inputs]
            outputs = [self.like(y) for y in node.outputs]
            self.builder.add(node.op, inputs, outputs, **node.attrs)
        self.versions.update(
            {(y, delay): new for y, new in zip(node.outputs, outputs, strict=True)}
        )

    def depth(self, read: _Read) -> int:
        """How many frames before the current tick's a read begins."""
        return read.delay * read.window.stride - read.window.start - self.timing.delays[read.tensor]

    def taps(self, read: _Read) -> Tensor:
        x, window, start = read.tensor, read.window, -self.depth(read)
        current = self.version(x, self.timing.delays[x])
        frame = x.frame if window.size == 1 else (window.size, *x.frame)
        result = Tensor(current.rows // window.stride, frame, x.dtype)
        if start < 0 or window.fill is not None:
            history = self.history(x, window.fill)
            current, start = history, start + history.rows - current.rows
        elif start == 0 and window.size == window.stride == window.span and self.may_alias(read):
            if window.size == 1:
                return current
            return self.builder.emit(primitives.RESHAPE, [current], result)
        geometry = dataclasses.replace(window, start=start, fill=None)
        return self.builder.emit(primitives.TAPS, [current], result, window=geometry)

    def may_alias(self, read: _Read) -> bool:
        """Whether a read of this tick's frames can be the tensor itself.

        Padding is later written in place around what a crop keeps, so nothing else may need the
        frames that it drops.
        """
        x, window = read.tensor, read.window
        if window.start == 0 and length.same(read.frames * window.stride, x.frames or 0):
            return True
        computed = x in self.producers and role_of(self.producers[x].op) in (
            Role.POINTWISE,
            Role.TILED,
        )
        return computed and len(self.readers[x]) == 1 and x not in self.graph.outputs

    def history(self, x: Tensor, fill: Fill) -> Tensor:
        """The recent frames of `x`, then this tick's. Readers share it if their fills agree."""
        first = next((r.window.fill for r in self.reads[x] if r.window.fill is not None), None)
        fill = first if fill is None else fill
        if (x, repr(fill)) not in self.histories:
            reads = [
                read
                for read in self.reads[x]
                if repr(first if read.window.fill is None else read.window.fill) == repr(fill)
            ]
            padded = [read for read in reads if read.window.fill is not None]
            left = max([0, *(-read.window.start for read in padded)])
            right = max([0, *(read.right for read in padded)])
            mirrored = {"reflect": 2 * right, "replicate": right}.get(str(fill), 0)
            depth = max(mirrored, *(self.depth(read) for read in reads))
            delay = self.timing.delays[x]
            current = self.version(x, delay)
            self.histories[x, repr(fill)] = self.builder.emit(
                primitives.REMEMBER,
                [Tensor(depth, x.frame, x.dtype, Kind.VARIABLE), current],
                Tensor(depth + current.rows, x.frame, x.dtype),
                edges=Edges(fill, delay, x.frames or 0, left, right),
            )
        return self.histories[x, repr(fill)]

    def positions(self, per_tick: int, delay: int) -> Tensor:
        scaled = [self.tick, constant(np.array(per_tick, INDEX))]
        first = primitives.reshape(primitives.framewise("mul", scaled, (), INDEX), (1,))
        offsets = constant(np.arange(per_tick, dtype=INDEX) - delay)
        row = primitives.framewise("add", [first, offsets], (per_tick,), INDEX)
        return self.builder.emit(primitives.RESHAPE, [row], Tensor(per_tick, (), INDEX))

    def source(self, node: Node, delay: int) -> Tensor:
        y = node.output
        if node.op == primitives.POSITION:
            return self.positions(self.timing.per_tick(y), delay)
        return self.builder.emit(primitives.EXPAND, [self.version(node.inputs[0], 0)], self.like(y))

    def scan(self, node: Node, delay: int) -> list[Tensor]:
        body, count = node.attrs["body"], len(node.inputs) - len(node.outputs)
        sequences = [self.version(x, delay) for x in node.inputs[:count]]
        per_tick = sequences[0].rows
        if self.timing.first_tick * per_tick < delay:
            # The slots before frame 0 hold garbage, which must not reach the carries.
            at = self.positions(per_tick, delay)
            sequences.append(
                primitives.framewise("ge", [at, constant(np.zeros((), INDEX))], (), BOOL)
            )
            body = _holding(body, count, node.source)
        carries = [self.variable(first) for first in node.inputs[count:]]
        outputs = [self.like(y) for y in node.outputs]
        self.builder.add(node.op, [*sequences, *carries], outputs, **{**node.attrs, "body": body})
        return outputs


def _holding(body: Graph, sequences: int, source: str) -> Graph:
    """A body with one more sequence: while that is false, the carries stay as they are."""
    started = Tensor(None, (), BOOL)
    with Builder(source=source, nodes=list(body.nodes)).active() as builder:
        outputs = [
            primitives.framewise(
                WHERE,
                [primitives.reshape(started, [1] * len(new.frame)), new, old],
                new.frame,
                new.dtype,
            )
            for new, old in zip(body.outputs, body.inputs[sequences:], strict=True)
        ]
        return builder.graph([*body.inputs[:sequences], started, *body.inputs[sequences:]], outputs)
