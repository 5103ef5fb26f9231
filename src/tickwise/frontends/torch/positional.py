"""Runs the part of a trace that depends on the length but not on the data."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tickwise.frontends.torch.aten import fill_kind, op_name
from tickwise.ir import Size, length
from tickwise.ops.masks import PairMask

_NOT_A_WINDOW = 1 << 24  # larger numbers are fills and open ends of slices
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
        numbers = [0]

        def note(value: Any) -> None:
            if isinstance(value, torch.Tensor) and value.numel() > 1:
                numbers.append(max(value.shape))  # a stored mask can hold any pattern
                is_index = not value.is_floating_point() and value.dtype != torch.bool
                value = value.abs().max() if is_index else 0
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = value.item()
            if isinstance(value, int | float) and abs(value) < _NOT_A_WINDOW:
                numbers.append(int(abs(value)))
            elif isinstance(value, length.Length):
                note(value.constant)

        scales: dict[Node, int] = {}
        for step in self.steps:
            name, sources = op_name(step.target), data_inputs(step)
            for source in sources:
                note(self.known.get(source))
            if name not in ("masked_fill", "where", "full"):
                torch.fx.node.map_aggregate((step.args, step.kwargs), note)
            # Divisions compound: after `position // 16`, a difference of 4 is one of 64 frames.
            own = scales[step] = max((scales.get(source, 1) for source in sources), default=1)
            operand = step.args[1] if len(step.args) > 1 else None
            operand = self.known.get(operand, operand) if isinstance(operand, Node) else operand
            if own > 1 and isinstance(operand, int):
                note(own * (abs(operand) + 1))
            if name in ("floor_divide", "div") and isinstance(operand, int | float):
                scales[step] = own * max(1, int(abs(operand)) if math.isfinite(operand) else 1)
        return max(numbers)

    def mask(self) -> PairMask:
        return PairMask(functools.lru_cache(4)(self.run), self.largest_number())


def only_rearranges(node: Node, moving: Collection[Node]) -> bool:
    """Whether each entry of the result is at most one of `moving`, times and plus constants."""
    name, sources = op_name(node.target), [x for x in data_inputs(node) if x in moving]
    if name in ("cat", "add", "mul"):
        return len(sources) == 1 and node.args.count(sources[0]) <= 1
    return name in _REARRANGING and sources == [node.args[0]]
