"""Imports a Neural Amp Modeler file. Nothing here loads torch."""

import numbers
import os
from pathlib import Path
from typing import Any

import numpy as np

from tickwise.errors import BadInput
from tickwise.importers.assembly import Assembly
from tickwise.importers.example import Example, TimeDims
from tickwise.importers.nam.architectures import applied, chosen
from tickwise.importers.nam.fields import Field
from tickwise.ir import FLOAT
from tickwise.ir.model import Model, leaves
from tickwise.ops.builder import Builder


def import_model(
    path: str | os.PathLike[str], example: Any, time_dim: TimeDims, slim: Any
) -> tuple[Model, float | None]:
    """With the sample rate that the file states."""
    if slim is not None and not (isinstance(slim, numbers.Real) and 0 <= float(slim) <= 1):
        raise BadInput(f"slim: expected a number from 0 to 1, got {slim!r:.40}")
    size = 1.0 if slim is None else float(slim)
    try:
        root = Field.read(path)
        model = chosen(root, size)
        shape = (1, model.get("config").get("in_channels", 1).size(), 1)
        _check_layout(shape[1], example, time_dim)
        assembly = Assembly(Path(path).name, Builder())
        with assembly.builder.active():
            layout = Example.along([np.broadcast_to(FLOAT.type(0), shape)], -1)
            (x,) = assembly.add_inputs(["input"], layout, np.dtype)
            assembly.add_output(applied(root, x, size))
        return assembly.model(None), _rate(root) or _rate(model)
    except BadInput as cause:
        raise BadInput(f"cannot read {os.fspath(path)}: {cause}") from None


def _rate(model: Field) -> float | None:
    field = model.get("sample_rate", -1)  # which is how the format spells "unknown"
    if (rate := field.number()) <= 0 and rate != -1:
        raise field.wrong("a positive number")
    return None if rate < 0 else int(rate) if rate.is_integer() else rate


def _check_layout(channels: int, example: Any, time_dim: TimeDims) -> None:
    shapes = [tuple(x.shape[:-1]) for x in leaves(example)]
    if time_dim not in (-1, 2) or (example is not None and shapes != [(1, channels)]):
        raise BadInput(f"its input is (1, {channels}, time); leave out `example` and `time_dim`")
