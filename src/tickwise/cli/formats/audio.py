"""Audio files, read by soundfile and checked for the losses that it passes over in silence."""

import contextlib
import hashlib
import os
import re
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
import soundfile

from tickwise import system
from tickwise.cli.formats import pcm, wav
from tickwise.cli.formats.signal import Signal, numbered
from tickwise.errors import BadInput

_CONVERT = "`ffmpeg -i FILE -c:a pcm_f32le -f wav -` converts what can be read"
_UNKNOWN_FRAMES = 2**63 - 1
_FLAC_WIDTHS = {"PCM_S8": 1, "PCM_16": 2, "PCM_24": 3}
_OGG_PAGE = struct.Struct("<5xB8x3IB")  # flags, stream, page number, checksum, segments
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# Where these codecs keep each of WAV's channels. libsndfile leaves them as they are.
_OGG_ORDERS, _ALAC_ORDERS = (
    "021 02134 021534 0216534 02175634",
    "120 1203 12034 120534 1206345 34075612",
)
# libsndfile shortens a stated size to fit the file, and only its log tells.
_RESIZED = re.compile(r"(?m)^ *(?:FORM|SSND|riff|data|Data Size) *: (\d+) \(should be (\d+)\)")
# What libsndfile opens and then gets wrong, by its format, subtype and log.
_MISREAD = {
    r"(?!MP3)\w+ MPEG": "MP3 in another container, whose length is a guess",
    r"W64 .*Subformat(?!.*format : pcm)": "extensible W64 that does not hold integer PCM",
    r"VOC .*multi-segment": "VOC in several blocks",
    r"\w+ G72": "G.721 or G.723, on which decoders disagree",
}


