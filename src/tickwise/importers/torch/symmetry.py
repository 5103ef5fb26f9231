"""Proves that no result shows in which order a `topk` with `sorted=False` gave its entries.

It follows each tensor that another order would change. Such a tensor lies in memory as
[rows, entries, inner], and only its entries would trade places, until a sum over them.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from tickwise.importers.torch.aten import is_random, op_name
from tickwise.torch_private import is_known

_KEEP_LAYOUT = """view reshape _unsafe_view flatten unsqueeze squeeze clone contiguous to _to_copy
    type_as""".split()
_READ_NO_VALUES = ("sym_size", "sym_numel", "_assert_tensor_metadata", "empty_like", "zeros_like")


def order_is_unseen(topk: Node, dim: int) -> bool:
    example = topk.meta["val"][0]
    if not example.ndim or is_known(example.shape[dim] == 1):
        return True
    if dim % example.ndim != example.ndim - 1 or not isinstance(example.shape[-1], int):
        return False
    entries = _Entries(example.shape[-1], example.numel())
    entries.found[topk] = 1
    for node in topk.graph.nodes:
        reads = any(x in entries.found for x in node.all_input_nodes)
        if not reads or op_name(node.target) in _READ_NO_VALUES:
            continue
        if node.op != "call_function" or not entries.follow(node):
            return False
    return True


class _Entries:
    def __init__(self, count: int, total: Any) -> None:
        self.count, self.total = count, total
        # The size of `inner`, or a role between a sort and its undoing. `routing.py` proves that
        # those ops treat each row by itself.
        self.found: dict[Node, int | str] = {}

    def follow(self, node: Node) -> bool:
        """Whether the node is known to treat all entries alike."""
        name, found = op_name(node.target), self.found
        args: Any = node.args
        moved = [x for x in node.all_input_nodes if x in found]
        if any(isinstance(found[x], str) for x in moved):
            return self._follow_sorted(node, name, moved)
        if node.target is operator.getitem or (name in _KEEP_LAYOUT and moved == [args[0]]):
            return self._note(node, found[args[0]])
        if name == "sort" and args[0].meta["val"].ndim == 1 == found[args[0]]:
            found[node] = "sort"
            return not isinstance(self.total, int)
        axes = {self._axis(x) for x in moved}
        if len(axes) > 1 or (axis := axes.pop()) is None:
            return False
        along = (axis, axis + moved[0].meta["val"].ndim)
        if name == "sum":
            return len(args) > 1 and args[1] in ([along[0]], [along[1]])
        if name in ("gather", "scatter") and moved == [args[2]] and args[0] not in found:
            if name == "scatter":
                return args[1] in along and isinstance(args[3], int | float)
            return args[1] in along and self._note(node, found[args[2]])
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or is_random(node.target):
            return False
        others = (getattr(x.meta["val"], "shape", ()) for x in {*node.all_input_nodes} - {*moved})
        is_even = all(len(shape) < -axis or is_known(shape[axis] == 1) for shape in others)
        return is_even and self._note(node, math.prod(node.meta["val"].shape[axis:][1:]))

    def _follow_sorted(self, node: Node, name: str, moved: list[Node]) -> bool:
        args: Any = node.args
        roles = [self.found[x] for x in moved]
        match name, roles:
            case ("getitem", ["sort"]):
                self.found[node] = "order" if args[1] else "rows"
            case ("floor_divide", ["order"]) if args[1] == self.count:
                self.found[node] = "sources"
            case ("index", ["sources"]) if args[1] == moved:
                self.found[node] = "rows"
            case ("index_copy" | "index_put", ["order", "rows"]):
                return self._note(node, math.prod(node.meta["val"].shape[1:]))
            case _:
                self.found[node] = "rows"
                return set(roles) == {"rows"}
        return True

    def _note(self, node: Node, inner: Any) -> bool:
        self.found[node] = inner
        return isinstance(inner, int) and is_known(node.meta["val"].numel() == self.total * inner)

    def _axis(self, node: Node) -> int | None:
        """That of the entries, counted from the end, if they have one to themselves."""
        shape = node.meta["val"].shape
        for axis in range(-len(shape), 0):
            inner = math.prod(shape[axis:][1:])
            if is_known(shape[axis] == self.count) and is_known(inner == self.found[node]):
                return axis
        return None
