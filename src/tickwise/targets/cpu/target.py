"""What one build is tuned for: the CPU's vectors, and how much work a step takes on at once."""

import math
from dataclasses import dataclass

from tickwise.ir import Graph
from tickwise.ops.primitives.history import Remember
from tickwise.ops.primitives.products import Dense
from tickwise.plan.fuse import is_view
from tickwise.stream.machine import Machine

_ENOUGH_ROWS = 48  # to reuse each weight load; a multiple of every tile height
_MOST_TICKS = 384
_TENSOR_BYTES = 96 << 10  # keeps the few tensors that are live at once in a core's own cache


@dataclass(frozen=True)
class Target:
    lanes: int
    registers: int

    @property
    def load_cycles(self) -> float:
        """As measured in tiles: 512-bit broadcasts load at half the rate of narrower ones."""
        return 1 if self.lanes == 16 else 0.5

    @property
    def shuffle_cycles(self) -> float:
        """To add neighbouring lanes of two vectors; AVX2 only shuffles within halves."""
        return 4 if self.lanes == 8 else 2


@dataclass(frozen=True)
class Batch:
    """A step computes up to `items` ticks: at most `ticks` each, of at most `streams` streams."""

    ticks: int = 1
    streams: int = 1
    items: int = 1

    @property
    def pooled(self) -> bool:
        return self.streams > 1


def _weight_bytes(graph: Graph) -> int:
    own = sum(node.inputs[1].nbytes for node in graph.nodes if isinstance(node.op, Dense))
    return own + sum(_weight_bytes(n.op.body) for n in graph.nodes if n.op.bodies)


def _most_items(graph: Graph) -> int:
    computed = [
        y
        for node in graph.nodes
        if not is_view(node) and not isinstance(node.op, Remember)
        for y in node.outputs
    ]
    widest = max(x.nbytes for x in (*graph.inputs, *computed))
    return max(1, max(_TENSOR_BYTES, _weight_bytes(graph) // 4) // widest)


def multiply_adds(graph: Graph) -> int:
    """A rough cost of one tick."""
    total = 0
    for node in graph.nodes:
        y = node.outputs[0]
        depth = math.prod(node.inputs[1].frame[1:]) if isinstance(node.op, Dense) else 4
        if node.op.bodies:
            total += multiply_adds(node.op.body) * y.rows * math.prod(y.frame[: node.op.axis])
        elif not is_view(node) and not isinstance(node.op, Remember):
            total += y.rows * y.frame_size * depth
    return total


def for_stream(machine: Machine, chunk_units: int | None) -> Batch:
    wanted = _ENOUGH_ROWS if chunk_units is None else -(-chunk_units // machine.timing.tick)
    most = min(_MOST_TICKS, _most_items(machine.step))
    ticks = -(-wanted // -(-wanted // most))  # equal runs, so that none is a small remainder
    return Batch(ticks, 1, ticks)


def for_long_input(machine: Machine) -> Batch:
    return for_stream(machine, _MOST_TICKS * machine.timing.tick)


def is_recurrent(machine: Machine) -> bool:
    return bool(machine.carries)


def for_pool(machine: Machine, stream: Batch) -> Batch:
    """Streams are computed together unless one alone already fills the tiles."""
    items = min(_ENOUGH_ROWS, _most_items(machine.step))
    if items <= stream.ticks and stream.ticks > _ENOUGH_ROWS and not is_recurrent(machine):
        return stream
    return Batch(stream.ticks, items, max(items, stream.ticks))
