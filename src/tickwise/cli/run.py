"""`tickwise run`: streams files through a model."""

import csv
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

from tickwise.cli import inputs, jobs, models, outputs, plot
from tickwise.cli.formats import npy, pcm, table
from tickwise.cli.formats.signal import Signal
from tickwise.errors import BadInput
from tickwise.runtime.ports import describe

_EXAMPLE_FRAMES = 16384  # long enough for any usual stride and kernel
_EXAMPLE_ELEMENTS = 1 << 20
_LEAST_EXAMPLE_FRAMES = 64


def _example_frames(channels: int) -> int:
    fitting = 1 << max(1, _EXAMPLE_ELEMENTS // channels).bit_length() - 1
    return max(_LEAST_EXAMPLE_FRAMES, min(_EXAMPLE_FRAMES, fitting))


def _signal_example(loaded: models.Loaded, signal: Signal, time_dim: int | None) -> models.Loaded:
    x = np.zeros((signal.channels, _example_frames(signal.channels)), np.float32)
    layouts = [(x[None], 2), (x, 1), (x.T[None], 1), (x.T, 0), *[(x[0], 0)] * (len(x) == 1)]
    fitting = [(y, axis) for y, axis in layouts if time_dim in (None, axis, axis - y.ndim)]
    if (found := models.first_accepted(loaded.model, fitting)) is None:
        raise BadInput(
            f"the model takes no usual layout of its {len(x)} channel{'s' * (len(x) != 1)}; "
            "change them with --mono or --columns, or pass --shape and --time-dim"
        )
    return found


def _array_example(loaded: models.Loaded, array: npy.Array) -> models.Loaded:
    rank = len(array.shape)
    if not -rank <= loaded.time_dim < rank:
        raise BadInput(f"--time-dim {loaded.time_dim} is no axis of shape {describe(array.shape)}")
    # The whole input is a length that the model accepts; a huge one is cut to keep memory flat.
    frames = array.shape[loaded.time_dim]
    enough = _example_frames(int(np.prod(array.shape)) // frames)
    example = array.take(loaded.time_dim % rank, 0, min(frames, enough + frames % enough))
    return dataclasses.replace(loaded, example=example)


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


def _parse_columns(text: str | None) -> list[str] | None:
    if text is None:
        return None
    items = [item.strip() for item in next(csv.reader([" ".join(text.splitlines())]), [])]
    if not items or not all(items):
        raise typer.BadParameter(
            "expected names or numbers, as in x,y,z or 2-4", param_hint="--columns"
        )
    return items


def run(
    model: models.Model,
    names: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="WAV, FLAC, Ogg, .npy or CSV; - for stdin."),
    ],
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="OUTPUT",
            help="A .wav, .npy, .csv or .raw file; a folder; or - for stdout.",
        ),
    ],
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
        str | None, typer.Option(help="The columns or channels to read, as in x,y,z or 2-4.")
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
        typer.Option(callback=models.positive, help="The rate of an input that states none."),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="CSV's decimal mark, if it is ambiguous.")
    ] = None,
    skip_rows: Annotated[
        int | None, typer.Option(min=0, max=1 << 60, help="Lines to pass over at the start of CSV.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, max=256, help="For several inputs.")] = 1,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    shape: models.Shape = None,
    time_dim: models.TimeDim = None,
    chunk: models.Chunk = None,
    backend: models.Backend = "native",
    max_length: models.MaxLength = None,
    sample_rate: models.SampleRate = None,
) -> None:
    """Stream files or a pipe through a model. Several inputs are computed together."""
    if channels and not raw:
        raise typer.BadParameter("it describes --raw input", param_hint="--channels")
    if picture is not None and len(names) > 1:
        raise typer.BadParameter("it draws one input at a time", param_hint="--plot")
    destination = outputs.Destination.of(output, to, len(names))
    _check_names(names)
    if picture is not None:
        plot.check_possible(picture)
    dialect = table.Dialect(_parse_columns(columns), decimal, skip_rows)
    reading = inputs.Reading(dialect, raw, channels, input_rate, mono, resample)
    work = [jobs.Job(name) for name in names]
    with work[0].stack:
        if len(work) == 1 and not raw:  # a wrong file should not have to wait for the model
            work[0].open(reading)
        loaded = models.load(model, shape, time_dim)
        if loaded.example is None:
            content = work[0].open(reading).content
            with inputs.naming(names[0]):
                if isinstance(content, npy.Array):
                    loaded = _array_example(loaded, content)
                else:
                    loaded = _signal_example(loaded, inputs.selected(content, reading), time_dim)
        program = loaded.compile(
            chunk=chunk, backend=backend, max_length=max_length, sample_rate=sample_rate
        )
        takes = program._interface.model.inputs
        if len(takes) != 1:
            raise BadInput(
                f"`run` takes a model with one input; this one has {len(takes)}. Wrap it in a "
                "module that supplies the others, or use it from Python"
            )
        if raw and not channels:
            if mono or columns:
                raise BadInput("with --raw, --mono and --columns need --channels")
            reading = dataclasses.replace(reading, channels=int(np.prod(takes[0].frame)))
        if destination.is_folder:
            os.makedirs(destination.path, exist_ok=True)
        protected = frozenset(
            os.path.realpath(name) for name in (model, *names) if os.path.isfile(name)
        )
        rate = sample_rate or program._sample_rate
        plan = jobs.Plan(
            program, rate, reading, destination, encoding, header, pad, picture, protected
        )
        if jobs.run_all(plan, work, threads, quiet):
            raise typer.Exit(1)
