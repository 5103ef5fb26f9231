"""Transformer encoders on `(B, E, T)`. Modules nest as `continual`'s checkpoint keys demand."""

from __future__ import annotations

import copy
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tickwise.continual import convert
from tickwise.continual._base import _calls
from tickwise.continual._base._errors import require
from tickwise.continual._base._layers import Position, Stateless, Windowed
from tickwise.continual.container import BroadcastReduce, Sequential
from tickwise.continual.multihead_attention import (
    RetroactiveMultiheadAttention,
    SingleOutputMultiheadAttention,
)
from tickwise.ir import Window
from tickwise.targets.torch.history import Slide


class MhaType(enum.Enum):
    RETROACTIVE = "retroactive"
    SINGLE_OUTPUT = "single_output"
    SINGLE_OUTPUT_FORWARD = "single_output_forward"
    REGULAR = "regular"


class _OnChannels(Stateless, nn.Module):
    """Applies a module for the last axis to axis 1."""

    def __init__(self, fn: nn.Module) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, input: Tensor) -> Any:
        last = input.dim() - 1
        return self.fn(input.transpose(1, last)).transpose(1, last)


class _Shortcut(Windowed, nn.Module):
    """The frames that an attention answers: its whole window, or the one at `index`."""

    _state_tensors = 2

    def __init__(self, frames: int, index: int | None, crops_forward: bool) -> None:
        super().__init__()
        self.receptive_field, self.index, self.crops_forward = frames, index, crops_forward

    @functools.cached_property
    def _slide(self) -> Slide:
        return Slide(Window(self.receptive_field))

    def forward(self, input: Tensor) -> Tensor:
        index = self.index or 0
        return input[:, :, index : index + 1 or None] if self.crops_forward else input

    def _over(self, span: Tensor, at: Position) -> Tensor:
        taps = self._taps(span, at)
        return taps if self.index is None else taps[..., self.index]


class _FeedForward(Stateless, nn.Module):
    """The rest of a layer after its attention, on the last axis or, with `on_channels`, axis 1."""

    def __init__(self, layer: nn.TransformerEncoderLayer, on_channels: bool) -> None:
        super().__init__()
        wrap: Any = _OnChannels if on_channels else lambda module: module
        activation = layer.activation
        steps = {"linear1": layer.linear1, "dropout": layer.dropout, "linear2": layer.linear2}
        self.norm1 = None if layer.norm_first else wrap(layer.norm1)
        self._ff_block = nn.ModuleDict({"1" if on_channels else "fn": nn.ModuleDict(steps)})
        self.norm2, self.dropout2 = wrap(layer.norm2), layer.dropout2
        self.activation, self.on_channels = activation, on_channels

    def _block(self, x: Tensor) -> Any:
        steps: Any = next(iter(self._ff_block.values()))
        axis, last = 1 if self.on_channels else x.dim() - 1, x.dim() - 1
        hidden = steps.dropout(self.activation(steps.linear1(x.transpose(axis, last))))
        return self.dropout2(steps.linear2(hidden)).transpose(axis, last)

    def forward(self, input: Tensor) -> Any:
        with _calls.in_mode("forward"):
            if self.norm1 is None:
                return input + self._block(self.norm2(input))
            x = self.norm1(input)
            return self.norm2(x + self._block(x))


def _stepping(
    layer: nn.TransformerEncoderLayer, kind: MhaType, frames: Any, index: int = -1
) -> Sequential:
    """Takes over the parts of a torch layer."""
    require(frames, "sequence_len: expected the frames in a window")
    layout = {"batch_first": True, "embed_dim_second": True, "forward_returns_attn_mask": False}
    single, crops = kind is not MhaType.RETROACTIVE, kind is MhaType.SINGLE_OUTPUT_FORWARD
    if single:
        attention = SingleOutputMultiheadAttention.build_from(
            layer.self_attn, frames, query_index=index, single_output_forward=crops, **layout
        )
    else:
        attention = RetroactiveMultiheadAttention.build_from(layer.self_attn, frames, **layout)
    if layer.norm_first:
        attention = Sequential(OrderedDict(norm=_OnChannels(layer.norm1), attention=attention))
    branches = OrderedDict(
        residual=_Shortcut(frames, index if single else None, crops), self_attn=attention
    )
    rest = _FeedForward(layer, on_channels=single)
    built = Sequential(
        BroadcastReduce(branches, auto_delay=False), rest if single else _OnChannels(rest)
    )
    return built.train(layer.training)


