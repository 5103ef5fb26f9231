"""Gives a model from `quantize_dynamic` its float layers back, with the weights that it has now."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.ao.nn.quantized import dynamic

from tickwise.errors import Blocker, unsupported
from tickwise.torch_private import has_hooks

_RECURRENT = {dynamic.LSTM: nn.LSTM, dynamic.GRU: nn.GRU}
_OPTIONS = "input_size hidden_size num_layers bias batch_first dropout bidirectional".split()


def layers(model: Any) -> list[Any]:
    """Those that have a float twin. A subclass or a hook may compute anything."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    kinds = (dynamic.Linear, LinearReLU, *_RECURRENT)
    return [each for each in modules if type(each) in kinds and not has_hooks(each)]


def weights(layer: Any) -> dict[str, torch.Tensor]:
    if isinstance(layer, dynamic.Linear):
        found = {"weight": layer.weight(), "bias": layer.bias()}
    else:
        found = layer.get_weight() | (layer.get_bias() if layer.bias else {})
    return {name: x for name, x in found.items() if x is not None}


def dequantised(model: Any) -> Any:
    """The model itself if it has no such layer, and else a copy that shares its other weights."""
    if not (twins := {id(layer): _twin(layer) for layer in layers(model)}):
        return model
    held = (x for each in model.modules() for x in vars(each).values() if torch.is_tensor(x))
    shared = {id(x): x for x in (*model.parameters(), *model.buffers(), *held)}
    return copy.deepcopy(model, shared | twins)


def _twin(layer: Any) -> nn.Module:
    values = {name: x.dequantize() for name, x in weights(layer).items()}
    twin: nn.Module
    with torch.device("meta"):  # which draws no random weights
        if isinstance(layer, dynamic.Linear):
            twin = nn.Linear(layer.in_features, layer.out_features, "bias" in values)
        else:
            twin = _RECURRENT[type(layer)](**{name: getattr(layer, name) for name in _OPTIONS})
    twin.load_state_dict(values, assign=True)
    twin = nn.Sequential(twin, nn.ReLU()) if isinstance(layer, LinearReLU) else twin
    return twin.eval()  # quantised layers never drop out


def blockers(model: Any) -> Iterator[Blocker]:
    """The quantised layers that are left, which explain why a model cannot be traced."""
    refusal = unsupported(
        "computes with quantised values",
        'compile the float32 model with `weights="int8"`, or use `quantize_dynamic` on only '
        "Linear, LSTM and GRU layers that have no hooks",
    )
    for path, module in model.named_modules():
        homes = (kind.__module__ for kind in type(module).__mro__)
        is_quantised = any(home.startswith(quantized.__name__) for home in homes)
        name = type(module).__name__
        if is_quantised and not name.endswith(("FloatFunctional", "Params", "Parameter")):
            yield Blocker(path or name, f"quantised {name}", refusal)
