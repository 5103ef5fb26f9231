"""When each frame of each tensor can be computed.

In tick `k`, a tensor computes its frames from `k * n - delay` up to `(k + 1) * n - delay`, where
`n` is its frames per tick. A delay may be negative: padding exists before any input does.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from tickwise.ir import TIME, Graph, Length, Tensor, length
from tickwise.ops.primitives.base import primitive_of
from tickwise.ops.primitives.loops import Scan


@dataclass(frozen=True)
class Timing:
    tick: int = 1  # units of T per tick
    lead: int = 0  # empty slots before the input, so that a tick ends just as an output is ready
    delays: dict[Tensor, int] = field(default_factory=dict)
    elastic: frozenset[Tensor] = frozenset()  # made of positions alone, so ready at any delay

    def per_tick(self, tensor: Tensor) -> int:
        assert tensor.frames is not None
        return int(length.rate(tensor.frames) * self.tick)

    @cached_property
    def first_tick(self) -> int:
        """Ticks before 0 need no input; they run with the first push."""
        return min([0, *(delay // self.per_tick(x) for x, delay in self.delays.items())])


def _earliest_delay(y: Tensor, timing: Timing) -> int:
    """A frame cannot be withdrawn, so none is computed before it is known to exist."""
    ticks_run = (TIME + timing.lead) // timing.tick
    return int(length.every_value(ticks_run * timing.per_tick(y) - (y.frames or 0)).max())


def _delays(graph: Graph, tick: int, lead: int, early: bool = True) -> Timing:
    timing = Timing(tick, lead)
    delays = timing.delays
    elastic: set[Tensor] = set()
    for x in graph.inputs:
        if x.frames is not None:
            delays[x] = int(length.rate(x.frames) * lead)
    for node in graph.nodes:
        op, y = primitive_of(node), node.outputs[0]
        if y.frames is None:
            continue
        timed = [x for x in node.inputs if x.frames is not None]
        awaited = [delays[x] for x in [x for x in timed if x not in elastic] or timed]
        delay = op.delay(node, awaited, partial(_earliest_delay, y, timing))
        if op.is_framewise and elastic.issuperset(timed):
            elastic.update(node.outputs)
        delays.update(dict.fromkeys(node.outputs, delay if early else max(0, delay)))
    return Timing(tick, lead, delays, frozenset(elastic))


def smallest_tick(graph: Graph) -> int:
    tensors = [*graph.inputs, *(y for node in graph.nodes for y in node.outputs)]
    return math.lcm(*(x.frames.rate.denominator for x in tensors if isinstance(x.frames, Length)))


def timing_in_blocks(graph: Graph) -> Timing:
    """For a caller that runs ticks only on whole blocks of input: no lead, and no tick before 0."""
    return _delays(graph, smallest_tick(graph), 0, early=False)


def timing_of(graph: Graph) -> Timing:
    """The smallest tick, and the largest lead that delays no output."""
    tick = smallest_tick(graph)
    best, too_large = _delays(graph, tick, 0), tick
    while too_large - best.lead > 1:
        trial = _delays(graph, tick, (best.lead + too_large) // 2)
        if all(trial.delays[y] <= best.delays[y] for y in graph.outputs):
            best = trial
        else:
            too_large = trial.lead
    return best


def lookahead(timing: Timing, tensor: Tensor, reference: Tensor) -> int:
    """The most frames of `reference` that arrive after a frame's own place, before it is ready."""
    own, per_tick = timing.per_tick(tensor), timing.per_tick(reference)
    first_of_tick = -timing.delays[tensor]
    return max(0, per_tick - timing.delays[reference] - 1 - first_of_tick * per_tick // own)


def input_spans(graph: Graph, timing: Timing) -> dict[Tensor, np.ndarray]:
    """For each frame in a tick: where the input that it reads starts, and where it stops.

    Both count frames of the first streamed input, and leave out what a scan carries.
    """
    streamed = [x for x in graph.inputs if x.frames is not None]
    per_tick = timing.per_tick(streamed[0])
    spans: dict[Tensor, np.ndarray] = {}
    for x in streamed:
        edges = np.arange(timing.per_tick(x) + 1) * per_tick / timing.per_tick(x)
        spans[x] = np.stack([edges[:-1], edges[1:]])

    def at(x: Tensor, frames: np.ndarray) -> np.ndarray:
        ticks, phases = np.divmod(frames, timing.per_tick(x))
        return np.asarray(spans[x][:, phases] + ticks * per_tick)

    for node in graph.nodes:
        sources = [x for x in node.inputs if x in spans]
        if not sources:
            continue
        frames = np.arange(timing.per_tick(node.outputs[0]))
        read = primitive_of(node).frames_read(node, frames)
        reads = [at(x, each) for x in sources for each in read]
        span = np.stack([np.min(reads, axis=0)[0], np.max(reads, axis=0)[1]])
        spans.update(dict.fromkeys(node.outputs, span))
    return spans


def receptive_field(graph: Graph, timing: Timing) -> int | None:
    spans = input_spans(graph, timing)
    recurrences = (
        node
        for node in graph.nodes
        if isinstance(node.op, Scan) and node.op.axis == 0 and node.op.carries
    )
    if any(node.outputs[0] in spans for node in recurrences):
        return None
    widths = [np.diff(spans[y], axis=0).max() for y in graph.outputs if y in spans]
    return math.ceil(max(widths, default=0))
