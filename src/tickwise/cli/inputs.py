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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from tickwise.cli import messages
from tickwise.cli.formats import npy, pcm, table, wav
from tickwise.cli.formats.signal import Signal, numbered, numbered_columns, size_of
from tickwise.cli.options import listed
from tickwise.errors import BadInput, Error
from tickwise.ir import FLOAT
from tickwise.ir.model import Port
from tickwise.runtime import ports

# libsndfile cannot be asked: it uses up a pipe, and takes UTF-16 text for MP3.
_AUDIO = re.compile(
    rb"(?s)(RIF[FX]|RF64|BW64)....WAVE|riff\.\x91|FORM....(AIF[FC]|8SVX|16SV)|caff\0|fLaC|OggS"
    rb"|\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd]|\.snd\0|dns\..\0|NIST_1A\n|Creative Voi|d\xa3.\0"
    rb"|( paf|fap )\0|2BIT\0|PVF1\n|ALawSoundFil|MATLAB 5\.0 M"
)
_FOREIGN = {
    b"PK\x03\x04": "a zip archive, such as .xlsx or .npz; save it as CSV or .npy",
    b"\x1f\x8b": "compressed; pipe it in through `gunzip -c`",
}
_MOST_UPSAMPLING = 1024
_DOUBLE = np.dtype(np.float64)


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


def _after_tags(file: IO[bytes]) -> bytes:
    """The first bytes past any ID3 tags, whose sizes are in four digits of base 128."""
    start = file.read(10)
    while re.match(rb"(?s)ID3[\2-\4].{6}", start):
        nbytes = sum((digit & 127) << 7 * place for place, digit in enumerate(start[:5:-1]))
        file.read(nbytes + 10 * bool(start[5] & 16))  # the flag for a footer
        start = file.read(10)
    return start + file.read(2)


def _audio(file: io.BufferedReader, start: bytes, stack: contextlib.ExitStack) -> Signal:
    header = wav.read_header(file, start) if wav.SIGNATURE.match(start) else None
    if header and header.encoding:
        was_piped = size_of(file) is None or header.data_bytes is None
        is_past_libsndfile = start.startswith(b"BW64") or header.channels > 1024
        if was_piped or is_past_libsndfile:
            return wav.live(file, header)
    from tickwise.cli.formats import audio

    whole = _seekable(file, header.raw if header else start, stack)
    if header:
        end = min(len(header.raw) + (header.data_bytes or 0), size_of(whole) or 0)
        wav.check_end(whole, header, whole.seek(end) - len(header.raw))
    return audio.read(whole, stack)


def _content(
    name: str, file: io.BufferedReader, reading: Reading, stack: contextlib.ExitStack
) -> Signal | npy.Array:
    if reading.raw:
        if wav.SIGNATURE.match(file.peek(12)):
            raise BadInput("it is a WAV file, whose header is no samples; leave out --raw")
        channels = reading.channels or 1
        blocks = functools.partial(pcm.blocks, file, reading.raw, channels)
        return Signal("raw", numbered(channels), blocks)
    if not (start := _after_tags(file)):
        raise BadInput("it is empty")
    if _AUDIO.match(start):
        return _audio(file, start, stack)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return npy.read(_seekable(file, start, stack))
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
        signal = _mapped(signal, ("mono",), lambda x: _floats(x, _DOUBLE).mean(1, keepdims=True))
    return signal


def resampled(signal: Signal, rate: float, dtype: np.dtype[Any]) -> Signal:
    import soxr

    assert signal.rate is not None
    ratio, quality = rate / signal.rate, "VHQ" if dtype == _DOUBLE else "HQ"
    if not 1 / _MOST_UPSAMPLING <= ratio <= _MOST_UPSAMPLING:
        raise BadInput(f"{signal.rate:g} Hz is too far from {rate:g} Hz to resample")

    def blocks(size: int) -> Iterator[np.ndarray]:
        resampler = soxr.ResampleStream(signal.rate, rate, signal.channels, dtype.name, quality)
        for block in signal.blocks(max(1, int(size / max(ratio, 1)))):
            yield resampler.resample_chunk(np.ascontiguousarray(_floats(block, dtype)))
        yield resampler.resample_chunk(np.zeros((0, signal.channels), dtype), last=True)

    frames = signal.frames and round(signal.frames * ratio)
    return dataclasses.replace(signal, blocks=blocks, rate=rate, frames=frames)


def _floats(block: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    if block.dtype.kind != "f":
        raise BadInput(f"expected floating-point values, got {block.dtype}; scale PCM to -1..1")
    try:
        with np.errstate(over="raise", invalid="ignore"):
            return block.astype(dtype, copy=False)
    except FloatingPointError:
        raise BadInput(f"{np.nanmax(np.abs(block)):g} is too large for {dtype}") from None


def _converted(block: np.ndarray, port: Port) -> np.ndarray:
    if (dtype := port.dtype).kind == "f":
        return _floats(block, dtype)
    if block.dtype.kind == "f" and (large := block[np.abs(block) >= np.float64(2**53)]).size:
        raise BadInput(f"{large[0]:g} is too large to be read exactly; give integers as .npy")
    with np.errstate(invalid="ignore"):
        converted = block.astype(dtype)
    if (wrong := block[converted != block]).size:
        raise BadInput(f"the model takes {dtype} values, got {wrong[0]:g}")
    return converted


def _array_signal(array: npy.Array, reading: Reading, port: Port, name: str) -> Signal:
    """With --mono or --columns any number of channels fits, so the shape no longer shows time."""
    signal = array.signal(port, any_channels=reading.mono or bool(reading.dialect.columns))
    if math.prod(port.frame) != signal.channels > (signal.frames or 0):
        doubt = (
            f"laid out like the model's input {ports.describe(port.shape('n'))}, its shape "
            f"{ports.describe(array.shape)} is {signal.frames:,} frames of {signal.channels:,} "
            "channels; transpose it if time is the other axis"
        )
        if len(array.shape) <= len(port.frame):
            raise BadInput(f"{doubt}, or else save it with all of the model's axes")
        messages.warn(shown(name), doubt)
    return signal


def fitted(
    content: Signal | npy.Array,
    reading: Reading,
    port: Port,
    rate: float | None,
    name: str = "input",
) -> Signal:
    """With the channels and dtype of `port`, at `rate` if that is known."""
    if isinstance(content, npy.Array):
        content = _array_signal(content, reading, port, name)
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
        signal = resampled(signal, rate, _DOUBLE if port.dtype == _DOUBLE else FLOAT)
    signal = dataclasses.replace(signal, rate=signal.rate or rate)
    return _mapped(signal, signal.names, lambda block: _converted(block, port))


def names_of(ports: Sequence[Port]) -> str:
    names = ", ".join(messages.one_line(port.name) for port in ports)
    return f"{len(ports)} ({names:.200})" if ports else "none"


def all_fixed(every: Sequence[Port], texts: Sequence[str] | None) -> list[np.ndarray]:
    """The values that --fixed gives to those of these inputs that have no time axis."""
    wanted, given = [x for x in every if x.time_axis is None], listed(texts, "--fixed") or []
    if len(given) != len(wanted):
        raise BadInput(
            f"of inputs without a time axis, the model has {names_of(wanted)}, and --fixed gives "
            f"{len(given)}; each takes a .npy file, or a number to fill it with"
        )
    return [fixed(text, port) for text, port in zip(given, wanted, strict=True)]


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
