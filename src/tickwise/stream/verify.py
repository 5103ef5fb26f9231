"""Whether an offline graph makes sense. Later stages trust a graph, so every one passes here."""

import inspect
from collections.abc import Sequence

from tickwise.errors import BadInput
from tickwise.ir import TIME, Graph, Kind, Node, Role, Tensor, length
from tickwise.ops.primitives.base import need, primitive_of
from tickwise.stream import limits


def verify(graph: Graph) -> None:
    """Raises `BadInput`, or `Unsupported` for a graph past the limits."""
    limits.check_graph(graph)
    _verify_nodes(graph)
    streamed = [x.frames for x in graph.inputs if x.frames is not None]
    need(bool(streamed and graph.outputs), "a model needs a streamed input and an output")
    for frames in streamed:
        need(frames == TIME * int(length.rate(frames)), "an input's length is no multiple of T")
    need(all(y.frames is not None for y in graph.outputs), "an output has no time axis")


def _verify_nodes(graph: Graph) -> None:
    known: set[Tensor] = set()

    def define(tensors: Sequence[Tensor]) -> None:
        for y in tensors:
            need(y.kind is Kind.INTERMEDIATE and y not in known, "a tensor is written twice")
            need(y.frames is None or length.rate(y.frames) > 0, "a time axis does not grow")
            need(all(size > 0 for size in y.frame), "a tensor is empty")
            known.add(y)

    def use(tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            need(x in known or x.kind is Kind.CONSTANT, "a tensor is read before it is written")
            need(all(x.frame), "a constant is empty")

    define(graph.inputs)
    for node in graph.nodes:
        try:
            use(node.inputs)
            define(node.outputs)
            _verify_node(node)
        except BadInput as cause:
            raise BadInput(f"{node.op.name!r} in {node.source!r:.80}: {cause}") from None
    use(graph.outputs)


def _verify_node(node: Node) -> None:
    op = primitive_of(node)
    need(op.stored, "it cannot stand in a model")
    need(len(node.outputs) == 1 or bool(op.bodies and node.outputs), "it needs one output")
    try:
        inspect.signature(op.check).bind(node, *node.inputs)
    except TypeError:
        raise BadInput("it has the wrong operands or attributes") from None
    op.check(node, *node.inputs)
    for body in op.bodies:
        _verify_nodes(body)
    if op.role is not Role.TIME:
        timed = [x.frames for x in node.inputs if x.frames is not None]
        need(len(set(map(length.rate, timed))) < 2, "its operands differ in rate")
        need(
            all(y.frames == (timed[0] if timed else None) for y in node.outputs),
            "its output is not as long as its operands",
        )