def _torch_layer(*args: Any, device: Any, dtype: Any) -> nn.TransformerEncoderLayer:
    options: dict[str, Any] = {"batch_first": True, "device": device, "dtype": dtype}
    return nn.TransformerEncoderLayer(*args, **options)


def RetroactiveTransformerEncoderLayer(
    d_model: int,
    nhead: int,
    dim_feedforward: int = 2048,
    dropout: float = 0.1,
    activation: Any = F.relu,
    layer_norm_eps: float = 1e-5,
    device: Any = None,
    dtype: Any = None,
    sequence_len: int | None = None,
) -> Sequential:
    """A post-norm layer whose step returns its whole window, `(B, E, L)`."""
    options = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
    return _stepping(
        _torch_layer(*options, device=device, dtype=dtype), MhaType.RETROACTIVE, sequence_len
    )


def SingleOutputTransformerEncoderLayer(
    d_model: int,
    nhead: int,
    dim_feedforward: int = 2048,
    dropout: float = 0.1,
    activation: Any = F.relu,
    layer_norm_eps: float = 1e-5,
    device: Any = None,
    dtype: Any = None,
    sequence_len: int | None = None,
    single_output_forward: bool = False,
    query_index: int = -1,
) -> Sequential:
    """A post-norm layer whose step returns one position of its window, `(B, E)`."""
    options = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
    kind = MhaType.SINGLE_OUTPUT_FORWARD if single_output_forward else MhaType.SINGLE_OUTPUT
    return _stepping(
        _torch_layer(*options, device=device, dtype=dtype), kind, sequence_len, query_index
    )


def TransformerEncoderLayerFactory(
    d_model: int,
    nhead: int,
    dim_feedforward: int = 2048,
    dropout: float = 0.1,
    activation: Any = F.relu,
    layer_norm_eps: float = 1e-5,
    device: Any = None,
    dtype: Any = None,
    sequence_len: int | None = None,
) -> Callable[[Any], Any]:
    """A function from an `MhaType`, or its value, to a new layer."""
    options = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps

    def make(mha_type: Any) -> Sequential | None:
        if (kind := MhaType(mha_type)) is MhaType.REGULAR:
            return None
        return _stepping(_torch_layer(*options, device=device, dtype=dtype), kind, sequence_len)

    return make


class _OnWindows(Stateless, nn.Module):
    """A layer after the first: its steps get whole windows, and run its `forward` on them."""

    def __init__(self, fn: Sequential, is_last: bool) -> None:
        super().__init__()
        self.fn, self.is_last = fn, is_last

    def forward(self, input: Tensor) -> Any:
        if input.dim() == 3:
            return self.fn.forward(input)
        batch, width, _, frames = input.shape  # the windows of several steps
        y = self.fn.forward(input.transpose(1, 2).reshape(-1, width, frames))
        y = y.reshape(batch, -1, *y.shape[1:]).transpose(1, 2)
        return y.squeeze(3) if self.is_last else y

    def forward_step(self, input: Tensor, update_state: bool = True) -> Any:
        return self.forward(input.unsqueeze(2)).squeeze(2)


class TransformerEncoder(Sequential):
    """A step gives the encoder's last position on the latest `sequence_len` frames. With several
    layers, `forward` returns only the last position too."""

    def __init__(
        self, encoder_layer: Callable[[Any], Any], num_layers: int, norm: nn.Module | None = None
    ) -> None:
        require(num_layers > 0, f"num_layers: expected 1 or more, got {num_layers}")
        layers = [encoder_layer(MhaType.RETROACTIVE if num_layers > 1 else MhaType.SINGLE_OUTPUT)]
        for number in range(2, num_layers + 1):
            kind = MhaType.SINGLE_OUTPUT_FORWARD if number == num_layers else MhaType.SINGLE_OUTPUT
            layers.append(_OnWindows(encoder_layer(kind), is_last=number == num_layers))
        parts = OrderedDict[str, nn.Module](layers=Sequential(*layers))
        if norm is not None:
            parts["norm"] = _OnChannels(norm)
        super().__init__(parts)

    @classmethod
    def build_from(cls, trans_enc: nn.TransformerEncoder, sequence_len: int) -> TransformerEncoder:  # type: ignore[override]
        own = copy.deepcopy(trans_enc)
        layers: Any = iter(own.layers)
        built = cls(
            lambda kind: _stepping(next(layers), kind, sequence_len), len(own.layers), own.norm
        )
        return built.train(trans_enc.training)


convert.register(nn.TransformerEncoder, TransformerEncoder)
