"""Rows that a mixture of experts sorts by expert, transforms in groups, and puts back in order.

A sort over time cannot stream. But if all that happens before it is undone treats each row by
itself, the rows may as well stay where they are.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Node

from tickwise.errors import Refusal
from tickwise.importers.torch.aten import named_arguments, op_name
from tickwise.ir import length
from tickwise.ops.array import Array, lift
from tickwise.ops.composites.indexing.gather import take
from tickwise.ops.composites.indexing.sequences import Joined, each_part
from tickwise.ops.composites.indexing.shapes import repeat_interleave
from tickwise.ops.composites.products.linear import matmul

_VIEWS = ("view", "reshape", "_unsafe_view", "flatten", "clone", "contiguous", "squeeze")
_EXACT = (torch.float32, torch.float64, torch.int32, torch.int64)  # for the number of an expert


@dataclass(frozen=True)
class Sorted(Joined):
    """Its one part holds the rows in their first order. Its `refusal` tells one sort from another.

    The other roles are the sorted keys, the sort's indices divided by `number`, and how many rows
    each of `number` groups has or where it ends. Their part only gives them a shape.
    """

    keys: Array
    choices: int  # each key is an index into this many
    role: Literal["rows", "keys", "order", "counts", "ends"] = "rows"
    number: int = 1

    def map(self, function: Callable[[Array], Array]) -> "Sorted":
        return dataclasses.replace(self, parts=(function(self.parts[0]),))

    def holding(self, rows: Array) -> "Sorted":
        if rows.time_axis != 0 or not length.same(rows.shape[0], self.keys.shape[0]):
            raise self.refusal
        return Sorted((rows.isolated(0),), self.refusal, self.keys, self.choices)


def sorted_choices(node: Node, values: dict[Node, Any], refusal: Refusal) -> list[Sorted] | None:
    """The results of a node, if it sorts a sequence of indices such as those of a `topk`."""
    if op_name(node.target) != "sort":
        return None
    given = named_arguments(node.target, node.args, node.kwargs)
    keys, choices = values.get(given["self"]), _choices(given["self"])
    if given["descending"] or not choices or not isinstance(keys, Array) or keys.rank != 1:
        return None
    if keys.time_axis is None or keys.axes[0][0] != 0:
        return None
    keys = keys.isolated(0)
    values_in_order = Sorted((keys,), refusal, keys, choices, "keys")
    return [values_in_order, dataclasses.replace(values_in_order, role="order")]


def _choices(node: Any) -> int | None:
    while node.args and op_name(node.target) in _VIEWS:
        node = node.args[0]
    if node.target is operator.getitem and node.args[1] == 1:
        node = node.args[0]
    if not node.args or op_name(node.target) not in ("topk", "max", "argmax"):
        return None
    given = named_arguments(node.target, node.args, node.kwargs)
    size = None if given.get("dim") is None else given["self"].meta["val"].shape[given["dim"]]
    return size if isinstance(size, int) else None


def on_sorted(op: str, lowering: Callable[..., Any], given: Sequence[Any], dtype: Any) -> Any:
    """Lower an op that has `Sorted` values among its arguments, and a result of this dtype."""
    flat = [x for item in given for x in (item if isinstance(item, list | tuple) else [item])]
    first, *others = [x for x in flat if isinstance(x, Joined)]
    if not isinstance(first, Sorted) or any(x.refusal is not first.refusal for x in others):
        raise first.refusal
    match op, given:
        case ("to" | "_to_copy", (Sorted(role="keys" | "counts" | "ends"), *_)) if dtype in _EXACT:
            return first
        case ("floor_divide", (Sorted(role="order", number=1), int(copies))) if copies > 0:
            return dataclasses.replace(first, number=copies)
        case ("index", (Array(time_axis=0) as x, [Sorted(role="order")])):
            return first.holding(repeat_interleave(x, first.number, 0))
        case ("histc", (Sorted(role="keys"), groups, 0, last)) if groups == last + 1:
            if groups >= max(first.choices, 2):
                return dataclasses.replace(first, role="counts", number=groups)
        case ("cumsum", (Sorted(role="counts"), *_)) if dtype in _EXACT:
            return dataclasses.replace(first, role="ends")
        case (
            "_grouped_mm" | "transformers::grouped_mm_fallback",
            (Sorted(role="rows", rank=2), weights, Sorted(role="ends", number=groups), *rest),
        ) if weights.shape[0] == groups and len(weights.shape) == 3 and len(others) == 1:
            if all(option is None for option in rest):
                own = take(lift(weights), 0, first.keys)
                return first.holding(matmul(first.parts[0].unsqueeze(1), own).squeeze(1))
        case ("index_copy", (x, 0, Sorted(role="order", number=1), Sorted(role="rows") as y)) | (
            "index_put",
            (x, [Sorted(role="order", number=1)], Sorted(role="rows") as y, False),
        ) if len(x.shape) == y.rank and all(map(length.same, x.shape, y.shape)):
            return y.parts[0]
    if any(isinstance(x, Sorted) and x.role not in ("rows", "keys") for x in flat):
        raise first.refusal
    if op == "empty_like":
        return lowering(first.parts[0], *given[1:])
    result = each_part(lowering, given)
    if isinstance(result, list):
        return [first.holding(*y.parts) for y in result]
    return first.holding(*result.parts)
