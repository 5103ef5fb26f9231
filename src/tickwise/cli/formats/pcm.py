"""Bare samples. libsndfile would hold back a pipe's until a whole block has come."""

import contextlib
import functools
import io
import math
from collections.abc import Generator, Iterator
from typing import IO, Literal, TypeAlias, get_args

import numpy as np

from tickwise.cli.formats.signal import Product, Write
from tickwise.errors import BadInput

Encoding: TypeAlias = Literal["u8", "s16le", "s24le", "s32le", "f32le", "f64le", "mulaw", "alaw"]
OutputEncoding: TypeAlias = Literal["s16le", "s24le", "s32le", "f32le"]

WIDTHS = dict(zip(get_args(Encoding), (1, 2, 3, 4, 4, 8, 1, 1), strict=True))
_LIBSNDFILE_NAMES = {"u8": "PCM_U8", "mulaw": "ULAW", "alaw": "ALAW"}


@functools.cache
def _byte_values(encoding: str) -> np.ndarray:
    import soundfile

    options = {"samplerate": 1, "channels": 1, "subtype": _LIBSNDFILE_NAMES[encoding]}
    return np.asarray(soundfile.read(io.BytesIO(bytes(range(256))), format="RAW", **options)[0])


def _decode(data: bytes, encoding: str) -> np.ndarray:
    if (width := WIDTHS[encoding]) == 1:
        return np.take(_byte_values(encoding), np.frombuffer(data, np.uint8))
    if encoding.startswith("f"):
        return np.frombuffer(data, f"<f{width}")
    # Each sample becomes the high bytes of an int32, which also overlaps the sample before.
    wide = np.ndarray(len(data) // width, "<i4", bytes(4 - width) + data, strides=(width,))
    return np.asarray((wide >> 32 - 8 * width) / 2 ** (8 * width - 1))


def blocks(
    file: io.BufferedReader,
    encoding: str,
    channels: int,
    size: int,
    nbytes: int | None = None,
    padded: bool = False,
) -> Generator[np.ndarray, None, int]:
    """The frames in the next `nbytes`, or up to the end, as they arrive. Returns the bytes read.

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
    if rest and nbytes in (None, done) and not (padded and rest == b"\0" and done % 2 == 0):
        raise BadInput(
            f"it ends within a frame: {done:,} bytes are no whole number of {channels}-channel "
            f"{encoding} frames. It is cut off, or has another encoding or channel count"
        )
    return done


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
