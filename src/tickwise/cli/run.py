"""`tickwise run`: streams a file through a model."""

import dataclasses
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tickwise.cli import files, models
from tickwise.errors import BadInput
from tickwise.ir.model import Port, leaves
from tickwise.runtime.ports import describe

_BLOCK_ELEMENTS = 1 << 16
_EXAMPLE_FRAMES = 16384  # long enough for any usual stride and kernel


def _audio_example(
    loaded: models.Loaded, audio: files.Audio, time_dim: int | None
) -> models.Loaded:
    x = np.zeros((audio.channels, _EXAMPLE_FRAMES), np.float32)
    layouts = [(x[None], 2), (x, 1), (x.T[None], 1), (x.T, 0), *[(x[0], 0)] * (audio.channels == 1)]
    fitting = [(y, axis) for y, axis in layouts if time_dim in (None, axis, axis - y.ndim)]
    if (found := models.first_accepted(loaded.model, fitting)) is None:
        raise BadInput(
            f"the model takes no usual layout of the {audio.channels}-channel audio in "
            f"{audio.path}; check its channel count, or pass --shape and --time-dim"
        )
    return found


def _array_example(loaded: models.Loaded, array: np.ndarray) -> models.Loaded:
    if not -array.ndim <= loaded.time_dim < array.ndim:
        raise BadInput(f"--time-dim {loaded.time_dim} is no axis of shape {describe(array.shape)}")
    # The whole input is a length that the model accepts; a huge one is cut to keep memory flat.
    frames = array.shape[loaded.time_dim]
    kept = min(frames, _EXAMPLE_FRAMES + frames % _EXAMPLE_FRAMES)
    return dataclasses.replace(loaded, example=array.take(range(kept), loaded.time_dim))


def _chunks(source: files.Audio | np.ndarray, port: Port, size: int) -> Iterator[np.ndarray]:
    assert port.time_axis is not None
    if isinstance(source, np.ndarray):
        frames = source.shape[port.time_axis] if port.time_axis < source.ndim else 0
        if source.shape != port.shape(frames):
            raise BadInput(
                f"expected shape {describe(port.shape('n'))}, got {describe(source.shape)}"
            )
        for start in range(0, frames, size):
            yield source[(slice(None),) * port.time_axis + (slice(start, start + size),)]
        return
    if source.channels != math.prod(port.frame):
        raise BadInput(
            f"{source.path}: expected {math.prod(port.frame)} channels, got {source.channels}"
        )
    for block in source.blocks(size):
        yield np.moveaxis(block.reshape(-1, *port.frame), 0, port.time_axis)


def run(
    model: models.Model,
    input: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="WAV, FLAC, Ogg, or .npy laid out like the model's input."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .wav, .npy or .csv file.")],
    shape: models.Shape = None,
    time_dim: models.TimeDim = None,
    chunk: models.Chunk = None,
    backend: models.Backend = "native",
    max_length: models.MaxLength = None,
    sample_rate: models.SampleRate = None,
) -> None:
    """Stream a file through a model. With --sample-rate, audio at another rate is an error."""
    if output.suffix.lower() not in files.OUTPUT_SUFFIXES:
        raise BadInput(f"{output}: expected a name ending in {', '.join(files.OUTPUT_SUFFIXES)}")
    source = files.open_array(input) if input.suffix.lower() == ".npy" else files.open_audio(input)
    if isinstance(source, files.Audio):
        if sample_rate not in (None, source.sample_rate):
            raise BadInput(
                f"{input}: expected {sample_rate:g} Hz, got {source.sample_rate} Hz; resample it"
            )
        sample_rate = source.sample_rate
    loaded = models.load(model, shape, time_dim)
    if loaded.example is None:
        loaded = (
            _audio_example(loaded, source, time_dim)
            if isinstance(source, files.Audio)
            else _array_example(loaded, source)
        )
    program = loaded.compile(
        chunk=chunk, backend=backend, max_length=max_length, sample_rate=sample_rate
    )
    inputs, outputs = program._interface.model.inputs, program._interface.model.outputs
    if len(inputs) != 1 or len(outputs) != 1:
        raise BadInput(
            f"`run` takes a model with one input and one output; this one has {len(inputs)} and "
            f"{len(outputs)}. Wrap it in a module that does, or use it from Python"
        )
    rate = Fraction(sample_rate) * program.ratio if sample_rate else None
    size = chunk or max(1, _BLOCK_ELEMENTS // math.prod(inputs[0].frame))
    stream = program.stream()
    with files.writing(
        output, outputs[0].time_axis or 0, math.prod(outputs[0].frame), rate
    ) as write:
        for block in _chunks(source, inputs[0], size):
            write(leaves(stream.push(block))[0])
        write(np.asarray(leaves(stream.flush())[0]))
