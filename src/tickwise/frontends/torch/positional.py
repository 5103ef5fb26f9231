"""Runs the part of a trace that depends on the length but not on the data."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tickwise.frontends.torch.aten import fill_kind, op_name
from tickwise.ir import Size, length
from tickwise.ops.masks import PairMask

_NOT_A_WINDOW = 1 << 24  # larger numbers are fills and open ends of slices


def data_inputs(node: Node) -> list[Node]:
    """The nodes whose values, not just shapes, a node reads."""
    if op_name(node.target) in ("sym_size", "sym_numel"):
        return []
    if fill_kind(op_name(node.target)) is not None:
        return [source for source in node.all_input_nodes if source is not node.args[0]]
    return node.all_input_nodes


def pair_mask(node: Node, known: Mapping[Node, Any], size_of: Callable[[Any], Size]) -> PairMask:
    """`known` holds the constants and lengths among the node's ancestors."""
    numbers = [0]
    scales: dict[Node, int] = {}
    steps: dict[Node, None] = {}

    def note(value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.numel() > 1:
            numbers.append(max(value.shape))  # a stored mask can hold any pattern
            value = (
                0 if value.is_floating_point() or value.dtype == torch.bool else value.abs().max()
            )
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, int | float) and abs(value) < _NOT_A_WINDOW:
            numbers.append(int(abs(value)))
        elif isinstance(value, length.Length):
            note(value.constant)

    def visit(step: Node) -> None:
        if step in steps:
            return
        if step in known:
            note(known[step])
            return
        for source in data_inputs(step):
            visit(source)
        if op_name(step.target) not in ("masked_fill", "where", "full"):
            torch.fx.node.map_aggregate((step.args, step.kwargs), note)
        steps[step] = None

    visit(node)
    # Divisions compound: after `position // 16`, a difference of 4 is one of 64 frames.
    for step in steps:
        own = scales[step] = max((scales.get(source, 1) for source in data_inputs(step)), default=1)
        operand = step.args[1] if len(step.args) > 1 else None
        operand = known.get(operand, operand) if isinstance(operand, Node) else operand
        if own > 1 and isinstance(operand, int):
            note(own * (abs(operand) + 1))
        if op_name(step.target) in ("floor_divide", "div") and isinstance(operand, int | float):
            scales[step] = own * max(1, int(abs(operand)) if math.isfinite(operand) else 1)

    @functools.lru_cache(4)
    def at(total: int) -> np.ndarray:
        results: dict[Node, Any] = {}

        def value(source: Node) -> Any:
            if source in results:
                return results[source]
            if source in known:
                item = known[source]
                return length.value_at(item, total) if isinstance(item, length.Length) else item
            like = source.meta["val"]  # only its shape is read
            shape = [length.value_at(size_of(size), total) for size in like.shape]
            return torch.empty((), dtype=like.dtype, device=like.device).expand(shape)

        for step in steps:
            args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), value)
            results[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return np.asarray(results[node].cpu().numpy())

    return PairMask(at, max(numbers))
