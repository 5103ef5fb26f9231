"""FLAC and Ogg, decoded by libsndfile and checked for what it passes over in silence."""

import contextlib
import hashlib
import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
import soundfile

from tickwise.cli.formats import pcm
from tickwise.cli.formats.signal import Signal, numbered
from tickwise.errors import BadInput

_PAGE = struct.Struct("<5xB8x3IB")  # of Ogg: flags, stream, page number, checksum, segments
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_LAST_PAGE = 4
_FLAC_DIGEST_AT = 26
_FLAC_WIDTHS = {"PCM_S8": 1, "PCM_16": 2, "PCM_24": 3}
_UNKNOWN_FRAMES = 2**63 - 1


class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or soundfile seeks after each read, which fails in a FLAC file of unknown length."""
        return False


def _checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with every bit in the other order, and without its inversions."""
    mirrored = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRRORED), "big")


def _check_ogg(file: IO[bytes]) -> None:
    """libsndfile leaves out damaged pages, and all but the first of several streams."""
    flags, streams, previous = 0, set(), None
    file.seek(0)
    while len(head := file.read(_PAGE.size)) == _PAGE.size and head.startswith(b"OggS"):
        has_ended = flags & _LAST_PAGE
        flags, stream, number, checksum, segments = _PAGE.unpack(head)
        sizes = file.read(segments)
        if _checksum(head[:22] + bytes(4) + head[26:] + sizes + file.read(sum(sizes))) != checksum:
            raise BadInput(f"it is cut off or damaged in the Ogg page before byte {file.tell():,}")
        streams.add(stream)
        if has_ended or len(streams) > 1:
            raise BadInput("it holds several Ogg streams; join them with `ffmpeg -i FILE -f wav -`")
        if previous not in (None, number - 1):
            raise BadInput(f"it is damaged: Ogg page {number} comes after page {previous}")
        previous = number
    if not flags & _LAST_PAGE:
        raise BadInput("it is cut off or damaged: its last Ogg page is missing")


@contextlib.contextmanager
def _decoding(fault: str) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as cause:
        raise BadInput(f"it is {fault} ({cause.error_string.strip()})") from cause


def read(file: IO[bytes], magic: bytes, stack: contextlib.ExitStack) -> Signal:
    """`file` can seek."""
    if magic == b"OggS":
        _check_ogg(file)
    # A FLAC header has no checksum of its own, but most hold a digest of all the samples.
    stated = os.pread(file.fileno(), 16, _FLAC_DIGEST_AT) if magic == b"fLaC" else b""
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    with _decoding("cut off, damaged, or not plain FLAC, Vorbis or Opus"):
        sound = stack.enter_context(_Decoder(os.dup(file.fileno())))
    stated = stated if sound.subtype in _FLAC_WIDTHS else b""
    frames = None if sound.frames == _UNKNOWN_FRAMES else sound.frames

    def blocks(size: int) -> Iterator[np.ndarray]:
        done, digest = 0, hashlib.md5(usedforsecurity=False)
        with _decoding("cut off or damaged"):
            while len(block := sound.read(size, dtype="float32", always_2d=True)):
                done += len(block)
                if any(stated):
                    digest.update(pcm.as_integers(block, _FLAC_WIDTHS[sound.subtype]))
                yield block
        if frames not in (None, done):
            raise BadInput(f"it is cut off or damaged: expected {frames:,} frames, got {done:,}")
        if any(stated) and digest.digest() != stated:
            raise BadInput("it is cut off or damaged: its samples do not match its MD5 digest")

    return Signal("wav", numbered(sound.channels), blocks, sound.samplerate, frames)
