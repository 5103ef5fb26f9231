"""Rewrites an offline graph into the graph of one tick, with histories and carries as variables."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from tickwise.ir import (
    BOOL,
    INDEX,
    Fill,
    Graph,
    Kind,
    Node,
    Role,
    Size,
    Tensor,
    Window,
    constant,
    length,
)
from tickwise.ir.model import Model
from tickwise.ops import primitives
from tickwise.ops.builder import Builder
from tickwise.ops.primitives.base import primitive_of
from tickwise.ops.primitives.history import Remember, Taps
from tickwise.ops.primitives.loops import Scan
from tickwise.ops.primitives.pointwise import ADD, GE, MUL, Where
from tickwise.ops.primitives.time import Position, Repeat, TimeWindow, Unfold
from tickwise.ops.primitives.views import Expand, Reshape
from tickwise.stream.machine import TICK, Machine
from tickwise.stream.timing import Timing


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


def streamify(model: Model, timing: Timing) -> Machine:
    return _Streamifier(model.graph, timing).run(None if model.limit is None else model.limit.total)


class _Streamifier:
    def __init__(self, graph: Graph, timing: Timing) -> None:
        self.graph, self.timing = graph, timing
        self.builder = Builder()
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

    def run(self, limit: int | None) -> Machine:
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
        step = self.builder.graph([TICK, *inputs], outputs)
        used = {x for node in step.nodes for x in node.inputs}
        variables = tuple(variable for variable in self.first_values if variable in used)
        setup = Graph(
            tuple(x for x in graph.inputs if x.frames is None),
            graph.nodes,
            tuple(self.first_values[variable] for variable in variables),
        )
        return Machine(
            setup.pruned(),
            step,
            variables,
            timing=timing,
            input_rates=tuple(int(length.rate(x.frames or 0)) for x in streamed),
            output_delays=tuple(timing.delays[y] for y in graph.outputs),
            output_lengths=tuple(y.frames or 0 for y in graph.outputs),
            limit=limit,
        )

    def reads_of(self, node: Node) -> list[_Read]:
        y = node.outputs[0]
        if y.frames is None or isinstance(node.op, Unfold):
            return []
        delay = self.timing.delays[y]
        if isinstance(node.op, TimeWindow):
            return [_Read(node.inputs[0], node.op.window, delay, y.frames)]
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
        y = node.outputs[0]
        match node.op:
            case TimeWindow():
                outputs = [self.taps(*self.reads_of(node))]
            case Unfold():
                x = self.version(node.inputs[0], self.timing.delays[node.inputs[0]])
                outputs = [self.builder.emit(Reshape(), [x], self.like(y))]
            case Position():
                outputs = [self.positions(self.timing.per_tick(y), delay)]
            case Repeat():
                x = self.version(node.inputs[0], delay)
                outputs = [self.builder.emit(Expand(), [x], self.like(y))]
            case Scan(axis=0):
                outputs = self.scan(node.op, node, delay)
            case _:
                assert primitive_of(node).is_framewise
                inputs = [self.version(x, delay) for x in node.inputs]
                outputs = [self.like(y) for y in node.outputs]
                self.builder.add(node.op, inputs, outputs)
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
            return self.builder.emit(Reshape(), [current], result)
        geometry = dataclasses.replace(window, start=start, fill=None)
        return self.builder.emit(Taps(geometry), [current], result)

    def may_alias(self, read: _Read) -> bool:
        """Whether a read of this tick's frames can be the tensor itself.

        Padding is later written in place around what a crop keeps, so nothing else may need the
        frames that it drops.
        """
        x, window = read.tensor, read.window
        if window.start == 0 and length.same(read.frames * window.stride, x.frames or 0):
            return True
        computed = x in self.producers and self.producers[x].op.role in (Role.POINTWISE, Role.TILED)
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
                Remember(fill, delay, x.frames or 0, left, right),
                [Tensor(depth, x.frame, x.dtype, Kind.VARIABLE), current],
                Tensor(depth + current.rows, x.frame, x.dtype),
            )
        return self.histories[x, repr(fill)]

    def positions(self, per_tick: int, delay: int) -> Tensor:
        scaled = [TICK, constant(np.array(per_tick, INDEX))]
        first = primitives.reshape(primitives.framewise(MUL, scaled, (), INDEX), (1,))
        offsets = constant(np.arange(per_tick, dtype=INDEX) - delay)
        row = primitives.framewise(ADD, [first, offsets], (per_tick,), INDEX)
        return self.builder.emit(Reshape(), [row], Tensor(per_tick, (), INDEX))

    def scan(self, op: Scan, node: Node, delay: int) -> list[Tensor]:
        offline, firsts, static = op.split(node.inputs)
        sequences = [self.version(x, delay) for x in offline]
        per_tick = sequences[0].rows
        if self.timing.first_tick * per_tick < delay:
            # The slots before frame 0 hold garbage, which must not reach the carries.
            at = self.positions(per_tick, delay)
            sequences.append(
                primitives.framewise(GE, [at, constant(np.zeros((), INDEX))], (), BOOL)
            )
            op = _holding(op, node.source)
        carries, captured = map(self.variable, firsts), (self.version(x, delay) for x in static)
        outputs = [self.like(y) for y in node.outputs]
        self.builder.add(op, [*sequences, *carries, *captured], outputs)
        return outputs


def _holding(op: Scan, source: str) -> Scan:
    """A scan with one more sequence: while that is false, the carries stay as they are."""
    started, body = Tensor(None, (), BOOL), op.body
    items, carries, captured = op.split(body.inputs)
    computed, outputs = body.outputs[: op.carries], body.outputs[op.carries :]
    with Builder(source=source, nodes=list(body.nodes)).active() as builder:
        held = []
        for new, old in zip(computed, carries, strict=True):
            mask = primitives.reshape(started, [1] * len(new.frame))
            held.append(primitives.framewise(Where(), [mask, new, old], new.frame, new.dtype))
        # Outputs are garbage until then, so one that is also a carry need not be stored twice.
        same = dict(zip(computed, held, strict=True))
        results = [*held, *(same.get(y, y) for y in outputs)]
        body = builder.graph([*items, started, *carries, *captured], results)
    return dataclasses.replace(op, body=body, sequences=op.sequences + 1)
