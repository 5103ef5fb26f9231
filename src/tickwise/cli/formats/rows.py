"""Turns the bytes of a table into rows of cells, as they arrive."""

import codecs
import csv
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import charset_normalizer

from tickwise.cli.formats.numbers import is_missing, is_number
from tickwise.cli.formats.signal import Warn
from tickwise.errors import BadInput

ONE_COLUMN = "\x1f"  # a delimiter that does not occur
LEAST_SAMPLE_LINES = 32

# A table is not prose: judged as such, its minus signs and units pass for Chinese or Cyrillic. So
# the choice is narrow, and rests on what decodes. Latin-1 takes any bytes, and keeps the digits.
_DETECTION: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"],
    "threshold": math.inf,
    "steps": 1,
    "chunk_size": 1,
    "preemptive_behaviour": False,
}
_READ_BYTES, _LONGEST_LINE = 1 << 16, 1 << 24


class Row(NamedTuple):
    line: int
    text: str  # of its first line
    cells: list[str]
    is_comment: bool

    @property
    def is_filled(self) -> bool:
        return not self.is_comment and bool("".join(self.cells).strip())


def lines(file: io.BufferedReader, start: bytes) -> Iterator[str]:
    """With an empty string wherever the next line may have to be waited for."""
    pieces = iter(lambda: file.read1(_READ_BYTES), b"")
    for piece in pieces:
        start += piece
        if len(start) >= _READ_BYTES or max(map(start.count, b"\r\n")) >= LEAST_SAMPLE_LINES:
            break
    whole = next((n for n in range(len(start) // 4 * 4, 0, -4) if start[n - 1] < 128), 0)
    match = charset_normalizer.from_bytes(start[:whole], **_DETECTION)[0]  # of whole characters
    decoder = codecs.getincrementaldecoder(match.encoding)("surrogateescape")
    decode, unfinished = io.IncrementalNewlineDecoder(decoder, translate=True).decode, ""
    for piece in itertools.chain([start], pieces, [b""]):
        try:
            text = unfinished + decode(piece, final=not piece).replace("\ufeff", "")
        except UnicodeError as cause:
            raise BadInput(f"its text is cut off or damaged ({cause})") from cause
        *finished, unfinished = text.split("\n")
        if len(unfinished) > _LONGEST_LINE:
            raise BadInput(f"a line is over {_LONGEST_LINE:,} characters long; put a frame on each")
        yield from (f"{line}\n" for line in finished)
        yield "" if piece else unfinished.rstrip("\x1a")  # DOS's end-of-file mark


def split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # a huge cell, so not this delimiter
        return []


def find_delimiter(sample: Sequence[str], decimal: str | None) -> str:
    """Commas and spaces also occur within cells, so the other delimiters go first."""
    later = [line.strip("\n ") for line in sample[len(sample) // 2 :][-32:]]  # past any title

    def splits(delimiter: str, only_numbers: bool = False) -> bool:
        test, rows = all if only_numbers else any, (split(line, delimiter) for line in later)
        return 2 * sum(len(row) > 1 and test(map(is_number, row)) for row in rows) >= len(later)

    if delimiter := next(filter(splits, "\t;|"), None):
        return delimiter
    if decimal == "," and all(map(is_number, later)):
        return ONE_COLUMN
    return " " if splits(" ", only_numbers=True) else next(filter(splits, ", "), ONE_COLUMN)


def parse(lines: Iterator[str], delimiter: str, number: int, warn: Warn) -> Iterator[Row | None]:
    """The rows after line `number`, with None wherever the next may have to be waited for."""
    # Comments never reach the reader, since a quote in one would swallow the rows after it.
    first: list[str] = []
    source = iter(lambda: first.pop() if first else next(filter(None, lines), ""), "")
    strict = delimiter != ONE_COLUMN  # whose title may have several quoted cells
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for line in lines:
        if not line:
            yield None
            continue
        at, text = number + reader.line_num + 1, line.lstrip(" ")
        if "\0" in line:
            raise BadInput(
                f"it is not audio or .npy, and as CSV it has a zero byte in line {at}. For bare "
                "samples, pass --raw; convert other audio with `ffmpeg -i FILE -f wav -`"
            )
        if text.startswith("#") and not is_missing(text.split(delimiter)[0]):
            number += 1
            yield Row(at, line, split(text.lstrip("# "), delimiter), is_comment=True)
            continue
        first.append(line)
        try:
            cells = next(reader)
        except csv.Error as cause:
            fault = f"a stray or unclosed quote, or a huge cell ({cause})"
            raise BadInput(f"line {at} has {fault}") from cause
        if (last := number + reader.line_num) > at:
            inside = "\n".join(cell.replace(delimiter, "\n") for cell in cells if "\n" in cell)
            if any(map(is_number, inside.split("\n"))):
                warn(f"quotes make one row of lines {at} to {last}; remove any stray ones")
        yield Row(at, line, cells, text.startswith('"#') and not is_missing(cells[0]))
