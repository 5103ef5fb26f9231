"""Each architecture of a `.nam` file, as ops on a signal."""

import itertools
import re
from collections.abc import Callable

import numpy as np

from tickwise.importers.nam.fields import Field, Weights
from tickwise.importers.nam.layers import Convolution, activated, channels, name_layer
from tickwise.importers.nam.wavenet import wavenet
from tickwise.ir import FLOAT
from tickwise.ops.array import Array
from tickwise.ops.composites.scans import recurrent
from tickwise.ops.composites.sliding.windows import pad

_CONTAINER = "SlimmableContainer"
_MOST_NESTING = 8


def chosen(model: Field, slim: float) -> Field:
    """The model itself, or the one that a container has for this size."""
    version = model.get("version")
    if not (isinstance(version.value, str) and re.fullmatch(r"0\.[567]\.[0-9]+", version.value)):
        raise version.wrong("a file version from 0.5.0 to 0.7.x")
    if model.place.count(".model") + model.place.count(".condition_dsp") > _MOST_NESTING:
        raise model.wrong(f"models nested at most {_MOST_NESTING} deep")
    if model.get("architecture").choice(*_SIMPLE, "WaveNet", _CONTAINER) != _CONTAINER:
        return model
    entries = model.get("config").get("submodels").items()
    bounds = [entry.get("max_value") for entry in entries]
    for lower, upper in itertools.pairwise(bounds):
        if upper.number() <= lower.number():
            raise upper.wrong(f"more than the {lower.number():g} before it")
    fitting = (entry for entry, bound in zip(entries, bounds, strict=True) if slim < bound.number())
    return chosen(next(fitting, entries[-1]).get("model"), slim)


def applied(model: Field, x: Array, slim: float) -> Array:
    model, slim = (own := chosen(model, slim)), slim if own is model else 1.0  # it only picks
    config, weights = model.get("config"), Weights(model.get("weights"))
    config.get("in_channels", 1).require(channels(x), "the channels that it gets")
    if (name := model.get("architecture").value) in _SIMPLE:
        y = _SIMPLE[name](config, weights, x)
    else:
        is_conditioned = config.has("condition_dsp")
        condition = applied(config.get("condition_dsp"), x, 1.0) if is_conditioned else x
        y = wavenet(config, weights, x, condition, slim)
    weights.finish()
    return y


def _head(config: Field, weights: Weights, x: Array) -> Array:
    name_layer(config, ".head")
    return Convolution.read(weights, channels(x), config.get("out_channels", 1).size(), bias=True)(
        x
    )


def _lstm(config: Field, weights: Weights, x: Array) -> Array:
    config.get("input_size").require(channels(x), "as `in_channels` is")
    hidden = config.get("hidden_size").size()
    for index in range(config.get("num_layers").size()):
        name_layer(config, f".lstm.{index}")
        matrix, bias = weights.take(4 * hidden, channels(x) + hidden), weights.take(4 * hidden)
        parameters = [matrix[:, :-hidden], matrix[:, -hidden:], bias, np.zeros_like(bias)]
        first = [weights.take(1, 1, hidden) for _ in range(2)]
        y = recurrent("lstm", x.move(1, 2), first, parameters, True, 1, 0, False, False, True)[0]
        assert isinstance(y, Array)
        x = y.move(2, 1)
    return _head(config, weights, x)


def _convnet(config: Field, weights: Weights, x: Array) -> Array:
    width, is_normalised = config.get("channels").size(), config.get("batchnorm").flag()
    groups = config.get("groups", 1)
    for index, dilation in enumerate(config.get("dilations").items()):
        name_layer(config, f".blocks.{index}")
        layer = Convolution.read(
            weights, channels(x), width, bias=not is_normalised, taps=2, groups=groups
        )
        if is_normalised:
            mean, variance, gain, offset = weights.take(4, width)
            if (variance := variance + weights.take(1)).min() <= 0:
                raise config.get("batchnorm").wrong("positive variances among the weights")
            scale = gain / np.sqrt(variance)
            kernel = layer.kernel * scale[:, None, None]
            layer = Convolution(kernel, offset - scale * mean, layer.groups)
        x = activated(layer(x, dilation=dilation.size()), config.get("activation"))
    return _head(config, weights, x)


def _linear(config: Field, weights: Weights, x: Array) -> Array:
    """One impulse response for each channel. Outputs that have no input are silent."""
    name_layer(config, ".response")
    response = weights.take(config.get("receptive_field").size())[::-1]
    outputs = config.get("out_channels", 1).size()
    count = min(channels(x), outputs)
    bias = np.full(count, weights.take(1), FLOAT) if config.get("bias").flag() else None
    layer = Convolution(np.tile(response, (count, 1, 1)), bias, count)
    return pad(layer(pad(x, [0, 0, 0, count - channels(x)])), [0, 0, 0, outputs - count])


_SIMPLE: dict[str, Callable[[Field, Weights, Array], Array]] = {
    "LSTM": _lstm,
    "ConvNet": _convnet,
    "Linear": _linear,
}
