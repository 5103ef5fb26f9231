"""Imports a PyTorch module or an exported program."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tickwise.errors import CaptureError, Error
from tickwise.importers.torch.blame import LENGTH_FIX
from tickwise.importers.torch.capture import capture
from tickwise.importers.torch.example import Example
from tickwise.importers.torch.guards import Prober
from tickwise.importers.torch.lower import lower
from tickwise.ir.model import Model


def import_model(
    model: Any, example: Any, time_dim: int | Sequence[int | None], max_length: int | None
) -> Model:
    inputs = Example.of(model, example, time_dim)
    try:
        return _import(model, inputs, max_length)
    except CaptureError as error:
        if LENGTH_FIX not in str(error):
            raise
        # A branch such as `if padding > 0` may hold for every length, once it is taken.
        with contextlib.suppress(CaptureError):
            return _import(model, inputs.resized(inputs.total + 1), max_length)
        raise


def _import(model: Any, inputs: Example, max_length: int | None) -> Model:
    max_total = max_length and max_length // inputs.rates[0]
    with torch.no_grad():
        captured = capture(model, inputs)
        try:
            imported = lower(captured, max_total)
        except Error:
            # A trace that holds only near the example's length shows blockers that are not there.
            if captured.excludes(4 * captured.example.total) and not captured.changes_state:
                Prober(captured, inputs.total).limit(None, max_total)
            raise
        prober = Prober(captured, inputs.total, [y.frames or 0 for y in imported.graph.outputs])
        limit, shortest = prober.limit(imported.limit, max_total), prober.shortest()
    return dataclasses.replace(imported, requirements=shortest + imported.requirements, limit=limit)
