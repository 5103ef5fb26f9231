"""CSV: a frame on each row."""

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from tickwise.cli.formats import rows
from tickwise.cli.formats.numbers import Notation, is_missing, is_number
from tickwise.cli.formats.rows import Row
from tickwise.cli.formats.signal import Product, Signal, Warn, Write
from tickwise.cli.formats.table_layout import TOTAL, Layout, find_layout, has_digit
from tickwise.errors import BadInput
from tickwise.runtime.explain import printable

_MOST_SAMPLE_LINES, _MOST_TITLE_LINES, _HEADER_LINES = 256, 4096, 4
_TIME_NAME = re.compile(r"(?i)(t|time|time_?stamp|date|index|seconds|sample)([\W_].*)?")
_ONE_OR_TWO_NUMBERS = re.compile(r"[-+]?[0-9]+(,[0-9]+([eE][-+]?[0-9]+)?)?")


class Dialect(NamedTuple):
    """What the user said about a file; None leaves it to be worked out."""

    columns: Sequence[str] | None = None
    decimal: str | None = None
    skip_rows: int | None = None


def _open(
    lines: Iterator[str], dialect: Dialect, warn: Warn
) -> tuple[str, list[Row], Iterator[Row | None]]:
    """The delimiter, the last rows that `--skip-rows` passes over, and all the others."""
    number, ahead, sample = dialect.skip_rows or 0, [], []
    passed = collections.deque(itertools.islice(filter(None, lines), number), _HEADER_LINES)
    for line in lines:
        ahead += [line] * bool(line)
        sample += [line] * (has_digit(line) and not line.startswith("#"))
        enough = _MOST_SAMPLE_LINES if line else rows.LEAST_SAMPLE_LINES
        if len(sample) >= enough or len(ahead) >= _MOST_TITLE_LINES:
            break
    if stated := re.fullmatch(r'"?sep=([,;|\t ])"?[,;]*\n', "".join(ahead[:1])):
        number, ahead = number + 1, ahead[1:]
    delimiter = stated[1] if stated else rows.find_delimiter(sample, dialect.decimal)
    skipped = [Row(0, line, rows.split(line.lstrip("# "), delimiter), True) for line in passed]
    lines = itertools.chain(ahead, [""], lines)
    return delimiter, skipped, rows.parse(lines, delimiter, number, warn)


def _check_decimal_commas(values: Sequence[Row], above: Sequence[Row]) -> None:
    """Two columns of whole numbers may be one. `left,right` settles it; `Level, dB` does not."""
    lines = [",".join(row.cells) for row in values]
    header = next((row.text for row in reversed(above) if row.text.strip()), "")
    if all(map(_ONE_OR_TWO_NUMBERS.fullmatch, lines)) and (
        not re.search(r",\S", header) or any(re.search("^-0,|,0[0-9]", line) for line in lines)
    ):
        raise BadInput(
            f"line {values[0].line}: {lines[0]!r:.40} is ambiguous: pass `--decimal ,` for one "
            "column with decimal commas, or `--decimal .` for two columns"
        )


def _check_numbered_header(values: Sequence[Row], warn: Warn) -> None:
    """pandas numbers the columns of a table that has no names."""
    first, *later = ([cell.strip() for cell in row.cells if cell.strip()] for row in values)
    doubt = (
        f"line {values[0].line} ({', '.join(first):.40}) may number the columns; pass "
        f"--skip-rows {values[0].line} if it does, or --skip-rows 0 if it holds values"
    )
    for start in (0, 1):
        counted = [[str(start + len(first) * n + i) for i in range(len(first))] for n in (0, 1)]
        if first[1:] and later and first == counted[0] and later[0] != counted[1]:
            raise BadInput(doubt)
    if first == ["0"] and later and first not in later:
        warn(doubt)


def _values(layout: Layout, notation: Notation, takes_all: bool, row: Row) -> list[float]:
    line, _, cells, _ = row
    if not (takes_all and len(cells) == len(layout.chosen) == layout.least_width):
        known = layout.chosen if takes_all else range(len(layout.names))
        is_short = len(cells) < layout.least_width
        if is_short or any(cells[i].strip() for i in set(range(len(cells))).difference(known)):
            fault = "cut off, or a note" if is_short else "not like the others"
            raise BadInput(
                f"line {line} is {fault}: expected {layout.least_width} cells, got {len(cells)}"
            )
    if layout.has_stamps and not has_digit(cells[0]):
        raise BadInput(
            f"line {line} starts with {cells[0]!r:.40} where the others have a time or a number; "
            "remove it if it is a total or a note"
        )
    if total := next((cells[i] for i in layout.labels if TOTAL.fullmatch(cells[i])), None):
        raise BadInput(f"line {line} is labelled {total!r:.40}; remove it, as a total is no frame")
    values = notation.plain([cells[i] for i in layout.chosen]) or []
    for i in () if values else layout.chosen:
        try:
            values.append(notation.value(cells[i]))
        except ValueError as cause:
            name = f" ({layout.names[i]:.40})" * bool(layout.names[i])
            raise BadInput(f"line {line}, column {i + 1}{name}: {cells[i]!r:.40} {cause}") from None
    return values


