"""`tickwise compile` and `tickwise export`."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from tickwise.cli import models
from tickwise.cli.messages import one_line
from tickwise.cli.options import Request, taking_a_model
from tickwise.errors import BadInput


@taking_a_model
def compile(
    request: Request,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.tick", help="The file.")],
) -> None:
    """Save a model as one portable file, which runs without PyTorch."""
    if output.suffix.lower() != ".tick":
        raise typer.BadParameter("expected a name ending in .tick", param_hint="--output")
    program = models.load(request).program()
    program.save(output)
    print(f"{one_line(output)}: {program._summary()}")


def _c_name(model: str) -> str:
    stem = Path(model).stem if os.path.isfile(model) else model.rpartition(":")[2]
    name = re.sub("[^A-Za-z0-9]+", "_", stem).strip("_")[:40]
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


@taking_a_model
def export(
    request: Request,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A folder for C, or FILE.onnx for the step graph."),
    ],
    name: Annotated[
        str | None, typer.Option(help="The prefix of C files and functions. [default: MODEL's]")
    ] = None,
    cpu: Annotated[
        Literal["avx512", "avx2", "neon", "generic"] | None,
        typer.Option(help="Write C for this kind of CPU only. [default: all]"),
    ] = None,
    target: Annotated[
        Literal["wasm"] | None, typer.Option(help="Write WebAssembly into the folder, not C.")
    ] = None,
) -> None:
    """Write standalone C, WebAssembly, or one step as an ONNX graph with explicit state."""
    as_onnx = output.suffix.lower() == ".onnx"
    if (as_onnx and name) or ((as_onnx or target) and cpu):
        hint = "--name" if as_onnx and name else "--cpu"
        raise typer.BadParameter("it only applies to C", param_hint=hint)
    if as_onnx and target:
        raise typer.BadParameter("it needs a folder as --output", param_hint="--target")
    if output.suffix.lower() in (".c", ".h", ".tick", ".wasm") and not output.is_dir():
        raise typer.BadParameter("expected a folder, or FILE.onnx", param_hint="--output")
    if os.path.realpath(output) == os.path.realpath(request.model):
        raise BadInput(f"cannot write {one_line(output)}: it is the model")
    program = models.load(request).program()
    name = _c_name(request.model) if name is None else name
    if as_onnx:
        program.export_onnx(output)
        print(one_line(output))
    elif target:
        program.export_wasm(output, name)
        print(one_line(output / f"{name}.mjs"))
    else:
        program.export_c(output, name, cpu=cpu)
        print(one_line(output / f"{name}.h"))
