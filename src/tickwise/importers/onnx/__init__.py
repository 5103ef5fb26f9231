"""Imports an ONNX file. Nothing here loads torch."""

import os
from typing import Any

from tickwise.errors import BadInput, Error, Unsupported

try:
    import onnx  # noqa: F401
except ImportError as _cause:
    raise Unsupported(
        'reading ONNX files needs the `onnx` extra: run `pip install ".[onnx]"` in a clone of '
        "tickwise"
    ) from _cause

from tickwise.importers.blocks import Blocks
from tickwise.importers.example import TimeDims
from tickwise.importers.onnx.cuts import possible_cuts
from tickwise.importers.onnx.dynamic import dequantised
from tickwise.importers.onnx.file import File
from tickwise.importers.onnx.part import Declared, Names, Part
from tickwise.importers.onnx.steps import deciders, likely_state
from tickwise.importers.onnx.walk import Walk
from tickwise.ir.model import Model


def described_inputs(
    path: str | os.PathLike[str], inputs: Names = None, outputs: Names = None
) -> tuple[list[Declared], list[set[str]]]:
    """What the file tells of each input that an example has to have, and which decide each `If`."""
    part = Part.of(dequantised(File.read(path)), inputs, outputs)
    return [part.declared(name) for name in part.inputs], deciders(part)


def import_model(
    path: str | os.PathLike[str],
    example: Any,
    time_dim: TimeDims,
    max_length: int | None,
    inputs: Names,
    outputs: Names,
    blocks: Blocks | None = None,
) -> Model:
    """A refusal ends with the state of a step file, or the cuts at which a part does stream."""
    part, walk = Part.of(dequantised(File.read(path)), inputs, outputs), None
    try:
        walk = Walk.of(part, example, time_dim, max_length, blocks)
        return walk.model()
    except Error as refusal:
        state = {} if blocks or isinstance(refusal, BadInput) else likely_state(part)
        cuts = possible_cuts(walk) if walk and not blocks else []
        lines = ["possible cuts:", *(f"  - {cut}" for cut in cuts)] if cuts else []
        if state:
            lines.append(f"If it computes one block of a stream at each call, pass state={state}")
        elif walk is None:
            raise
        error = type(refusal)("\n".join([str(refusal), *lines]))
        vars(error).update(_cuts=cuts, _state=state)  # which the command line spells as options
        raise error from None
