"""Runs a model with fixed numbers in place of its noise, so that two runs can be compared."""

import contextvars
from collections.abc import Sequence
from typing import Any

import torch

from tickwise.importers.torch.aten import named_arguments, op_name
from tickwise.ops.composites.noise import FROZEN_NORMAL, FROZEN_UNIFORM
from tickwise.torch_private import DispatchMode

NOISE_OPS = "bernoulli normal normal_functional rand rand_like randn randn_like uniform".split()
_IS_ACTIVE = contextvars.ContextVar("frozen noise", default=False)


class FrozenNoise(DispatchMode):
    is_active = staticmethod(_IS_ACTIVE.get)  # within an op that has noise of its own

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = op_name(func).removesuffix("_")
        if name not in NOISE_OPS:
            token = _IS_ACTIVE.set(True)
            try:
                return func(*args, **kwargs or {})
            finally:
                _IS_ACTIVE.reset(token)
        given, value = named_arguments(func, args, kwargs or {}), FROZEN_UNIFORM
        if name == "bernoulli":
            value = given.get("p", args[0]) > value
        elif name == "uniform":
            value = given["from"] + (given["to"] - given["from"]) * value
        elif name.startswith(("randn", "normal")):
            value = given.get("mean", 0) + given.get("std", 1) * FROZEN_NORMAL
        return func(*args, **kwargs or {}).copy_(torch.as_tensor(value, dtype=torch.float64))
