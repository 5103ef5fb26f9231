"""Opens an input by what is in it, and fits it to a model."""

import contextlib
import dataclasses
import functools
import io
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from tickwise.cli import messages
from tickwise.cli.formats import npy, pcm, table, wav
from tickwise.cli.formats.signal import Signal, numbered_columns, size_of
from tickwise.errors import BadInput, Error
from tickwise.ir.model import Port
from tickwise.runtime import ports

_FOREIGN = {
    b"PK\x03\x04": "a zip archive, such as .xlsx or .npz; save it as CSV or .npy",
    b"\x1f\x8b": "compressed; pipe it in through `gunzip -c`",
}
_MOST_UPSAMPLING = 1024


@dataclass(frozen=True)
class Reading:
    """The options that say how to read inputs."""

    dialect: table.Dialect = field(default_factory=table.Dialect)
    raw: str | None = None
    channels: int | None = None
    rate: float | None = None
    mono: bool = False
    resample: bool = False


@dataclass(frozen=True)
class Input:
    content: Signal | npy.Array
    share_read: Callable[[], float | None]  # of its bytes; None for a pipe


def shown(name: str) -> str:
    return "stdin" if name == "-" else messages.one_line(name)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Readers say what is wrong; this adds with which file."""
    try:
        yield
    except (BadInput, OSError) as cause:
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else cause
        raise Error(f"{shown(name)}: {reason}") from cause


def _seekable(file: IO[bytes], start: bytes, stack: contextlib.ExitStack) -> IO[bytes]:
    if size_of(file) is not None and file.tell() == len(start):
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(start)
    shutil.copyfileobj(file, copy)
    copy.flush()
    return copy


def _skip_tag(file: IO[bytes]) -> bytes:
    """Some taggers put ID3 before FLAC. Its size is in four digits of base 128."""
    digits = file.read(6)[2:]
    file.read(sum((digit & 127) << 7 * place for place, digit in enumerate(reversed(digits))))
    return file.read(4)


def _content(
    name: str, file: io.BufferedReader, reading: Reading, stack: contextlib.ExitStack
) -> Signal | npy.Array:
    if reading.raw:
        start = file.peek(12)
        if start[:4] in wav.MAGICS and start[8:12] == b"WAVE":
            raise BadInput("it is a WAV file, whose header is no samples; leave out --raw")
        return pcm.read(file, reading.raw, reading.channels or 1)
    if not (start := file.read(4)):
        raise BadInput("it is empty")
    if start in (b"ID3\2", b"ID3\3", b"ID3\4") and (start := _skip_tag(file)) != b"fLaC":
        raise BadInput("it seems to be MP3; convert it, as with `ffmpeg -i FILE -f wav -`")
    if start in wav.MAGICS:
        return wav.read(file)
    if start == npy.MAGIC:
        return npy.read(_seekable(file, start, stack))
    if start in (b"fLaC", b"OggS"):
        from tickwise.cli.formats import compressed

        return compressed.read(_seekable(file, start, stack), start, stack)
    for magic, kind in _FOREIGN.items():
        if start.startswith(magic):
            raise BadInput(f"it is {kind}")
    return table.read(file, start, reading.dialect, functools.partial(messages.warn, shown(name)))


def open_input(name: str, reading: Reading, stack: contextlib.ExitStack) -> Input:
    """`-` is stdin. The file stays open until `stack` is closed."""
    if name == "-" and sys.stdin.isatty():
        raise BadInput("nothing is piped in")
    source = sys.stdin.fileno() if name == "-" else name
    file = stack.enter_context(open(source, "rb", closefd=name != "-"))  # noqa: SIM115
    content, nbytes = _content(name, file, reading, stack), size_of(file)
    return Input(content, lambda: file.tell() / nbytes if nbytes else None)


def _mapped(
    signal: Signal, names: tuple[str, ...], change: Callable[[np.ndarray], np.ndarray]
) -> Signal:
    return dataclasses.replace(signal, names=names, blocks=lambda n: map(change, signal.blocks(n)))


def selected(signal: Signal, reading: Reading) -> Signal:
    """With `--input-rate`, `--columns` and `--mono` applied."""
    if reading.rate and signal.rate not in (None, reading.rate):
        raise BadInput(f"--input-rate is {reading.rate:g} Hz, but it says {signal.rate:g} Hz")
    signal = dataclasses.replace(signal, rate=signal.rate or reading.rate)
    if reading.dialect.columns and signal.format != "csv":
        spans = [numbered_columns(item, signal.channels) for item in reading.dialect.columns]
        if None in spans:
            raise BadInput("--columns: its channels have no names; give their numbers")
        chosen = [i for span in spans for i in span or ()]
        signal = _mapped(signal, tuple(signal.names[i] for i in chosen), lambda x: x[:, chosen])
    if reading.mono and signal.channels > 1:
        signal = _mapped(signal, ("mono",), lambda x: _floats(x).mean(axis=1, keepdims=True))
    return signal


def resampled(signal: Signal, rate: float) -> Signal:
    import soxr

    assert signal.rate is not None
    ratio = rate / signal.rate
    if not 1 / _MOST_UPSAMPLING <= ratio <= _MOST_UPSAMPLING:
        raise BadInput(f"{signal.rate:g} Hz is too far from {rate:g} Hz to resample")

    def blocks(size: int) -> Iterator[np.ndarray]:
        resampler = soxr.ResampleStream(signal.rate, rate, signal.channels)
        for block in signal.blocks(max(1, int(size / max(ratio, 1)))):
            yield resampler.resample_chunk(np.ascontiguousarray(_floats(block)))
        yield resampler.resample_chunk(np.zeros((0, signal.channels), np.float32), last=True)

    frames = signal.frames and round(signal.frames * ratio)
    return dataclasses.replace(signal, blocks=blocks, rate=rate, frames=frames)


def _floats(block: np.ndarray) -> np.ndarray:
    if block.dtype.kind != "f":
        raise BadInput(f"expected floating-point values, got {block.dtype}; scale PCM to -1..1")
    try:
        with np.errstate(over="raise", invalid="ignore"):
            return block.astype(np.float32, copy=False)
    except FloatingPointError:
        raise BadInput(f"{np.nanmax(np.abs(block)):g} is too large for float32") from None


def _converted(block: np.ndarray, port: Port) -> np.ndarray:
    if (dtype := port.dtype).kind == "f":
        return _floats(block)
    with np.errstate(invalid="ignore"):
        converted = block.astype(dtype)
    if (wrong := block[converted != block]).size:
        raise BadInput(f"the model takes {dtype} values, got {wrong[0]:g}")
    return converted


def fitted(content: Signal | npy.Array, reading: Reading, port: Port, rate: float | None) -> Signal:
    """With the channels and dtype of `port`, at `rate` if that is known."""
    if isinstance(content, npy.Array):
        content = content.signal(port, any_channels=reading.mono or bool(reading.dialect.columns))
    signal, channels = selected(content, reading), math.prod(port.frame)
    if signal.channels != channels:
        names = f" ({', '.join(signal.names):.120})" * (signal.format == "csv")
        ways = ["--mono averages them"] * (channels == 1) + ["--columns picks some"]
        fix = f"; {', and '.join(ways)}" * (signal.channels > channels)
        raise BadInput(
            f"expected {channels} channel{'s' * (channels != 1)}, got {signal.channels}{names}{fix}"
        )
    if reading.resample and not (rate and signal.rate):
        option = "--input-rate, as it states no rate" if rate else "--sample-rate, the model's rate"
        raise BadInput(f"--resample needs {option}")
    if rate and signal.rate and rate != signal.rate:
        if not reading.resample:
            raise BadInput(f"expected {rate:g} Hz, got {signal.rate:g} Hz; --resample converts it")
        signal = resampled(signal, rate)
    signal = dataclasses.replace(signal, rate=signal.rate or rate)
    return _mapped(signal, signal.names, lambda block: _converted(block, port))


def fixed(text: str, port: Port) -> np.ndarray:
    """The value of an input without a time axis: a `.npy` file, or a number to fill it with."""
    with naming(text), contextlib.ExitStack() as stack:
        if re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", text):
            value = np.full(port.frame, float(text))
        elif isinstance(array := open_input(text, Reading(), stack).content, npy.Array):
            value = array.take(0, 0, array.shape[0])
        else:
            raise BadInput("expected a .npy file")
        value = _converted(value, port)
        ports.check(port, value)
        return value
