"""Chooses how many ticks and streams a step computes at once, for each use of a machine."""

import math

from tickwise.ir import Graph, Node, Role
from tickwise.ops.primitives.history import Remember
from tickwise.ops.primitives.loops import Scan
from tickwise.ops.primitives.products import Dense
from tickwise.plan.target import Batch
from tickwise.stream.machine import Machine

_ENOUGH_ROWS = 48  # to reuse each weight load; a multiple of every tile height
_UNCACHED_BYTES = 1 << 20  # fewer weights stay in a core's own cache, and cost little to read again
_WEIGHTS_PER_RING = 6
_MOST_TICKS = 384
_MOST_MULTIPLY_ADDS = 1 << 30  # in a step for a long input, since Ctrl-C waits for its end
_TENSOR_BYTES = 96 << 10  # keeps the few tensors that are live at once in a core's own cache


def _computes(node: Node) -> bool:
    return node.op.role is not Role.VIEW and not isinstance(node.op, Remember)


def _most_items(graph: Graph) -> int:
    computed = [y for node in graph.nodes if _computes(node) for y in node.outputs]
    widest = max(x.nbytes for x in (*graph.inputs, *computed))
    return max(1, max(_TENSOR_BYTES, _matrix_bytes(graph) // 4) // widest)


def _matrix_bytes(graph: Graph) -> int:
    """As float32, so that their format does not change the size of a stream's state."""
    return sum(node.inputs[1].nbytes for node in graph.walk() if isinstance(node.op, Dense))


def multiply_adds(graph: Graph) -> int:
    """A rough cost of one tick."""
    total = 0
    for node in filter(_computes, graph.nodes):
        op, y = node.op, node.outputs[0]
        if isinstance(op, Scan):
            total += multiply_adds(op.body) * y.rows * math.prod(y.frame[: op.axis])
        else:
            depth = math.prod(node.inputs[1].frame[1:]) if isinstance(op, Dense) else 4
            total += y.rows * y.frame_size * depth
    return total


def for_stream(machine: Machine, chunk_units: int | None) -> Batch:
    wanted = _ENOUGH_ROWS if chunk_units is None else -(-chunk_units // machine.timing.tick)
    most = min(_MOST_TICKS, _most_items(machine.step))
    ticks = -(-wanted // -(-wanted // most))  # equal runs, so that none is a small remainder
    return Batch(ticks, 1, ticks)


def with_room(machine: Machine, batch: Batch) -> Batch:
    """For pushes longer than the usual one, so that these too read each weight only once.

    Each further tick makes the rings longer, and those must stay small beside the weights.
    """
    weights, growth = _matrix_bytes(machine.step), sum(h.new.nbytes for h in machine.histories)
    affordable = weights // _WEIGHTS_PER_RING // max(growth, 1)
    ticks = min(_ENOUGH_ROWS, _most_items(machine.step), affordable)
    if weights < _UNCACHED_BYTES or ticks < max(4, 2 * batch.ticks):
        return batch
    return Batch(ticks, 1, ticks, batch.ticks)


def for_long_input(machine: Machine) -> Batch:
    affordable = _MOST_MULTIPLY_ADDS // max(1, multiply_adds(machine.step))
    ticks = min(_MOST_TICKS, max(_ENOUGH_ROWS, affordable))
    return for_stream(machine, ticks * machine.timing.tick)


def for_pool(machine: Machine, stream: Batch) -> Batch:
    """Streams are computed together unless one alone already fills the tiles."""
    items = min(_ENOUGH_ROWS, _most_items(machine.step))
    if items <= stream.ticks and stream.ticks > _ENOUGH_ROWS and not machine.is_recurrent:
        return stream
    return Batch(stream.ticks, items, max(items, stream.ticks))
