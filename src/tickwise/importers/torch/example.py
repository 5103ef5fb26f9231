"""The user's example input, as the tensors that a PyTorch model takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tickwise.errors import BadInput
from tickwise.importers.example import Example as ArrayExample
from tickwise.importers.example import TimeDims
from tickwise.importers.torch.aten import HALVES
from tickwise.importers.torch.rehearsal import rehearsal


class Example(ArrayExample):
    tensors: tuple[torch.Tensor, ...]

    @classmethod
    def of(cls, model: Any, example: Any, time_dim: TimeDims) -> Example:
        if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
            raise BadInput(
                f"expected an nn.Module or an ExportedProgram, got {type(model).__name__}"
            )
        given = example if isinstance(example, tuple | list) else (example,)
        state = model.state_dict() if isinstance(model, torch.nn.Module) else model.state_dict
        weights = [w for w in state.values() if torch.is_tensor(w) and w.is_floating_point()]
        tensors = [_as_input(x, weights) for x in given]
        is_wide = any(x.dtype == torch.float64 for x in tensors)
        if (
            is_wide
            and all(w.dtype != torch.float64 for w in weights)
            and not _takes(model, tensors)
        ):
            tensors = [x.float() if x.dtype == torch.float64 else x for x in tensors]
        return cls.along(_in_its_precision(model, tensors, weights), time_dim)

    @staticmethod
    def _noise_for(x: Any, random: np.random.Generator) -> Any:
        return torch.as_tensor(random.random(x.shape)).to(x) if x.is_floating_point() else None

    @staticmethod
    def _copied(x: Any) -> Any:
        return x.clone(memory_format=torch.contiguous_format)


def _in_its_precision(
    model: Any, tensors: list[torch.Tensor], weights: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """A half-precision model may be given a float32 example, and the other way round."""
    if not any(x.dtype in HALVES for x in (*tensors, *weights)):
        return tensors
    if not isinstance(model, torch.nn.Module):
        names = model.graph_signature.user_inputs
        traced = [
            n.meta["val"] for n in model.graph.find_nodes(op="placeholder") if n.name in names
        ]
        pairs = zip(tensors, traced, strict=False)
        return [
            *(_as_float(x, getattr(like, "dtype", x.dtype)) for x, like in pairs),
            *tensors[len(traced) :],
        ]
    dtypes = [*dict.fromkeys(w.dtype for w in weights)]
    options = [tensors, *([_as_float(x, dtype) for x in tensors] for dtype in dtypes)]
    return next((each for each in options if _takes(model, each)), options[len(dtypes) == 1])


def _as_float(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype) if x.is_floating_point() and dtype.is_floating_point else x


def _takes(model: Any, tensors: Sequence[torch.Tensor]) -> bool:
    """NumPy makes float64 by default. Only a model that rejects that is given float32."""
    if not isinstance(model, torch.nn.Module):
        inputs = model.graph.find_nodes(op="placeholder")
        return any(getattr(x.meta.get("val"), "dtype", None) == torch.float64 for x in inputs)
    try:
        with torch.no_grad(), rehearsal(model):
            model(*(x.clone() for x in tensors))
    except Exception:  # user code can raise anything
        return False
    return True


def _as_input(x: Any, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    if not isinstance(x, np.ndarray | torch.Tensor):
        raise BadInput(
            f"expected each example to be a tensor or an array, got {type(x).__name__}; "
            "wrap the model in a module that supplies its other arguments"
        )
    tensor = x.detach() if isinstance(x, torch.Tensor) else torch.from_numpy(x.copy())
    device = weights[0].device if weights else tensor.device
    return tensor.to(device).clone(memory_format=torch.contiguous_format)
