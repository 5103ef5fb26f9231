"""Each primitive in PyTorch. Axis 0 may hold the frames of any number of ticks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tickwise.ir import Node, Window
from tickwise.ops import primitives
from tickwise.ops.composites.elementwise.pointwise import CAST
from tickwise.ops.table import PRIMITIVES


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def windows(x: Tensor, axis: int, window: Window, count: int) -> Tensor:
    """Replace an axis by `count` windows and their taps."""
    covered = x.narrow(axis, window.start, (count - 1) * window.stride + window.span)
    spans = covered.unfold(axis, window.span, window.stride)
    return spans[..., :: window.dilation].movedim(-1, axis + 1)


def same_rows(xs: Sequence[Tensor]) -> list[Tensor]:
    rows = max(len(x) for x in xs)
    return [x.expand(rows, *x.shape[1:]) for x in xs]


def _dense(node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    groups, depth = node.attrs["groups"], weight.ndim - 2
    if groups == 1:
        return torch.nn.functional.linear(x.flatten(-depth), weight[0].flatten(1), bias[0])
    grouped = x.unflatten(-1, (groups, -1)).movedim(-2, -depth - 1).flatten(-depth)
    matrices = weight[0].flatten(1).unflatten(0, (groups, -1))
    return torch.einsum("...gk,gok->...go", grouped, matrices).flatten(-2) + bias[0]


def _reduce(node: Node, *factors: Tensor) -> Tensor:
    combine: Any = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[node.attrs["how"]]
    result: Tensor = combine(functools.reduce(torch.mul, factors), node.attrs["axes"])
    return result


def _take(_node: Node, table: Tensor, index: Tensor) -> Tensor:
    table, index = same_rows([table, index])
    found = (index >= 0) & (index < table.shape[1])
    rows = torch.arange(len(table), device=table.device).reshape(-1, *[1] * (index.ndim - 1))
    taken = table[rows, index * found]
    missing = ~found.reshape(*found.shape, *[1] * (table.ndim - 2))
    return taken.masked_fill(missing, math.nan if table.is_floating_point() else 0)


def _attend(
    _node: Node, query: Tensor, keys: Tensor, values: Tensor, first: Tensor, stop: Tensor
) -> Tensor:
    taps = torch.arange(keys.shape[1], device=keys.device)
    hidden = (taps < first[:, None]) | (taps >= stop[:, None])
    scores = torch.einsum("nhsd,nkhd->nhsk", query, keys).masked_fill(
        hidden[:, None, None], -math.inf
    )
    return torch.einsum(
        "nhsk,nkhd->nhsd", scores.softmax(-1), values.masked_fill(hidden[..., None, None], 0)
    )


def _dividing(name: str) -> Callable[..., Tensor]:
    def divide(_node: Node, a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point():
            return torch.as_tensor(getattr(torch, name)(a, b))
        # The slots around a signal may hold zeros, which must not raise.
        return torch.where(b == 0, 0, getattr(torch, name)(a, torch.where(b == 0, 1, b)))

    return divide


_FORMS: dict[str, Callable[..., Tensor]] = {
    CAST: lambda node, x: x.to(torch_dtype(node.output.dtype)),
    primitives.RESHAPE: lambda node, x: x.reshape(-1, *node.output.frame),
    primitives.TRANSPOSE: lambda node, x: x.permute(node.attrs["order"]),
    primitives.EXPAND: lambda node, x: x.expand(-1, *node.output.frame),
    primitives.SLIDE: lambda node, x: windows(
        x, node.attrs["axis"], node.attrs["window"], node.output.frame[node.attrs["axis"] - 1]
    ),
    primitives.CONCAT: lambda node, *parts: torch.cat(same_rows(parts), node.attrs["axis"]),
    primitives.DENSE: _dense,
    primitives.REDUCE: _reduce,
    primitives.TAKE: _take,
    primitives.ATTEND: _attend,
    **{name: _dividing(name) for name in ("floor_divide", "remainder", "fmod")},
}


def form_of(node: Node) -> Callable[..., Tensor]:
    """A function from the node's inputs to its output, for any op without state."""
    if node.op in _FORMS:
        return functools.partial(_FORMS[node.op], node)
    function: Callable[..., Tensor] = getattr(torch, PRIMITIVES[node.op].torch)
    return function