class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or soundfile seeks after each read, which fails in a FLAC file of unknown length."""
        return False


def _check_ogg(file: IO[bytes]) -> None:
    """libsndfile leaves out damaged pages, and all but the first of several streams."""
    has_ended, previous = False, None
    while len(head := file.read(_OGG_PAGE.size)) == _OGG_PAGE.size and head.startswith(b"OggS"):
        flags, stream, number, checksum, segments = _OGG_PAGE.unpack(head)
        page = head[:22] + bytes(4) + head[26:] + (sizes := file.read(segments))
        # Ogg's CRC is zlib's with every bit in the other order, and without its inversions.
        crc = zlib.crc32((page + file.read(sum(sizes))).translate(_MIRRORED), 0xFFFFFFFF)
        if previous and (has_ended or stream != previous[0]):
            raise BadInput(f"it holds several Ogg streams; {_CONVERT}")
        if f"{crc ^ 0xFFFFFFFF:032b}"[::-1] != f"{checksum:032b}" or (
            previous and number != previous[1] + 1
        ):
            raise BadInput(f"it is cut off or damaged before byte {file.tell():,}; {_CONVERT}")
        has_ended, previous = bool(flags & 4), (stream, number)
    if not has_ended:
        raise BadInput(f"it is cut off or damaged: its last Ogg page is missing; {_CONVERT}")


def _size_without_tags(file: IO[bytes]) -> int:
    size = file.seek(0, os.SEEK_END)
    size -= 128 * (system.read_at(file, 3, max(0, size - 128)) == b"TAG")
    if (ape := system.read_at(file, 32, max(0, size - 32))).startswith(b"APETAGEX"):
        size -= int.from_bytes(ape[12:16], "little") + 32 * (ape[23:24] >= b"\x80")
    return size


@contextlib.contextmanager
def _piped(file: IO[bytes], size: int) -> Iterator[IO[bytes]]:
    """Where it can see a file's size, libsndfile estimates an MP3's length, and stops there."""
    reader, writer = os.pipe()

    def feed() -> None:
        with contextlib.suppress(BrokenPipeError), open(writer, "wb") as pipe:
            pipe.writelines(file.read(min(size - at, 4096)) for at in range(0, size, 4096))

    (feeder := threading.Thread(target=feed, daemon=True)).start()
    with contextlib.ExitStack() as stack:
        stack.callback(feeder.join)
        yield stack.enter_context(open(reader, "rb"))


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as cause:
        reason = cause.error_string.strip(". ")
        raise BadInput(
            f"it is cut off or damaged, or of a rare kind ({reason}); {_CONVERT}"
        ) from cause


def _stated_frames(sound: _Decoder) -> int | None:
    """libsndfile reads W64 and GSM on past their end, and overlooks a few missing bytes of CAF."""
    log = sound.extra_info
    for stated, present in (map(int, sizes) for sizes in _RESIZED.findall(log)):
        if not (wav.is_placeholder(stated) or 0 <= present - stated < wav.MOST_PADDING_BYTES):
            fault = "is cut off" if present < stated else "goes on after the length in its header"
            raise BadInput(f"it {fault}: expected {stated:,} bytes, got {present:,}; {_CONVERT}")
    sizes = re.search(r"(?s)(?:Block Align|Bytes / packet) *: ([1-9]\d*).*\ndata : (\d+)\n", log)
    if sizes and sound.format == "CAF":
        return (int(sizes[2]) - 4) // int(sizes[1])
    if sizes and sound.subtype == "GSM610":
        return (int(sizes[2]) - (24 if sound.format == "W64" else 0)) // int(sizes[1]) * 320
    if sizes and sound.format == "W64" and "ADPCM" not in sound.subtype:
        return min(int(sound.frames), (int(sizes[2]) - 24) // int(sizes[1]))
    return None if sound.frames == _UNKNOWN_FRAMES else int(sound.frames)


def read(file: IO[bytes], stack: contextlib.ExitStack) -> Signal:
    """`file` can seek."""
    is_tagged = (nbytes := _size_without_tags(file)) != file.tell()
    file.seek(0)
    if (start := system.read_at(file, 64, 0)).startswith(b"OggS"):
        _check_ogg(file)
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    if is_mp3 := start.startswith(b"\xff"):
        file = stack.enter_context(_piped(file, nbytes))
    with _decoding():
        sound = stack.enter_context(_Decoder(os.dup(file.fileno())))
    for pattern, kind in _MISREAD.items():
        if re.match(pattern, f"{sound.format} {sound.subtype} {sound.extra_info}", re.DOTALL):
            raise BadInput(f"it is {kind}; {_CONVERT}")
    frames = _stated_frames(sound)
    # Otherwise FLAC is read past its stated end, so that any more of it shows as damage.
    most = (
        frames if frames is not None and (is_tagged or sound.format != "FLAC") else _UNKNOWN_FRAMES
    )
    # A FLAC header has no checksum of its own, but most hold a digest of all the samples.
    digest = start[26:42] if sound.format == "FLAC" and sound.subtype in _FLAC_WIDTHS else b""
    has_speakers = sound.subtype == "VORBIS" or (sound.subtype == "OPUS" and start[46] == 1)
    orders = _OGG_ORDERS if has_speakers else _ALAC_ORDERS * sound.subtype.startswith("ALAC")
    order = [int(at) for each in orders.split() if len(each) == sound.channels for at in each]

    def blocks(size: int) -> Iterator[np.ndarray]:
        done, found = 0, hashlib.md5(usedforsecurity=False)
        with _decoding():
            while len(block := sound.read(min(size, most - done), always_2d=True)):
                done += len(block)
                if any(digest):
                    found.update(pcm.as_integers(block, _FLAC_WIDTHS[sound.subtype]))
                yield block[:, order] if order else block
        if frames not in (None, done):
            raise BadInput(f"it is cut off or damaged: expected {frames:,} frames, got {done:,}")
        if any(digest) and found.digest() != digest:
            raise BadInput("it is cut off or damaged: its samples do not match its MD5 digest")
        if is_mp3 and len(file.read(1 << 16).strip(b"\0")) > wav.MOST_PADDING_BYTES:
            raise BadInput(f"it goes on after the length in its header; {_CONVERT}")

    return Signal("wav", numbered(sound.channels), blocks, sound.samplerate, frames)
