"""Runs the part of a trace that depends on the length but not on the data."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tickwise.importers import reach
from tickwise.importers.torch.aten import fill_kind, op_name
from tickwise.ir import Size, length
from tickwise.ops.composites.attention.masks import PairMask

_REARRANGING = """alias clone constant_pad_nd contiguous div gather masked_fill pad permute reshape
    slice squeeze transpose unsqueeze view view_as _unsafe_view""".split()


def data_inputs(node: Node) -> list[Node]:
    """The nodes whose values, not just shapes, a node reads."""
    if op_name(node.target) in ("sym_size", "sym_numel"):
        return []
    if op_name(node.target) in ("view_as", "reshape_as", "expand_as", "type_as"):
        return node.all_input_nodes[:1]
    if fill_kind(op_name(node.target)) is not None:
        return [source for source in node.all_input_nodes if source is not node.args[0]]
    return node.all_input_nodes


class Recipe:
    """The steps that compute a node. `known` holds the constants and lengths among them.

    They start over at `seed`, whose value is then given.
    """

    def __init__(
        self,
        node: Node,
        known: Mapping[Node, Any],
        size_of: Callable[[Any], Size],
        seed: Node | None = None,
    ) -> None:
        self.node, self.known, self.size_of, self.seed = node, known, size_of, seed
        needed, waiting = set(), [node]
        while waiting:
            if (step := waiting.pop()) not in needed and step not in known and step is not seed:
                needed.add(step)
                waiting += data_inputs(step)
        self.steps = [step for step in node.graph.nodes if step in needed]

    def shape(self, node: Node, total: int) -> list[int]:
        return [length.value_at(self.size_of(size), total) for size in node.meta["val"].shape]

    def run(self, total: int, seed_value: np.ndarray | None = None) -> np.ndarray:
        results: dict[Node, Any] = {}
        if self.seed is not None:
            like = self.seed.meta["val"]
            results[self.seed] = (
                torch.zeros(self.shape(self.seed, total), device=like.device)
                if seed_value is None
                else torch.from_numpy(seed_value).to(like.device)
            )

        def value(source: Node) -> Any:
            if source in results:
                return results[source]
            if source in self.known:
                item = self.known[source]
                return length.value_at(item, total) if isinstance(item, length.Length) else item
            like = source.meta["val"]  # only its shape is read
            empty = torch.empty((), dtype=like.dtype, device=like.device)
            return empty.expand(self.shape(source, total))

        for step in self.steps:
            args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), value)
            results[step] = step.target(*args, **kwargs)
        return np.asarray(results[self.node].cpu().numpy())

    def largest_number(self) -> int:
        return reach.furthest_reach(map(self.as_step, self.steps))

    def as_step(self, node: Node) -> reach.Step:
        name, given = op_name(node.target), list[Any]()
        args: Any = torch.fx.node.map_arg((node.args, node.kwargs), self.known.get)
        torch.fx.node.map_aggregate(args, given.append)
        constants = [array for value in given if (array := _as_array(value)) is not None]
        divisor = 1.0
        if name in ("floor_divide", "div", "mul") and constants and constants[-1].size == 1:
            number = abs(constants[-1].item())
            divisor = reach.divisor_of(number) if name == "mul" else number
        may_fill = name in ("masked_fill", "where") or fill_kind(name) is not None
        return reach.Step(node, data_inputs(node), constants, may_fill, divisor)

    def mask(self) -> PairMask:
        return PairMask(functools.lru_cache(4)(self.run), self.largest_number())


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    number = value.constant if isinstance(value, length.Length) else value
    return np.array(number) if isinstance(number, int | float) else None


def only_rearranges(node: Node, moving: Collection[Node]) -> bool:
    """Whether each entry of the result is at most one of `moving`, times and plus constants."""
    name, sources = op_name(node.target), [x for x in data_inputs(node) if x in moving]
    if name in ("cat", "add", "mul"):
        return len(sources) == 1 and node.args.count(sources[0]) <= 1
    return name in _REARRANGING and sources == [node.args[0]]
