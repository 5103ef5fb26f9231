"""Teaches ptflops, if it is installed, to count these layers in every call mode."""

import importlib.util
import math
from collections.abc import Callable
from typing import Any

from tickwise.continual import conv, linear, multihead_attention, pooling, rnn


def _convolution(module: Any, inputs: Any, output: Any) -> int:
    products = (inputs[0] if module.transposed else output).numel() * module.weight[0].numel()
    return int(products + output.numel() * (module.bias is not None))


def _linear(module: Any, _inputs: Any, output: Any) -> int:
    return int(
        output.numel() * module.in_features + module.out_features * (module.bias is not None)
    )


def _pool(_module: Any, inputs: Any, _output: Any) -> int:
    return int(inputs[0].numel())


def _recurrent(module: Any, inputs: Any, _output: Any) -> int:
    frames = inputs[0].numel() // module.input_size
    return int(frames * sum(weight.numel() for weight in module.parameters()))


def _attention(module: Any, inputs: Any, output: Any) -> int:
    """Each frame that goes in is projected, and each query that is answered attends to a window."""
    output = output[0] if isinstance(output, tuple) else output
    answered = 0 if output is None else output.numel() // module.embed_dim
    width, frames = module.embed_dim, math.prod(inputs[0].shape) // module.embed_dim
    per_query = width * (2 * module.sequence_len + width)
    return int(frames * width * (width + module.kdim + module.vdim) + answered * per_query)


def _hook(count: Callable[..., int]) -> Callable[..., None]:
    def hook(module: Any, inputs: Any, output: Any) -> None:
        if output is not None or count is _attention:
            module.__flops__ += count(module, inputs, output)

    return hook


def _register() -> None:
    from ptflops.pytorch_ops import MODULES_MAPPING

    families = {
        conv: _convolution,
        linear: _linear,
        pooling: _pool,
        rnn: _recurrent,
        multihead_attention: _attention,
    }
    for family, count in families.items():
        for name, layer in vars(family).items():
            if not name.startswith("_") and hasattr(layer, "build_from"):
                MODULES_MAPPING[layer] = _hook(count)


if importlib.util.find_spec("ptflops"):
    _register()
