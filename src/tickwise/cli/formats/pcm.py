"""Bare samples. libsndfile would hold back a pipe's until a whole block has come."""

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from typing import IO, Literal, TypeAlias

import numpy as np

from tickwise.cli.formats.signal import Product, Signal, Write, numbered, size_of
from tickwise.errors import BadInput

Encoding: TypeAlias = Literal["u8", "s16le", "s24le", "s32le", "f32le", "f64le", "mulaw", "alaw"]
OutputEncoding: TypeAlias = Literal["s16le", "s24le", "s32le", "f32le"]

WIDTHS = {
    "u8": 1,
    "s16le": 2,
    "s24le": 3,
    "s32le": 4,
    "f32le": 4,
    "f64le": 8,
    "mulaw": 1,
    "alaw": 1,
}
_LIBSNDFILE_NAMES = {"u8": "PCM_U8", "mulaw": "ULAW", "alaw": "ALAW"}


@functools.cache
def _byte_values(encoding: str) -> np.ndarray:
    import soundfile

    codes, subtype = io.BytesIO(bytes(range(256))), _LIBSNDFILE_NAMES[encoding]
    options = {"samplerate": 1, "channels": 1, "format": "RAW", "subtype": subtype}
    return np.asarray(soundfile.read(codes, dtype="float32", **options)[0])


def _decode(data: bytes, encoding: str) -> np.ndarray:
    width = WIDTHS[encoding]
    if width == 1:
        return np.take(_byte_values(encoding), np.frombuffer(data, np.uint8))
    if encoding.startswith("f"):
        return np.frombuffer(data, f"<f{width}")
    if width == 3:
        widened = np.zeros((len(data) // 3, 4), np.uint8)
        widened[:, 1:] = np.frombuffer(data, np.uint8).reshape(-1, 3)
        data, width = widened.tobytes(), 4
    samples = np.frombuffer(data, f"<i{width}").astype(np.float32)
    samples /= 2 ** (8 * width - 1)
    return samples


def blocks(
    file: io.BufferedReader,
    encoding: str,
    channels: int,
    nbytes: int | None,
    size: int,
    padded: bool,
) -> Iterator[np.ndarray]:
    """The frames in the next `nbytes`, or up to the end, as soon as they arrive.

    If `padded`, a last zero byte may only be there to make the count even.
    """
    frame_bytes, done, rest = WIDTHS[encoding] * channels, 0, b""
    total = math.inf if nbytes is None else nbytes
    while data := file.read1(int(min(size * frame_bytes, total - done))):
        done, data = done + len(data), rest + data
        whole = len(data) - len(data) % frame_bytes
        if padded and nbytes is None and frame_bytes == 1 and done % 2 == 0 and not data[-1]:
            whole -= 1  # as a sample it would be a loud click
        rest = data[whole:]
        if whole:
            yield _decode(data[:whole], encoding).reshape(-1, channels)
    if nbytes is not None and done < nbytes:
        raise BadInput(
            f"it is cut off: expected {nbytes // frame_bytes:,} frames, got {done // frame_bytes:,}"
        )
    if rest and not (padded and rest == b"\0" and done % 2 == 0):
        raise BadInput(
            f"it ends within a frame: {done:,} bytes are no whole number of {channels}-channel "
            f"{encoding} frames. It is cut off, or has another encoding or channel count"
        )


def read(file: io.BufferedReader, encoding: str, channels: int) -> Signal:
    def all_blocks(size: int) -> Iterator[np.ndarray]:
        return blocks(file, encoding, channels, None, size, padded=False)

    nbytes = size_of(file)
    frames = None if nbytes is None else nbytes // (WIDTHS[encoding] * channels)
    return Signal("raw", numbered(channels), all_blocks, frames=frames)


def as_integers(block: np.ndarray, width: int) -> bytes:
    """Signed, little-endian, and `width` bytes each."""
    scale = 2.0 ** (8 * width - 1)
    levels: np.ndarray = np.rint(np.nan_to_num(block.astype(float) * scale)).clip(-scale, scale - 1)
    return levels.astype("<i4", order="C").view(np.uint8).reshape(-1, 4)[:, :width].tobytes()


@contextlib.contextmanager
def writing(file: IO[bytes], product: Product, *, for_listening: bool = False) -> Iterator[Write]:
    """Floats can hold any level, so they only draw a warning if they are `for_listening`."""
    exact, width = product.encoding == "f32le", WIDTHS[product.encoding]
    loud, undefined, peak = 0, 0, 0.0

    def write(block: np.ndarray) -> None:
        nonlocal loud, undefined, peak
        levels = np.abs(block.astype(np.float32))
        loud += int(np.count_nonzero(levels > 1))
        undefined += int(np.count_nonzero(np.isnan(levels)))
        peak = float(np.fmax.reduce(levels, axis=None, initial=peak))
        file.write(block.astype("<f4").tobytes() if exact else as_integers(block, width))

    yield write
    if loud and not exact:
        product.warn(f"clipped {loud:,} samples (peak {peak:.3g}); --encoding f32le keeps them")
    elif loud and for_listening:
        product.warn(
            f"{loud:,} samples exceed full scale (peak {peak:.3g}), and will clip if played"
        )
    if undefined and (for_listening or not exact):
        product.warn(f"{undefined:,} samples are NaN{', and were written as 0' * (not exact)}")
