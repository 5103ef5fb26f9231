"""When a module's outputs come: output `n` at step `first_step + n * stride`, rounded down."""

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from tickwise.continual.utils import num_from


def stride_of(module: Any) -> Fraction:
    return Fraction(getattr(module, "_steps_per_output", None) or num_from(module.stride))


def first_step(module: Any) -> Any:
    """Later than `delay` for a module that drops frames, or that waits for a full window."""
    if hasattr(module, "_first_step"):
        return module._first_step
    return max(module.delay, module.receptive_field - 1 - num_from(module.padding))


def declared_delay(module: Any) -> Any:
    """A module's share of a chain's `delay`, which leaves out the frames that it drops."""
    is_chain = (
        isinstance(module, nn.Sequential) and not hasattr(module, "reduce") and not module._bursts
    )
    return (
        module.delay if is_chain or getattr(module, "_aliases_input", False) else first_step(module)
    )


def lag(module: Any) -> Any:
    """How long a branch beside this module has to wait, to stay on the same frame."""
    return getattr(module, "_first_step", module.delay)


def due(age: int, first: int, stride: int) -> int:
    return max(0, (age - 1 - first) // stride + 1)


def paced(queue: Tensor | None, new: Tensor | None, count: int | None) -> tuple[Any, Any]:
    """The next `count` frames (None: all), and those that came too early and have to wait."""
    frames = new if queue is None else queue if new is None else torch.cat([queue, new], 2)
    if frames is None or not frames.shape[2]:
        return None, None
    if count is None or count >= frames.shape[2]:
        return frames, None
    return frames[:, :, :count] if count else None, frames[:, :, count:]
