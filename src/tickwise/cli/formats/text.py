"""The lines of a text file, in whichever encoding and with whichever line ends it was saved."""

import codecs
import collections
import io
import re

from tickwise.errors import BadInput

_MARKS = {  # UTF-32's start like UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_READ_BYTES = 1 << 16
_LONGEST_LINE = 1 << 24


class Lines:
    """An iterator that also shows what has arrived, so that a live pipe is never waited for."""

    def __init__(self, file: io.BufferedReader, start: bytes) -> None:
        """`start` is the first four bytes, which have been read already."""
        encoding = next((e for mark, e in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        decoder = codecs.getincrementaldecoder(encoding)(errors)
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._file, self._start, self._unfinished = file, start, ""
        self.waiting: collections.deque[str] = collections.deque()
        self.number = 0  # of the latest line given
        self.latest = ""

    def read_ahead(self) -> bool:
        """Adds what has arrived to `waiting`. False at the end of the file."""
        data, self._start = self._start or self._file.read1(_READ_BYTES), b""
        try:
            text = self._decoder.decode(data, final=not data)
        except UnicodeError as cause:
            raise BadInput(f"its text is cut off or damaged ({cause})") from cause
        if (zero := text.find("\0")) >= 0:
            line = self.number + len(self.waiting) + text.count("\n", 0, zero) + 1
            raise BadInput(
                f"it is not WAV, FLAC, Ogg or .npy, and as CSV it has a zero byte in line {line}. "
                "For bare samples, pass --raw; convert other audio with `ffmpeg -i FILE -f wav -`"
            )
        *whole, self._unfinished = (self._unfinished + text).split("\n")
        self.waiting.extend(f"{line}\n" for line in whole)
        if len(self._unfinished) > _LONGEST_LINE:
            raise BadInput(
                f"it has a line of over {_LONGEST_LINE:,} characters; put a frame on each"
            )
        if not data:
            last, self._unfinished = self._unfinished.rstrip("\x1a"), ""  # DOS's end-of-file mark
            self.waiting.extend([last] if last else [])
        return bool(data)

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        while not self.waiting and self.read_ahead():
            pass
        if not self.waiting:
            raise StopIteration
        self.number, self.latest = self.number + 1, self.waiting.popleft()
        return self.latest


def readable(text: str) -> str:
    """Bytes that were not UTF-8 are most often Windows-1252, as in a header's `°C`."""
    if not re.search("[\udc80-\udcff]", text):
        return text
    return text.encode(errors="surrogateescape").decode("cp1252", "replace")
