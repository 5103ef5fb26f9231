"""WAV and RF64. libsndfile takes a cut-off file for a shorter one, and shifts RF64 on a pipe."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from tickwise.cli.formats import pcm
from tickwise.cli.formats.signal import Product, Signal, Write, numbered, size_of
from tickwise.errors import BadInput

MAGICS = (b"RIFF", b"RF64", b"BW64")

_INTEGER, _FLOAT, _A_LAW, _MU_LAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_ENCODINGS = {  # by format tag and bytes per sample
    (_INTEGER, 1): "u8",
    (_INTEGER, 2): "s16le",
    (_INTEGER, 3): "s24le",
    (_INTEGER, 4): "s32le",
    (_FLOAT, 4): "f32le",
    (_FLOAT, 8): "f64le",
    (_A_LAW, 1): "alaw",
    (_MU_LAW, 1): "mulaw",
}
_FORMAT = struct.Struct("<HHIIHH")  # tag, channels, rate, bytes a second and a frame, bits
_NO_SIZE = 0xFFFFFFFF
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_KEPT_CHUNK_BYTES = 40
_MOST_PADDING_BYTES = 4096
_REPAIR = "`ffmpeg -ignore_length 1 -i FILE -f wav -` gives all that is there"


@dataclass(frozen=True)
class _Header:
    format: bytes
    data_bytes: int
    following_bytes: int  # what the header says comes after the samples


def _exactly(file: IO[bytes], count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise BadInput("it is cut off within its WAV header, or has no data chunk")
    return data


def _read_header(file: IO[bytes]) -> _Header:
    riff_bytes, form = struct.unpack("<I4s", _exactly(file, 8))
    if form != b"WAVE":
        raise BadInput(f"it is a RIFF file of kind {form.decode('latin-1')!r}, not WAV")
    chunks, position = {}, 4
    while True:
        name, nbytes = struct.unpack("<4sI", _exactly(file, 8))
        position += 8
        if name == b"data":
            break
        if not _CHUNK_NAME.fullmatch(name):
            raise BadInput(f"its WAV header is damaged near byte {position}")
        nbytes += nbytes % 2
        start = _exactly(file, min(nbytes, _KEPT_CHUNK_BYTES))
        if name in (b"fmt ", b"ds64"):
            chunks[name] = start
        for skipped in range(len(start), nbytes, 1 << 16):
            _exactly(file, min(nbytes - skipped, 1 << 16))
        position += nbytes
    if nbytes == _NO_SIZE and len(chunks.get(b"ds64", b"")) >= 16:
        riff_bytes, nbytes = struct.unpack_from("<QQ", chunks[b"ds64"])
    following = 0 if _is_placeholder(riff_bytes) and not nbytes else riff_bytes - position - nbytes
    return _Header(chunks.get(b"fmt ", b""), nbytes, following)


def _is_placeholder(nbytes: int) -> bool:
    """Writers that cannot seek back leave 0, or about the largest signed or unsigned size."""
    return nbytes == 0 or any(-(1 << 17) < nbytes - (1 << bits) <= 64 for bits in (31, 32, 63, 64))


def _read_format(chunk: bytes) -> tuple[str, int, int]:
    """The encoding, channel count and rate."""
    if len(chunk) < _FORMAT.size:
        raise BadInput("its WAV header has no format chunk before the samples")
    tag, channels, rate, _, frame_bytes, bits = _FORMAT.unpack_from(chunk)
    if tag == _EXTENSIBLE:
        tag = int.from_bytes(chunk[24:26], "little")
    width = -(-bits // 8)
    if (encoding := _ENCODINGS.get((tag, width))) is None:
        raise BadInput(
            f"its WAV encoding (format {tag:#x}, {bits} bits) is not PCM, float, mu-law or A-law; "
            "convert it, as with `ffmpeg -i FILE -f wav -`"
        )
    if not channels or not rate or frame_bytes != channels * width:
        raise BadInput(
            f"its WAV header is damaged: {channels} channels of {bits} bits at {rate} Hz, "
            f"in frames of {frame_bytes} bytes"
        )
    return encoding, channels, rate


def _check_end(file: IO[bytes], header: _Header) -> None:
    """Only metadata may follow the samples. More samples would be lost without a word."""
    rest = file.read(_MOST_PADDING_BYTES)
    if header.data_bytes % 2 and not rest[:1].isalpha():
        rest = rest[1:]
    is_padding = len(rest) < _MOST_PADDING_BYTES - 1 and not rest.strip(b"\0")
    is_chunk = (
        _CHUNK_NAME.match(rest)
        and rest[:4] not in MAGICS
        and 8 + int.from_bytes(rest[4:8], "little") <= header.following_bytes
    )
    if not (is_padding or is_chunk or rest.startswith((b"ID3", b"id3 ", b"TAG", b"LIST"))):
        raise BadInput(f"it goes on after the length in its WAV header; {_REPAIR}")


def read(file: io.BufferedReader) -> Signal:
    """`file` stands just after its first four bytes."""
    header = _read_header(file)
    encoding, channels, rate = _read_format(header.format)
    is_open_ended = _is_placeholder(header.data_bytes) and header.following_bytes < 8
    nbytes, frame_bytes = (
        None if is_open_ended else header.data_bytes,
        channels * pcm.WIDTHS[encoding],
    )
    present = None if (total := size_of(file)) is None else total - file.tell()
    if nbytes is not None and present is not None and present < nbytes:
        raise BadInput(
            f"it is cut off: expected {nbytes // frame_bytes:,} frames, "
            f"got {present // frame_bytes:,}; {_REPAIR}"
        )

    def blocks(size: int) -> Iterator[np.ndarray]:
        yield from pcm.blocks(file, encoding, channels, nbytes, size, padded=True)
        if nbytes is not None:
            _check_end(file, header)

    known = present if nbytes is None else nbytes
    return Signal("wav", numbered(channels), blocks, rate, known and known // frame_bytes)


def _header(product: Product, data_bytes: int | None) -> bytes:
    """Of one length whatever the size, since a JUNK chunk keeps room for RF64's."""
    width, rate = pcm.WIDTHS[product.encoding], int(product.rate or 0)
    tag, frame_bytes = _FLOAT if product.encoding == "f32le" else _INTEGER, width * product.channels
    fields = _FORMAT.pack(tag, product.channels, rate, rate * frame_bytes, frame_bytes, 8 * width)
    fields += bytes(2 * (tag == _FLOAT))  # all but integer PCM state the size of an extension
    described = struct.pack("<4sI", b"fmt ", len(fields)) + fields
    magic, name, large, sizes = b"RIFF", b"JUNK", (0, 0, 0), (_NO_SIZE, _NO_SIZE)
    if data_bytes is not None:
        riff_bytes = 48 + len(described) + data_bytes + data_bytes % 2
        if riff_bytes < _NO_SIZE:
            sizes = riff_bytes, data_bytes
        else:
            magic, name, large = (
                b"RF64",
                b"ds64",
                (riff_bytes, data_bytes, data_bytes // frame_bytes),
            )
    start = struct.pack("<4sI4s4sI3QI", magic, sizes[0], b"WAVE", name, 28, *large, 0)
    return start + described + struct.pack("<4sI", b"data", sizes[1])


@contextlib.contextmanager
def writing(file: IO[bytes], product: Product) -> Iterator[Write]:
    rate, frame_bytes = product.rate, product.channels * pcm.WIDTHS[product.encoding]
    if rate is None or rate.denominator != 1:
        reason = "unknown; pass --sample-rate" if rate is None else f"{float(rate):g} Hz, not whole"
        raise BadInput(f"the output's rate is {reason}. Or write .npy or .csv")
    if frame_bytes > 0xFFFF or rate * frame_bytes > _NO_SIZE:
        raise BadInput(f"WAV cannot hold {product.channels} channels at {rate} Hz; write .npy")
    start = None if size_of(file) is None or "a" in file.mode else file.tell()
    file.write(header := _header(product, None))
    with pcm.writing(file, product, for_listening=True) as write:
        yield write
    if start is not None:
        data_bytes = file.tell() - start - len(header)
        file.write(bytes(data_bytes % 2))
        file.seek(start)
        file.write(_header(product, data_bytes))
        file.seek(0, io.SEEK_END)
