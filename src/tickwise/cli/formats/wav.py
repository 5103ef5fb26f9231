"""WAV as a stream. libsndfile holds back a pipe's samples, and needs to know their number."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from tickwise.cli.formats import pcm
from tickwise.cli.formats.signal import Product, Signal, Write, numbered, size_of
from tickwise.errors import BadInput

SIGNATURE = re.compile(rb"(?s)(RIFF|RF64|BW64)....WAVE")
MOST_PADDING_BYTES = 4096

_INTEGER, _FLOAT, _A_LAW, _MU_LAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_ENCODINGS = {  # by format tag, and then by bytes per sample
    _INTEGER: {1: "u8", 2: "s16le", 3: "s24le", 4: "s32le"},
    _FLOAT: {4: "f32le", 8: "f64le"},
    _A_LAW: {1: "alaw"},
    _MU_LAW: {1: "mulaw"},
}
_FORMAT = struct.Struct("<HHIIHH")  # tag, channels, rate, bytes a second and a frame, bits
_NO_SIZE = 0xFFFFFFFF
_REPAIR = "`ffmpeg -ignore_length 1 -i FILE -f wav -` gives all that is there"


class Header(NamedTuple):
    raw: bytes  # all that comes before the samples
    encoding: str | None  # None if compressed
    channels: int
    rate: int
    data_bytes: int | None  # None if the writer could not tell
    following_bytes: int  # what the header says comes after the samples


def is_placeholder(nbytes: int) -> bool:
    """Writers that cannot seek back leave 0, or about the largest signed or unsigned size."""
    return nbytes == 0 or any(-(1 << 17) < nbytes - (1 << bits) <= 64 for bits in (31, 32, 63, 64))


def read_header(file: IO[bytes], start: bytes) -> Header:
    """`start` is the signature, which has been read already."""
    raw, chunks = bytearray(start), {}
    while re.fullmatch(rb"(?s)(?!data)[ -~]{4}....", head := file.read(8)):
        nbytes = int.from_bytes(head[4:], "little")
        chunks[head[:4]] = file.read(min(nbytes + nbytes % 2, 1 << 28))
        raw += head + chunks[head[:4]]
    if len(head) < 8 or head[:4] != b"data" or len(chunks.get(b"fmt ", b"")) < _FORMAT.size:
        raise BadInput("its WAV header is cut off or damaged")
    tag, channels, rate, _, frame_bytes, bits = _FORMAT.unpack_from(chunks[b"fmt "])
    tag = int.from_bytes(chunks[b"fmt "][24:26], "little") if tag == _EXTENSIBLE else tag
    encoding = _ENCODINGS.get(tag, {}).get(width := -(-bits // 8))
    if not channels or not rate or (encoding and frame_bytes != channels * width):
        raise BadInput(f"its WAV header is damaged: {channels} channels of {bits} bits, {rate} Hz")
    total, nbytes = struct.unpack("<II", start[4:8] + head[4:])
    if nbytes == _NO_SIZE and len(chunks.get(b"ds64", b"")) >= 16:
        total, nbytes = struct.unpack_from("<QQ", chunks[b"ds64"])
    following = 0 if is_placeholder(total) and not nbytes else total - len(raw) - nbytes
    stated = None if is_placeholder(nbytes) and following < 8 else nbytes
    return Header(bytes(raw + head), encoding, channels, rate, stated, following)


def check_end(file: IO[bytes], header: Header, present: int) -> None:
    """`file` stands after the `present` bytes of samples. Only metadata may follow them."""
    if (stated := header.data_bytes) is None:
        return
    if present < stated:
        unit = header.channels * pcm.WIDTHS[header.encoding] if header.encoding else 1
        counts = f"{stated // unit:,} {'frames' if header.encoding else 'bytes'}"
        raise BadInput(f"it is cut off: expected {counts}, got {present // unit:,}; {_REPAIR}")
    rest = file.read(MOST_PADDING_BYTES)
    rest = rest[1:] if stated % 2 and not rest[:1].isalpha() else rest
    is_padding = len(rest) < MOST_PADDING_BYTES - 1 and not rest.strip(b"\0")
    fits = 8 + int.from_bytes(rest[4:8], "little") <= header.following_bytes
    is_chunk = fits and re.match(rb"[ -~]{4}", rest) and not SIGNATURE.match(rest)
    if not (is_padding or is_chunk or re.match(rb"ID3|id3 |TAG|LIST|APETAGEX", rest)):
        raise BadInput(f"it goes on after the length in its WAV header; {_REPAIR}")


def live(file: io.BufferedReader, header: Header) -> Signal:
    def blocks(size: int) -> Iterator[np.ndarray]:
        assert header.encoding is not None
        arrived = pcm.blocks(file, header.encoding, header.channels, size, header.data_bytes, True)
        check_end(file, header, (yield from arrived))

    return Signal("wav", numbered(header.channels), blocks, header.rate)


def _header(product: Product, data_bytes: int | None) -> bytes:
    """Of one length whatever the size, since a JUNK chunk keeps room for RF64's."""
    width, rate = pcm.WIDTHS[product.encoding], int(product.rate or 0)
    tag, frame_bytes = _FLOAT if product.encoding == "f32le" else _INTEGER, width * product.channels
    fields = _FORMAT.pack(tag, product.channels, rate, rate * frame_bytes, frame_bytes, 8 * width)
    fields += bytes(2 * (tag == _FLOAT))  # all but integer PCM state the size of an extension
    described = struct.pack("<4sI", b"fmt ", len(fields)) + fields
    magic, name, large, sizes = b"RIFF", b"JUNK", (0, 0, 0), (_NO_SIZE, _NO_SIZE)
    if data_bytes is not None:
        total = 48 + len(described) + data_bytes + data_bytes % 2
        if total < _NO_SIZE:
            sizes = total, data_bytes
        else:
            magic, name, large = b"RF64", b"ds64", (total, data_bytes, data_bytes // frame_bytes)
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
