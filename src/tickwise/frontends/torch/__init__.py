"""Imports a PyTorch module or an exported program."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tickwise.frontends.torch.capture import capture
from tickwise.frontends.torch.example import Example
from tickwise.frontends.torch.guards import check_other_lengths
from tickwise.frontends.torch.lower import lower
from tickwise.ir.model import Model


def import_model(
    model: Any, example: Any, time_dim: int | Sequence[int | None], max_length: int | None
) -> Model:
    inputs = Example.of(model, example, time_dim)
    with torch.no_grad():
        captured = capture(model, inputs)
        imported = lower(captured, None if max_length is None else max_length // inputs.rates[0])
        shortest, limit = check_other_lengths(captured, imported.limit, inputs.total)
    return dataclasses.replace(imported, requirements=shortest + imported.requirements, limit=limit)
