"""Recurrent layers on `(B, C, T)`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tickwise.continual._base._errors import CannotStep
from tickwise.continual._base._layers import Stateful, continued, copy_of


class _Recurrent(Stateful):
    _state_tensors = 1
    _own_settings: tuple[str, ...] = ()

    def _build(self, input_size: int, hidden_size: int, **settings: Any) -> None:
        super().__init__(input_size, hidden_size, batch_first=True, **settings)

    @classmethod
    def build_from(cls, module: nn.RNNBase, **overrides: Any) -> Any:
        if module.bidirectional:
            raise CannotStep(
                f"{type(module).__name__} runs backwards over time. Fix: use `bidirectional=False`."
            )
        names = ("input_size", "hidden_size", "num_layers", "bias", "dropout", *cls._own_settings)
        return copy_of(
            cls(**{**{name: getattr(module, name) for name in names}, **overrides}), module
        )

    def forward(self, input: Any, hx: Any = None) -> Any:
        output, hidden = super().forward(input.transpose(1, 2), hx)
        return output.transpose(1, 2), hidden

    def _from(self, clip: Tensor, state: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        output, hidden = _Recurrent.forward(
            self, clip, state and (state[0] if len(state) == 1 else tuple(state))
        )
        return output, hidden if isinstance(hidden, tuple) else (hidden,)

    def _advance(self, clip: Any, state: Any, end: bool) -> tuple[Any, Any]:
        if clip is None:
            return None, state
        state = state and [continued(self, h, clip, h.shape[1] == len(clip)) for h in state]
        output, state = self._from(clip, state)
        return output, tuple(map(self._kept, state))

    def _whole(self, clip: Tensor) -> Any:
        return self._from(clip, None)[0]

    def _masked(self, frame: Tensor, valid: Tensor, state: Any) -> tuple[Any, Tensor, Any]:
        output, after = self._from(frame.unsqueeze(2), state)
        kept = [torch.where(valid, new, old) for new, old in zip(after, state, strict=True)]
        return output.squeeze(2), valid, kept

    def get_state(self) -> Any:
        """The hidden states, each `(layers, B, H)`."""
        return self._state

    def set_state(self, state: Any) -> None:
        self._store((state,) if isinstance(state, Tensor) else state and tuple(state))


class RNN(_Recurrent, nn.RNN):
    _own_settings = ("nonlinearity",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        dropout: float = 0.0,
        device: Any = None,
        dtype: Any = None,
        *_: Any,
        **others: Any,
    ) -> None:
        common = _common(num_layers, bias, dropout, device, dtype, others)
        self._build(input_size, hidden_size, nonlinearity=nonlinearity, **common)


class GRU(_Recurrent, nn.GRU):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        device: Any = None,
        dtype: Any = None,
        *_: Any,
        **others: Any,
    ) -> None:
        self._build(
            input_size, hidden_size, **_common(num_layers, bias, dropout, device, dtype, others)
        )


class LSTM(_Recurrent, nn.LSTM):
    _state_tensors = 2
    _own_settings = ("proj_size",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *_: Any,
        **others: Any,
    ) -> None:
        common = _common(num_layers, bias, dropout, device, dtype, others)
        self._build(input_size, hidden_size, proj_size=proj_size, **common)


def _common(
    layers: int, bias: bool, dropout: float, device: Any, dtype: Any, others: dict[str, Any]
) -> dict[str, Any]:
    """Other arguments are ignored, as in `continual`, unless that would change the result."""
    if others.get("bidirectional"):
        raise CannotStep("a bidirectional layer runs backwards over time. Fix: leave that out.")
    return {
        "num_layers": layers,
        "bias": bias,
        "dropout": dropout,
        "device": device,
        "dtype": dtype,
    }
