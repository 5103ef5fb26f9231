"""Estimates the cycles of a step, to tell calls that end at once from those that may not.

It leans towards too many, and only has to be right within a factor of a few.
"""

import math

from tickwise.ir import FLOAT, Graph, Node, Role
from tickwise.ops.primitives.base import common_frame
from tickwise.ops.primitives.history import Remember
from tickwise.ops.primitives.loops import Scan
from tickwise.ops.primitives.pointwise import Pointwise
from tickwise.ops.primitives.products import Attend, Dense, Reduce

_CALL_CYCLES = 10
_COSTLY_CYCLES = 20  # of a function such as `tanh`, on one vector
_SCALAR_CYCLES = 30  # for one element, which may go through libm or a table
_BYTES_PER_CYCLE = 8  # of weights that are not in the nearest caches


def cycles(graph: Graph, lanes: int, items: int = 1) -> float:
    """For one run of a graph, where `items` runs share each load of a weight."""
    return sum(
        _CALL_CYCLES + _cycles(node, lanes, items)
        for node in graph.nodes
        if node.op.role is not Role.VIEW and not isinstance(node.op, Remember)
    ) + sum(x.nbytes / _BYTES_PER_CYCLE for x in graph.outputs)


def _cycles(node: Node, lanes: int, items: int) -> float:
    op, y = node.op, node.outputs[0]
    elements = y.rows * y.frame_size
    if isinstance(op, Scan):
        return y.rows * math.prod(y.frame[: op.axis]) * cycles(op.body, lanes)
    if isinstance(op, Dense):
        weight = node.inputs[1]
        products = elements * math.prod(weight.frame[1:])
        return products / lanes + weight.nbytes / _BYTES_PER_CYCLE / items
    if isinstance(op, Reduce):
        terms = y.rows * math.prod(common_frame(node.inputs))
        return 2 * terms / (min(lanes, 4) if y.dtype == FLOAT else 1)
    if isinstance(op, Attend):
        query, keys, values = node.inputs[:3]
        per_query = (keys.frame_size + values.frame_size) / 2 + 4 * math.prod(keys.frame[:2])
        return y.rows * query.frame[1] * per_query
    if isinstance(op, Pointwise) and op.has_vector_form(node):
        return elements * (0.25 + _COSTLY_CYCLES * op.costly / lanes)
    return elements * (0.25 if op.role is Role.JOIN else _SCALAR_CYCLES)
