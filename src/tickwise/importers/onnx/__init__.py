"""Imports an ONNX file. Nothing here loads torch."""

import os
from typing import Any

from tickwise.errors import Error, Unsupported

try:
    import onnx  # noqa: F401
except ImportError as _cause:
    raise Unsupported(
        'reading ONNX files needs the `onnx` extra: run `pip install ".[onnx]"` in a clone of '
        "tickwise"
    ) from _cause

from tickwise.importers.example import TimeDims
from tickwise.importers.onnx.cuts import possible_cuts
from tickwise.importers.onnx.dynamic import dequantised
from tickwise.importers.onnx.file import File
from tickwise.importers.onnx.part import Declared, Names, Part
from tickwise.importers.onnx.walk import Walk
from tickwise.ir.model import Model


def declared_inputs(
    path: str | os.PathLike[str], inputs: Names = None, outputs: Names = None
) -> list[Declared]:
    """What the file tells of each input that an example has to have."""
    part = Part.of(dequantised(File.read(path)), inputs, outputs)
    return [part.declared(name) for name in part.inputs]


def import_model(
    path: str | os.PathLike[str],
    example: Any,
    time_dim: TimeDims,
    max_length: int | None,
    inputs: Names,
    outputs: Names,
) -> Model:
    """A refusal ends with the cuts at which a part does stream."""
    part = Part.of(dequantised(File.read(path)), inputs, outputs)
    walk = Walk.of(part, example, time_dim, max_length)
    try:
        return walk.model()
    except Error as refusal:
        cuts = possible_cuts(walk)
        lines = ["possible cuts:", *(f"  - {cut}" for cut in cuts)] if cuts else []
        error = type(refusal)("\n".join([str(refusal), *lines]))
        vars(error)["_cuts"] = cuts  # for the command line, which spells them as options
        raise error from None
