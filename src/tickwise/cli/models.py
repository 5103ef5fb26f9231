"""The MODEL argument and the options that say how to compile it."""

import contextlib
import importlib
import importlib.util
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import numpy as np
import typer

from tickwise.api import compile
from tickwise.errors import BadInput
from tickwise.ir.model import leaves
from tickwise.runtime.program import Program


def positive(rate: float | None) -> float | None:
    if rate is not None and not 0 < rate < math.inf:
        raise typer.BadParameter(f"expected a positive number, got {rate:g}")
    return rate


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="`package.module:factory` or `file.py:factory`. The factory returns an nn.Module, "
        "or that and an example input.",
    ),
]
Shape = Annotated[
    str | None, typer.Option(help="The shape of an example input, as in 1,40,100.", metavar="SIZES")
]
TimeDim = Annotated[int | None, typer.Option(help="The input's time axis. [default: -1]")]
Chunk = Annotated[int | None, typer.Option(min=1, help="Input frames per push.")]
Backend = Annotated[str, typer.Option(help="native or torch.")]
MaxLength = Annotated[
    int | None, typer.Option(min=1, help="The most input frames, for state that would grow.")
]
SampleRate = Annotated[
    float | None,
    typer.Option(callback=positive, help="The input frames per second that the model takes."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Loaded:
    model: Any
    example: Any  # None if neither the factory nor `--shape` gave one
    time_dim: int

    def required_example(self) -> Any:
        if self.example is None:
            raise BadInput(
                "the input's shape is unknown; pass --shape (as in --shape 1,40,100), "
                "or return (model, example) from the factory"
            )
        return self.example

    def compile(self, **options: Any) -> Program:
        return compile(self.model, self.required_example(), time_dim=self.time_dim, **options)


def _import(location: str) -> ModuleType:
    path = Path(location)
    if path.suffix != ".py":
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(location)
    sys.path.insert(0, str(path.resolve(strict=True).parent))
    name = path.stem if path.stem not in sys.modules else f"_tickwise_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _parse_shape(text: str) -> list[int]:
    sizes = text.strip(" ()[]").lower().replace("x", ",").replace(",", " ").split()
    if not sizes or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise BadInput(f"--shape: expected positive sizes such as 1,40,100, got {text!r}")
    return [int(size) for size in sizes]


def load(spec: str, shape: str | None, time_dim: int | None) -> Loaded:
    import torch

    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise BadInput(f"MODEL: expected package.module:factory or file.py:factory, got {spec!r}")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for our own result
            factory = operator.attrgetter(name)(_import(location))
            made = factory if isinstance(factory, torch.nn.Module) else factory()
    except Exception as cause:  # the user's code can raise anything
        raise BadInput(f"could not load {spec}: {type(cause).__name__}: {cause}") from cause
    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if shape is not None:
        example = np.random.default_rng(0).standard_normal(_parse_shape(shape), np.float32)
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise BadInput(f"{spec} returned {type(model).__name__}; expected an nn.Module")
    return Loaded(model, example, -1 if time_dim is None else time_dim)


def first_accepted(model: Any, candidates: Sequence[tuple[np.ndarray, int]]) -> Loaded | None:
    """The first of some examples, each with its time axis, that the model takes."""
    import torch

    for example, time_dim in candidates:
        with contextlib.suppress(Exception), torch.no_grad():
            if leaves(model(torch.tensor(example))):
                return Loaded(model, example, time_dim)
    return None
