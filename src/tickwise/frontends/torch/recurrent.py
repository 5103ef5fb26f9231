"""Keeps each RNN as one node: traced as they are, they unroll and freeze the length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


@torch.library.custom_op("tickwise::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: Tensor,
    initial: list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    options = (has_biases, layers, dropout, train, bidirectional, batch_first)
    state = initial if kind == "lstm" else initial[0]
    return [y.contiguous() for y in getattr(torch, kind)(x, state, parameters, *options)]


@recurrent.register_fake
def _shapes(_kind: str, x: Tensor, initial: list[Tensor], *options: Any) -> list[Tensor]:
    width = initial[0].shape[-1] * (2 if options[-2] else 1)
    return [x.new_empty(*x.shape[:2], width), *(x.new_empty(state.shape) for state in initial)]


class WholeRecurrences(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # The overload for packed sequences has its parameters one place later.
        if func not in _KINDS or not isinstance(args[3], bool):
            return func(*args, **(kwargs or {}))
        x, state, parameters, *options = args
        initial = [state] if isinstance(state, Tensor) else list(state)
        return tuple(recurrent(_KINDS[func], x, initial, list(parameters), *options))
