"""Reads a signal from a file in blocks, and writes one without ever leaving half a file."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import soundfile

from tickwise.errors import BadInput

OUTPUT_SUFFIXES = (".wav", ".npy", ".csv")


@dataclass(frozen=True)
class Audio:
    path: Path
    sample_rate: int
    channels: int
    frames: int

    def blocks(self, size: int) -> Iterator[np.ndarray]:
        """Each is [frames, channels]."""
        with _reading(self.path), soundfile.SoundFile(self.path) as file:
            while len(block := file.read(size, dtype="float32", always_2d=True)):
                yield block


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise BadInput(f"{path}: no such file")
    try:
        yield
    except (soundfile.SoundFileError, TypeError, ValueError, EOFError) as cause:
        reason = getattr(cause, "error_string", cause)
        raise BadInput(f"cannot read {path} (expected WAV, FLAC, Ogg or .npy): {reason}") from cause


def open_audio(path: Path) -> Audio:
    with _reading(path):
        info = soundfile.info(path)
    return Audio(path, info.samplerate, info.channels, info.frames)


def open_array(path: Path) -> np.ndarray:
    with _reading(path):
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


@contextlib.contextmanager
def writing(
    path: Path, time_axis: int, channels: int, rate: Fraction | None
) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that appends results. `path` is only replaced once all of them are written."""

    def as_rows(block: np.ndarray) -> np.ndarray:
        return np.moveaxis(block, time_axis, 0).reshape(-1, channels)

    kind = path.suffix.lower()
    if kind == ".wav" and (rate is None or rate.denominator != 1):
        reason = (
            "unknown; pass --sample-rate"
            if rate is None
            else f"{float(rate):g} Hz, not a whole number"
        )
        raise BadInput(f"cannot write {path}: the output's rate is {reason}. Or write .npy or .csv")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        file = partial.open("xb")
    except OSError as cause:
        raise BadInput(f"cannot write {path}: {cause.strerror}") from cause
    try:
        with file:
            if kind == ".wav":
                with soundfile.SoundFile(
                    file.fileno(),
                    "w",
                    int(rate or 0),
                    channels,
                    "FLOAT",
                    format="WAV",
                    closefd=False,
                ) as audio:
                    yield lambda block: audio.write(as_rows(block).astype(np.float32))
            elif kind == ".csv":
                yield lambda block: np.savetxt(
                    file, as_rows(block), "%.9g" if block.dtype.kind == "f" else "%d", ","
                )
            else:
                blocks: list[np.ndarray] = []
                yield blocks.append
                np.save(file, np.concatenate(blocks, time_axis))
        partial.replace(path)
    except soundfile.SoundFileError as cause:
        raise BadInput(f"cannot write {path} with {channels} channels: {cause}") from cause
    finally:
        partial.unlink(missing_ok=True)
