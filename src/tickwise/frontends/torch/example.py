"""The user's example input, and inputs like it of any other length."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tickwise.errors import BadInput


@dataclass(frozen=True)
class Example:
    tensors: tuple[torch.Tensor, ...]
    time_axes: tuple[int | None, ...]

    @classmethod
    def of(cls, model: Any, example: Any, time_dim: int | Sequence[int | None]) -> Example:
        if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
            raise BadInput(
                f"expected an nn.Module or an ExportedProgram, got {type(model).__name__}"
            )
        given = example if isinstance(example, tuple | list) else (example,)
        state = model.state_dict() if isinstance(model, torch.nn.Module) else model.state_dict
        weights = [w for w in state.values() if torch.is_tensor(w) and w.is_floating_point()]
        tensors = tuple(_as_input(x, weights) for x in given)
        dims = time_dim if isinstance(time_dim, Sequence) else [time_dim] * len(tensors)
        if len(dims) != len(tensors):
            raise BadInput(f"expected one time_dim for each of {len(tensors)} inputs, got {dims}")
        if all(dim is None for dim in dims):
            raise BadInput("no input has a time axis; give at least one a time_dim")
        for x, dim in zip(tensors, dims, strict=True):
            if dim is not None and not (isinstance(dim, int) and -x.ndim <= dim < x.ndim):
                raise BadInput(
                    f"time_dim={dim!r} is no axis of an example of shape {tuple(x.shape)}"
                )
            if not x.numel():
                raise BadInput(f"the example of shape {tuple(x.shape)} is empty")
        axes = (None if dim is None else dim % x.ndim for x, dim in zip(tensors, dims, strict=True))
        return cls(tensors, tuple(axes))

    @property
    def _lengths(self) -> list[int]:
        pairs = zip(self.tensors, self.time_axes, strict=True)
        return [x.shape[axis] for x, axis in pairs if axis is not None]

    @property
    def total(self) -> int:
        """T: every streamed input has a whole number of frames per unit of it."""
        return math.gcd(*self._lengths)

    @property
    def rates(self) -> list[int]:
        """Frames per unit of T, for each streamed input."""
        return [frames // self.total for frames in self._lengths]

    def resized(self, total: int, seed: int = 0) -> Example:
        """Fresh inputs for T = `total`, with values of the example's size and sign."""
        generator = torch.Generator().manual_seed(seed)
        tensors = []
        for x, axis in zip(self.tensors, self.time_axes, strict=True):
            if axis is not None:
                frames = x.shape[axis] // self.total * total
                picks = torch.randint(x.shape[axis], (frames,), generator=generator)
                x = x.index_select(axis, picks.to(x.device))
            if x.is_floating_point():
                noise = torch.rand(x.shape, generator=generator).to(x)
                x = x * (1 - noise / 2) if x.any() else noise
            tensors.append(x.clone())
        return Example(tuple(tensors), self.time_axes)


def _as_input(x: Any, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    if not isinstance(x, np.ndarray | torch.Tensor):
        raise BadInput(
            f"expected each example to be a tensor or an array, got {type(x).__name__}; "
            "wrap the model in a module that supplies its other arguments"
        )
    tensor = x.detach() if isinstance(x, torch.Tensor) else torch.from_numpy(x.copy())
    if tensor.dtype == torch.float64 and all(w.dtype != torch.float64 for w in weights):
        tensor = tensor.float()
    device = weights[0].device if weights else tensor.device
    return tensor.to(device).clone(memory_format=torch.contiguous_format)
