"""CSV: a frame on each row."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from tickwise.cli.formats import table_layout
from tickwise.cli.formats.numbers import Notation
from tickwise.cli.formats.signal import Product, Signal, Warn, Write
from tickwise.cli.formats.table_layout import Layout, Row, has_digit
from tickwise.cli.formats.text import Lines, readable
from tickwise.errors import BadInput
from tickwise.runtime.explain import printable

_LEAST_SAMPLE_LINES, _MOST_SAMPLE_LINES = 32, 256
_HEADER_LINES = 4
_TIME_NAME = re.compile(r"(t|time|time_?stamp|date|index|seconds|sample)([\W_].*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """What the user said about a file; None leaves it to be worked out."""

    columns: Sequence[str] | None = None
    decimal: str | None = None
    skip_rows: int | None = None


def _rows(lines: Lines, delimiter: str) -> Iterator[Row | None]:
    """All but blank rows, with None wherever the next would have to be waited for."""
    strict = delimiter != table_layout.ONE_COLUMN  # whose title may have several quoted cells
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict):
            if "".join(cells).strip():
                yield Row(lines.number, cells)
            if not lines.waiting:
                yield None
    except csv.Error as cause:
        raise BadInput(
            f"line {lines.number} has a stray or unclosed quote, or a huge cell ({cause})"
        ) from cause


def _delimiter(lines: Lines, decimal: str | None) -> str:
    while len(lines.waiting) < _MOST_SAMPLE_LINES:
        if sum(map(has_digit, lines.waiting)) >= _LEAST_SAMPLE_LINES or not lines.read_ahead():
            break
    if lines.waiting and (stated := re.fullmatch(r'"?sep=([,;|\t ])"?\n', lines.waiting[0])):
        next(lines)
        return stated[1]
    return table_layout.find_delimiter(list(lines.waiting)[:_MOST_SAMPLE_LINES], decimal)


class _Parser:
    def __init__(self, layout: Layout, notation: Notation, takes_all: bool) -> None:
        self._layout, self._notation = layout, notation
        self._width = len(layout.names)
        used = set(range(self._width)) - layout.unused | set(layout.chosen)
        self._least_width = max(used) + 1
        self._must_be_empty = sorted(layout.unused - used) if takes_all else []

    def values(self, row: Row) -> list[float]:
        line, cells = row
        if len(cells) != self._width or self._must_be_empty:
            self._check_width(row)
        if self._layout.has_stamps and not has_digit(cells[0]):
            raise BadInput(
                f"line {line} starts with {readable(cells[0])!r:.40} where the others have a time "
                "or a number; remove it if it is a total or a note"
            )
        chosen = self._layout.chosen
        return self._notation.plain([cells[i] for i in chosen]) or [
            self._value(row, i) for i in chosen
        ]

    def _check_width(self, row: Row) -> None:
        line, cells = row
        extra = cells[self._width :] + [cells[i] for i in self._must_be_empty if i < len(cells)]
        if len(cells) < self._least_width or "".join(extra).strip():
            fault = (
                "cut off, or a note" if len(cells) < self._least_width else "not like the others"
            )
            raise BadInput(
                f"line {line} is {fault}: expected {self._least_width} cells, got {len(cells)}"
            )

    def _value(self, row: Row, column: int) -> float:
        try:
            return self._notation.value(row.cells[column])
        except ValueError as fault:
            name, cell = self._layout.names[column], readable(row.cells[column])
            place = f"line {row.line}, column {column + 1}{f' ({name:.40})' * bool(name)}"
            raise BadInput(f"{place}: {cell!r:.40} {fault}") from None


def read(file: io.BufferedReader, start: bytes, dialect: Dialect, warn: Warn) -> Signal:
    """`start` is the first four bytes, which have been read already."""
    lines = Lines(file, start)
    passed = collections.deque(itertools.islice(lines, dialect.skip_rows or 0), _HEADER_LINES)
    delimiter = _delimiter(lines, dialect.decimal)
    rows, ahead, offset = _rows(lines, delimiter), list(lines.waiting), lines.number + 1
    sample = list(itertools.islice(itertools.takewhile(bool, rows), _MOST_SAMPLE_LINES))
    skipped = None if dialect.skip_rows is None else list(table_layout.split(passed, delimiter))
    layout = table_layout.find_layout([row for row in sample if row], dialect.columns, skipped)
    values = [row for row in sample[layout.first :] if row and not row.is_comment]
    above = [*passed, *ahead[: values[0].line - offset]]
    if (
        delimiter == ","
        and dialect.decimal is None
        and (dialect.columns is None or 1 not in layout.chosen)
        and table_layout.may_be_decimal_commas(values, layout, above)
    ):
        raise BadInput(
            f"line {values[0].line}: {','.join(values[0].cells)!r:.40} is ambiguous: pass "
            "`--decimal ,` for one column with decimal commas, or `--decimal .` for two columns"
        )
    names = tuple(layout.names[i] or str(i + 1) for i in layout.chosen)
    if dialect.columns is None and _TIME_NAME.fullmatch(names[0]) and len(names) > 1:
        warn(f"column {names[0]!r:.40} is read as a channel; `--columns 2-` leaves it out")
    chosen = set(layout.chosen)
    cells = (cell for row in values for i, cell in enumerate(row.cells) if i in chosen)
    notation = Notation(dialect.decimal, cells, presume_point=delimiter != ";")
    parser = _Parser(layout, notation, takes_all=dialect.columns is None)

    try:
        parser.values(values[0])
    except BadInput as fault:
        raise BadInput(f"{fault}. If it is a header, pass --skip-rows {values[0].line}") from None

    def blocks(size: int) -> Iterator[np.ndarray]:
        block, last, gaps = [], values[-1], 0
        for row in itertools.chain(values, [None], rows, [None]):
            if row and not row.is_comment:
                block.append(parser.values(last := row))
            if block and (row is None or len(block) == size):
                frames, block = np.array(block), []
                gaps += int(np.count_nonzero(np.isnan(frames)))
                yield frames
        if gaps:
            warn(f"{gaps:,} of its values are NaN, which spreads to the results")
        is_open = last.line == lines.number and not lines.latest.endswith(("\n", '"'))
        if is_open and len(last.cells) - 1 in chosen:
            warn(f"line {last.line} has no line end, so its last value may be cut off")

    return Signal("csv", names, blocks)


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    name = printable(name).replace("\n", "\\n")
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


@contextlib.contextmanager
def writing(file: IO[bytes], product: Product) -> Iterator[Write]:
    port, channels = product.port, product.channels
    if product.header:
        names = [f"{port.name}_{i + 1}" if channels > 1 else port.name for i in range(channels)]
        header = io.StringIO()
        csv.writer(header, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(
            map(_as_text, names)
        )
        file.write(header.getvalue().encode())
    row = ",".join(["%.9g" if port.dtype.kind == "f" else "%d"] * channels) + "\n"

    def write(block: np.ndarray) -> None:
        file.write(((row * len(block)) % tuple(block.ravel().tolist())).encode())

    yield write
