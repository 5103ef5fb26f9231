"""Finds the nodes of a trace at which half precision is part of the meaning.

Constants are computed as the model has it. Every other half-precision tensor becomes float32.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from tickwise.errors import Refusal, unsupported
from tickwise.importers import halves
from tickwise.importers.torch.aten import HALVES, named_arguments, op_name
from tickwise.importers.torch.capture import Capture
from tickwise.importers.torch.positional import data_inputs

_CASTS = ("to", "_to_copy", "type_as")
_BOUNDED = ("sin", "cos", "tanh", "sigmoid", "softmax", "sign", "one_hot", "polar", "reciprocal")
_SIZED_BY_FIRST = ("embedding", "index", "index_select", "gather", "div")


def refusals(traced: Capture) -> dict[Node, Refusal]:
    varying = {*traced.user_inputs}
    counts = {x for x in varying if _dtype(x) in (torch.int32, torch.int64)}
    own = {_dtype(x) for x in varying}  # the formats that the model's inputs and layers have
    scans = {_body(node): node for node in traced.needed if op_name(node.target) == "scan"}
    weights: set[Node] = set()  # the constants that were stored in their dtype, not cast to it
    for node in _with_bodies(traced.needed):
        sources = data_inputs(node)
        if (outer := _operand_behind(node, scans)) is not None:
            for group in (varying, counts, weights):
                group |= {node} if outer in group else set()
            continue
        if traced.is_size(node) or varying.intersection(node.all_input_nodes):
            varying.add(node)
            own |= {_dtype(x) for x in sources if x in weights}
            if _is_count(node, counts):
                counts.add(node)
        elif node.op == "placeholder" or _derives_from(node, weights.intersection(sources)):
            weights.add(node)
    found = {node: _refusal(node, own, counts) for node in varying if node.op == "call_function"}
    return {node: refusal for node, refusal in found.items() if refusal}


def _body(scan: Any) -> torch.fx.Graph:
    graph: torch.fx.Graph = getattr(scan.graph.owning_module, scan.args[0].target).graph
    return graph


def _with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from _body(node).nodes if op_name(node.target) == "scan" else ()


def _operand_behind(node: Node, scans: dict[torch.fx.Graph, Any]) -> Any:
    """For an input of a scan's body. A carry varies as the scan does."""
    if node.op != "placeholder" or (scan := scans.get(node.graph)) is None:
        return None
    operands = [*[scan] * len(scan.args[1]), *scan.args[2], *scan.args[3]]
    return operands[[*node.graph.nodes].index(node)]


def _dtype(node: Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _derives_from(node: Node, weights: set[Node]) -> bool:
    """Without a cast. A list of tensors has no dtype."""
    return any(_dtype(x) == _dtype(node) or None in (_dtype(x), _dtype(node)) for x in weights)


def _is_count(node: Node, counts: set[Node]) -> bool:
    """Whether its values may grow with the length."""
    name, dtype = op_name(node.target), _dtype(node)
    if dtype == torch.bool or name in (*_BOUNDED, "scan"):
        return False
    if name in ("cumsum", "cumprod"):
        x = node.all_input_nodes[0].meta["val"]
        axis = named_arguments(node.target, node.args, node.kwargs)["dim"]
        if x.ndim and isinstance(x.shape[axis], torch.SymInt):
            return True
    sources = data_inputs(node)
    if name == "div" and op_name(sources[0].target) == "cumsum" and counts & {*sources[1:]}:
        return False  # a running mean
    return name in ("arange", "round_numbers") or not counts.isdisjoint(
        sources[: 1 if name in _SIZED_BY_FIRST else None]
    )


def _refusal(node: Node, own: set[Any], counts: set[Node]) -> Refusal | None:
    name, dtype, sources = op_name(node.target), _dtype(node), data_inputs(node)
    if dtype not in HALVES:
        return None
    is_cast = all(_dtype(x) not in (dtype, None) for x in sources)
    if is_cast and dtype not in own:
        return halves.rounds_on_purpose(dtype)
    if node in counts:
        return halves.counts(dtype)
    uses = [user for user in node.users if op_name(user.target) != "_assert_tensor_metadata"]
    is_undone = all(op_name(y.target) in _CASTS and _dtype(y) != dtype for y in uses)
    if name in _CASTS and is_cast and is_undone:
        return halves.rounds_on_purpose(dtype)
    if name == "nan_to_num":
        given = named_arguments(node.target, node.args, node.kwargs)
        if given["posinf"] is None or given["neginf"] is None:
            return unsupported(
                f"replaces infinity by the largest {dtype}", "pass `posinf` and `neginf`"
            )
    return None
