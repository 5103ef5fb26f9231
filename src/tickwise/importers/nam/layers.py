"""The layers that all architectures share. Signals are (1, channels, time)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from tickwise.importers.nam.fields import Field, Weights
from tickwise.ir import FLOAT
from tickwise.ops import builder
from tickwise.ops.array import Array
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.elementwise.activations import clamp, hardsigmoid, leaky_relu
from tickwise.ops.composites.sliding.convolution import conv
from tickwise.ops.composites.sliding.windows import pad

_USUAL_SLOPE = 0.01
_ONE_GROUP = Field(1)


def channels(x: Array) -> int:
    return x.static_size(1, "has channels")


def name_layer(field: Field, part: str = "") -> None:
    builder.current().source = f"{field.place}{part}".removeprefix("config").lstrip(".") or "model"


@dataclass(frozen=True)
class Convolution:
    """Causal, with zeros before the signal."""

    kernel: np.ndarray  # (outputs, inputs of a group, taps)
    bias: np.ndarray | None
    groups: int = 1

    @classmethod
    def read(
        cls,
        weights: Weights,
        inputs: int,
        outputs: int,
        *,
        bias: bool,
        taps: int = 1,
        groups: Field = _ONE_GROUP,
    ) -> Self:
        if inputs % (count := groups.size()) or outputs % count:
            raise groups.wrong(f"a number that divides {inputs} and {outputs} channels")
        kernel = weights.take(outputs, inputs // count, taps)
        return cls(kernel, weights.take(outputs) if bias else None, count)

    def __call__(self, x: Array, outputs: int | None = None, dilation: int = 1) -> Array:
        """A slimmed layer uses its first `outputs` rows, and as many columns as `x` needs."""
        kernel = self.kernel[:outputs, : channels(x) // self.groups]
        padded = pad(x, [(kernel.shape[2] - 1) * dilation, 0])
        bias = None if self.bias is None else self.bias[:outputs]
        return conv(padded, kernel, bias, [1], [0], [dilation], self.groups)


def activated(x: Array, field: Field) -> Array:
    options = field if isinstance(field.value, dict) else Field({"type": field.value}, field.place)
    name = field.get("type") if options is field else field
    return _ACTIVATIONS[name.choice(*_ACTIVATIONS)](x, options)


def _prelu(x: Array, options: Field) -> Array:
    if options.has("negative_slope") or not options.has("negative_slopes"):
        return _leaky_relu(x, options)
    field = options.get("negative_slopes")
    slopes = np.array([item.number() for item in field.items()], FLOAT)
    if len(slopes) not in (1, channels(x)):
        raise field.wrong(f"one slope for each of {channels(x)} channels")
    return leaky_relu(x, slopes[:, None])


def _leaky_relu(x: Array, options: Field) -> Array:
    return leaky_relu(x, options.get("negative_slope", _USUAL_SLOPE).number())


def _leaky_hardtanh(x: Array, options: Field) -> Array:
    low, high = options.get("min_val", -1).number(), options.get("max_val", 1).number()
    below, above = (options.get(key, _USUAL_SLOPE).number() for key in ("min_slope", "max_slope"))
    return p.where(
        x < low, (x - low) * below + low, p.where(x > high, (x - high) * above + high, x)
    )


def _rough_tanh(x: Array, _options: Field) -> Array:
    """The format defines it by these coefficients, and a model is trained with them."""
    size, square = p.absolute(x), x * x
    top = 2.45550750702956 * (1 + size) + (0.893229853513558 + 0.821226666969744 * size) * square
    base = 2.44506634652299
    return p.div(x * top, base + (base + square) * size * (1 + 0.814642734961073 * size))


_ACTIVATIONS: dict[str, Callable[[Array, Field], Array]] = {
    "Tanh": lambda x, _: p.tanh(x),
    "Hardtanh": lambda x, _: clamp(x, -1, 1),
    "Fasttanh": _rough_tanh,
    "ReLU": lambda x, _: clamp(x, 0),
    "LeakyReLU": _leaky_relu,
    "PReLU": _prelu,
    "Sigmoid": lambda x, _: p.sigmoid(x),
    "SiLU": lambda x, _: x * p.sigmoid(x),
    "Hardswish": lambda x, _: x * hardsigmoid(x),
    "LeakyHardtanh": _leaky_hardtanh,
    "LeakyHardTanh": _leaky_hardtanh,
    "Softsign": lambda x, _: x / (1 + p.absolute(x)),
}
