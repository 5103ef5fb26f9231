"""Which of a traced tensor's sizes follow time."""

import functools
from typing import Any

import torch

from tickwise.importers.torch.watching import grows
from tickwise.torch_private import expression

_grows = functools.lru_cache(1024)(grows)


def is_timed(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and _grows(expression(size))


def time_axes(x: Any) -> list[int]:
    return [axis for axis, size in enumerate(getattr(x, "shape", ())) if is_timed(size)]


def form(x: torch.Tensor) -> tuple[Any, ...]:
    """What two tensors must share to stand in for each other. Comparing it adds no guard."""
    return tuple(map(str, x.shape)), x.dtype