def _check_top(values: Sequence[Row], convert: Callable[[Row], list[float]]) -> None:
    """Settings such as `Gain,2` pass for values, so the true header may be some rows down."""
    faults: dict[int, BadInput] = {}
    for at, row in enumerate(values):
        try:
            if at == len(faults) or not any(is_number(c) or is_missing(c) for c in row.cells if c):
                convert(row)
        except BadInput as fault:
            faults[row.line] = fault
    if faults:
        last = min(faults) if values[-1].line in faults else max(faults)
        hint = f"If the values start after line {last}, pass --skip-rows {last}"
        raise BadInput(f"{faults[min(faults)]}. {hint}")


def _may_be_a_frame(row: Row, width: int) -> bool:
    """Of a row that is left out: one with no values, or a comment such as `#3,0.5` or `#YOK`."""
    if not row.is_comment:
        return len(row.cells) > 1 or width == 1
    is_odd = re.match(r'"?#[^a-z]', row.text) or any(map(is_number, row.cells[1:]))
    return max(1, len(row.cells)) == width and bool(is_odd and re.match(r'"?#\S', row.text))


def read(file: io.BufferedReader, start: bytes, dialect: Dialect, warn: Warn) -> Signal:
    """`start` is the first bytes, which have been read already."""
    delimiter, skipped, remaining = _open(rows.lines(file, start), dialect, warn)
    sample = list(filter(None, itertools.takewhile(bool, remaining)))
    layout = find_layout(sample, skipped, dialect.columns, warn)
    below = sample[layout.first :]
    values, width = [row for row in below if row.is_filled], len(layout.names)
    if dialect.skip_rows is None and not all(layout.names[i] for i in layout.chosen):
        _check_numbered_header(values, warn)
    is_second_named = dialect.columns and 1 in layout.chosen
    if (delimiter, width, dialect.decimal) == (",", 2, None) and not is_second_named:
        _check_decimal_commas(values, [*skipped, *(r for r in sample if r.line < values[0].line)])
    names = tuple(layout.names[i] or str(i + 1) for i in layout.chosen)
    is_index = not layout.names[0] and all(layout.names[1:]) and 0 in layout.chosen
    if not dialect.columns and names[1:] and (is_index or _TIME_NAME.fullmatch(names[0])):
        warn(f"column {names[0]!r:.40} is read as a channel; `--columns 2-` leaves it out")
    cells = (row.cells[i] for row in values for i in layout.chosen if i < len(row.cells))
    notation = Notation(dialect.decimal, cells, delimiter, warn)
    convert = functools.partial(_values, layout, notation, not dialect.columns)
    _check_top(values, convert)

    def blocks(size: int) -> Iterator[np.ndarray]:
        block, last, undefined = [], values[-1], 0
        for row in _filled(itertools.chain(below, [None], remaining, [None]), width, warn):
            if row:
                block.append(convert(last := row))
            if block and (row is None or len(block) == size):
                frames, block = np.array(block), []
                undefined += int(np.count_nonzero(np.isnan(frames)))
                yield frames
        if undefined:
            warn(f"{undefined:,} of its values are NaN, which spreads to the results")
        if 0 in layout.labels and re.match(r"(?i)\W*(mean|average|total)\b", last.cells[0]):
            warn(f"line {last.line} ({last.cells[0]!r:.40}) is read as a frame, not as a summary")
        if not last.text.endswith(("\n", '"')) and len(last.cells) - 1 in layout.chosen:
            warn(f"line {last.line} has no line end, so its last value may be cut off")

    return Signal("csv", names, blocks)


def _filled(rows: Iterator[Row | None], width: int, warn: Warn) -> Iterator[Row | None]:
    """Leaves out comments and empty rows. The first that may stand for a frame draws a warning."""
    doubtful, has_warned = None, False
    for row in rows:
        if row is None or (is_filled := row.is_filled):
            yield row
        elif not doubtful and _may_be_a_frame(row, width):
            doubtful = row
        # Blank lines at the very end are no rows.
        if row and doubtful and not has_warned and (is_filled or row.text.strip(" \n")):
            has_warned = True
            warn(
                f"line {doubtful.line} ({doubtful.text.strip()!r:.40}) and any like it are left "
                "out, so later frames move up; fill in the values if they are missing"
            )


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
    cell = "%r" if port.dtype == np.float64 else "%.9g" if port.dtype.kind == "f" else "%d"
    row = ",".join([cell] * channels) + "\n"

    def write(block: np.ndarray) -> None:
        file.write(((row * len(block)) % tuple(block.ravel().tolist())).encode())

    yield write
