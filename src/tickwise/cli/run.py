"""`tickwise run`: streams files through a model."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

from tickwise import pipeline
from tickwise.cli import examples, factories, feeds, inputs, jobs, messages, models, outputs, plot
from tickwise.cli.formats import npy, pcm, table
from tickwise.cli.formats.signal import Signal
from tickwise.cli.options import Request, listed, positive, taking_a_model
from tickwise.errors import BadInput
from tickwise.runtime.ports import describe
from tickwise.runtime.program import Program
from tickwise.stream.limits import MOST_THREADS

_MOST_SPEAKERS = 8  # an axis this short, beside a longer one, is more likely channels than time


def _is_float64(model: Any) -> bool:
    if isinstance(model, Path):
        return False
    weights = [*model.parameters()] or [*model.buffers()]
    return {w.element_size() for w in weights if w.is_floating_point()} == {8}


def _signal_example(source: models.Source, signal: Signal) -> models.Source:
    frames = examples.length(signal.channels, source.request.max_length)
    x = np.zeros((signal.channels, frames), np.float64 if _is_float64(source.model) else np.float32)
    layouts = [(x[None], 2), (x, 1), (x.T[None], 1), (x.T, 0), *[(x[0], 0)] * (len(x) == 1)]
    dims = source.request.time_dims
    fitting = [(y, axis) for y, axis in layouts if dims in ([], [axis], [axis - y.ndim])]
    if (found := factories.first_accepted(source.model, fitting)) is None:
        raise BadInput(
            f"the model takes no usual layout of its {len(x)} channel{'s' * (len(x) != 1)}; "
            "change them with --mono or --columns, or pass --shape and --time-dim"
        )
    return dataclasses.replace(source, example=found[0], time_dim=found[1])


def _array_example(source: models.Source, array: npy.Array, name: str) -> models.Source:
    rank, dims = len(array.shape), source.time_dim
    axis = dims if isinstance(dims, int) else dims[0]
    if axis is None or not -rank <= axis < rank:
        raise BadInput(f"--time-dim {axis} is no axis of shape {describe(array.shape)}")
    # The whole input is a length that the model accepts; a huge one is cut to keep memory flat.
    frames = array.shape[axis]
    enough = examples.length(math.prod(array.shape) // frames, source.request.max_length)
    example = array.take(axis % rank, 0, min(frames, enough + frames % enough))
    if example.dtype.kind == "f" and _is_float64(source.model):
        example = example.astype(np.float64)
    if not source.request.time_dims and frames <= _MOST_SPEAKERS < max(array.shape):
        shape = describe(array.shape)
        messages.warn(
            name, f"its shape {shape} is taken for {frames} frames; --time-dim sets the axis"
        )
    return dataclasses.replace(source, example=example)


def _program(request: Request, first: jobs.Job | None, reading: inputs.Reading) -> Program:
    """The first input shows the layout, if nothing else does."""
    loaded = models.load(request, reads_fixed=False)
    if isinstance(loaded, models.Source) and loaded.example is None and first:
        content = first.open(reading).content
        with inputs.naming(first.name):
            if isinstance(content, npy.Array):
                loaded = _array_example(loaded, content, inputs.shown(first.name))
            elif not isinstance(loaded.model, Path):
                loaded = _signal_example(loaded, inputs.selected(content, reading))
    return loaded.program()


def _warm_up(program: Program, name: str) -> int:
    """An amplifier's output would start with a click. A recurrent one gets half a second."""
    if program._sample_rate is None:
        messages.warn(name, "it states no sample rate; for most, --sample-rate 48000 is right")
    return program.receptive_field or int(min(program._sample_rate or 48000, 384000) // 2)


def _check_names(names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        stem = Path(name).stem.casefold()  # some file systems ignore case
        if stem in seen:
            raise BadInput(
                f"the results of {inputs.shown(seen[stem])} and {inputs.shown(name)} would have "
                "one name; run them into separate folders"
            )
        seen[stem] = name


@taking_a_model
def run(
    request: Request,
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="OUTPUT",
            help="A .wav, .npy, .csv or .raw file; a folder; or - for stdout.",
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT...", help="Audio, .npy or CSV; - for stdin."),
    ] = None,
    named: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=FILE", help="For one of several streamed inputs."),
    ] = None,
    to: Annotated[
        outputs.Format | None, typer.Option(help="The output's format, if its name does not tell.")
    ] = None,
    encoding: Annotated[
        pcm.OutputEncoding | None, typer.Option(help="Of WAV and raw output. [default: f32le]")
    ] = None,
    header: Annotated[bool, typer.Option("--header", help="Name CSV output's columns.")] = False,
    picture: Annotated[
        str | None,
        typer.Option("--plot", metavar="FILE", help="Draw input and output as PNG, SVG or PDF."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="The columns or channels to read, as in x,y,z or 2-4."),
    ] = None,
    mono: Annotated[bool, typer.Option("--mono", help="Average the channels.")] = False,
    resample: Annotated[
        bool, typer.Option("--resample", help="Convert the input to the model's sample rate.")
    ] = False,
    pad: Annotated[
        bool, typer.Option("--pad", help="Add zeros up to a length that the model takes.")
    ] = False,
    raw: Annotated[
        pcm.Encoding | None, typer.Option(help="The input is bare samples of this encoding.")
    ] = None,
    channels: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Of --raw input. [default: the model's]")
    ] = None,
    input_rate: Annotated[
        float | None,
        typer.Option(callback=positive, help="The rate of an input that states none."),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="CSV's decimal mark, if it is ambiguous.")
    ] = None,
    skip_rows: Annotated[
        int | None, typer.Option(min=0, max=10**9, help="Lines to pass over at the start of CSV.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**64 - 1, help="Of the noise that the model draws.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, max=MOST_THREADS, help="For several inputs.")] = 1,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Stream files or a pipe through a model. Several inputs are computed together."""
    names, named = arguments or [], named or []
    if not (names or named):
        raise typer.BadParameter("it is missing", param_hint="INPUT")
    if named and len(names) > 1:
        raise typer.BadParameter("it goes with one INPUT at most", param_hint="--input")
    if channels and not raw:
        raise typer.BadParameter("it describes --raw input", param_hint="--channels")
    if picture is not None and len(names) > 1:
        raise typer.BadParameter("it draws one input at a time", param_hint="--plot")
    destination = outputs.Destination.of(output, to, len(names) or 1)
    _check_names(names)
    if picture is not None:
        plot.check_possible(picture)
    dialect = table.Dialect(listed(columns, "--columns"), decimal, skip_rows)
    reading = inputs.Reading(dialect, raw, channels, input_rate, mono, resample)
    first = jobs.Job(names[0] if names else "")
    with first.stack:
        if len(names) == 1 and not raw:  # a wrong file should not have to wait for the model
            first.open(reading)
        program = _program(request, None if named else first, reading)
        files = feeds.assigned(program._interface.streamed, named, bool(names))
        if [*names, *files].count("-") > 1:
            raise BadInput("only one input can be stdin")
        if not names:
            first.name, files[0] = files[0] or "", None
        if raw and not channels and (mono or columns):
            raise BadInput("with --raw, --mono and --columns need --channels")
        constants = inputs.all_fixed(program._interface.model.inputs, request.fixed)
        if destination.is_folder:
            os.makedirs(destination.path, exist_ok=True)
        protected = frozenset(
            os.path.realpath(name)
            for name in (request.model, first.name, *names, *files)
            if name and os.path.isfile(name)
        )
        writing = destination, encoding, header, pad, picture, protected
        prime = _warm_up(program, request.model) if pipeline.is_amplifier(request.model) else 0
        plan = jobs.Plan(program, constants, seed, prime, files, reading, *writing)
        if jobs.run_all(plan, first, names[1:], threads, quiet):
            raise typer.Exit(1)
