"""How a model nests its inputs and outputs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node


class _FlatInputs(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, form: list[Any]) -> None:
        super().__init__()
        self.model, self.form = model, form

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(*_refilled(self.form, iter(inputs)))


def _refilled(nest: Any, items: Iterator[Any]) -> Any:
    if not isinstance(nest, tuple | list):
        return next(items)
    return getattr(nest, "_make", type(nest))([_refilled(each, items) for each in nest])


def _flat(nest: Any) -> list[Any]:
    return [x for each in nest for x in _flat(each)] if isinstance(nest, tuple | list) else [nest]


def with_flat_inputs(model: Any, example: Any) -> tuple[Any, Any]:
    """Arguments such as an LSTM's `(h, c)` become one input for each tensor."""
    given = example if isinstance(example, tuple | list) else ()
    if not isinstance(model, torch.nn.Module) or not any(
        isinstance(x, tuple | list) for x in given
    ):
        return model, example
    named = type(type(model).__name__, (_FlatInputs,), {})  # for messages
    return named(model, _refilled([*given], itertools.repeat(None))), tuple(_flat(given))


def packer(structure: Any, results: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
    if structure.is_leaf():
        return None
    literals = {i: result for i, result in enumerate(results) if not isinstance(result, Node)}
    count = len(results)

    def pack(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return structure.unflatten(
            [literals[i] if i in literals else next(remaining) for i in range(count)]
        )

    return pack
