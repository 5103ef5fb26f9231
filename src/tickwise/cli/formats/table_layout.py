"""Works out from a CSV file's first lines how it is split, and where its values are."""

import collections
import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tickwise.cli.formats.numbers import is_missing, is_number
from tickwise.cli.formats.signal import numbered_columns
from tickwise.cli.formats.text import readable
from tickwise.errors import BadInput

ONE_COLUMN = "\x1f"  # a delimiter that does not occur

_ONE_OR_TWO_NUMBERS = re.compile(r"[-+]?[0-9]+(,[0-9]+([eE][-+]?[0-9]+)?)?")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#") and not is_missing(self.cells[0])


@dataclass(frozen=True)
class Layout:
    first: int  # the index of the first row of values
    names: tuple[str, ...]  # of every column; empty where there is no header
    chosen: tuple[int, ...]
    unused: frozenset[int]  # columns with nothing in them, as after a delimiter that ends each line
    has_stamps: bool  # the first column is left out, and counts rows or tells their time


def has_digit(text: str) -> bool:
    return re.search("[0-9]", text) is not None


def _split(lines: Sequence[str], delimiter: str) -> Iterator[list[str]]:
    for line in lines:
        try:
            yield next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:  # a huge cell, so not this delimiter
            yield []


def find_delimiter(lines: Sequence[str], decimal: str | None) -> str:
    """Commas and spaces also occur within cells, so the other delimiters go first."""
    lines = [line.strip("\n ") for line in lines if has_digit(line) and not line.startswith("#")]
    lines = lines[len(lines) // 2 :][-32:]  # past any title

    def splits(delimiter: str, only_numbers: bool = False) -> bool:
        test = all if only_numbers else any
        rows = _split(lines, delimiter)
        return 2 * sum(len(row) > 1 and test(map(is_number, row)) for row in rows) >= len(lines)

    if delimiter := next(filter(splits, "\t;|"), None):
        return delimiter
    if decimal == "," and all(map(is_number, lines)):
        return ONE_COLUMN
    return " " if splits(" ", only_numbers=True) else next(filter(splits, ", "), ONE_COLUMN)


def may_be_decimal_commas(rows: Sequence[Row], layout: Layout) -> bool:
    """Whether two columns split at commas, with no header to say so, could just as well be one."""
    return (
        len(layout.names) == 2
        and not any(layout.names)
        and all(_ONE_OR_TWO_NUMBERS.fullmatch(",".join(row.cells)) for row in rows)
    )


def _name(cell: str) -> str:
    return " ".join(readable(cell).split())


def _find_column(item: str, headers: Sequence[Sequence[str]]) -> int:
    wanted = _name(item)
    for header in headers:
        alike = [i for i, name in enumerate(header) if name.casefold() == wanted.casefold()]
        places = [i for i in alike if header[i] == wanted] or alike
        if len(places) > 1:
            numbers = " and ".join(str(place + 1) for place in places[:4])
            raise BadInput(f"--columns: {item!r} names columns {numbers}; give its number")
        if places:
            return places[0]
    known = f"its header has {', '.join(headers[0]):.200}" if headers else "it has no header"
    raise BadInput(f"--columns: no column is named {item!r}; {known}")


def _headers(above: Sequence[Row], width: int) -> list[list[str]]:
    """Rows that could name the columns, the likeliest first. Units often follow the names."""
    rows = [[row.cells[0].lstrip("#"), *row.cells[1:]] for row in above]
    rows = [row[1:] if len(row) == width + 1 and not row[0] else row for row in rows]
    named = [[_name(cell) for cell in row] for row in rows if not any(row[width:])]
    full = [[*row, *[""] * width][:width] for row in named if len(row) > 1 or width == 1]
    return sorted(full, key=lambda row: sum(not name or is_number(name) for name in row))


def _check_is_title(row: Row, width: int, chosen: Sequence[int]) -> None:
    """A damaged first row of values must not pass for a title or a header."""
    picked = [row.cells[i] for i in chosen if i < len(row.cells)]
    is_setting = len(row.cells) != width and row.cells[0].strip()[:1].isalpha()
    if not is_setting and (any(map(is_number, picked)) or all(map(is_missing, picked))):
        raise BadInput(
            f"line {row.line} is neither a header nor a whole row of values; mend it, or pass "
            f"--skip-rows {row.line}"
        )


def _check_is_not_header(values: Sequence[Row], chosen: Sequence[int]) -> None:
    """pandas numbers the columns of a table that has no names."""
    first = [cell.strip() for i, cell in enumerate(values[0].cells) if i in chosen]
    counts = any(first == [str(start + i) for i in range(len(first))] for start in (0, 1))
    if counts and len(first) > 1 < len(values) and re.search("[.,]", "".join(values[1].cells)):
        raise BadInput(
            f"line {values[0].line} ({', '.join(first):.40}) may number the columns; pass "
            f"--skip-rows {values[0].line} if it does, or --skip-rows 0 if it holds values"
        )


def find_layout(sample: Sequence[Row], columns: Sequence[str] | None, start_known: bool) -> Layout:
    """The later rows show what a row of values is like; the values start with the first such."""
    rows = [row for row in sample if not row.is_comment]
    with_numbers = [row.cells for row in rows if any(map(is_number, row.cells))]
    if not with_numbers:
        raise BadInput("it is not WAV, FLAC, Ogg or .npy, and as CSV it has no rows of numbers")
    later = with_numbers[min(len(with_numbers) // 2, max(0, len(with_numbers) - 5)) :]
    widths = collections.Counter(map(len, later))
    width = max(widths, key=lambda width: (widths[width], width))
    later = [cells for cells in later if len(cells) == width]
    numeric = [i for i in range(width) if 2 * sum(is_number(row[i]) for row in later) > len(later)]

    def has_values(row: Row, needed: Sequence[int]) -> bool:
        return (
            not row.is_comment
            and not any(row.cells[width:])
            and all(i < len(row.cells) and is_number(row.cells[i]) for i in needed)
        )

    first = next((i for i, row in enumerate(sample) if has_values(row, numeric)), 0)
    headers = _headers(sample[:first], width)
    names = tuple(headers[0]) if headers else ("",) * width
    values = [row for row in sample[first:] if not row.is_comment]
    filled = {i for row in values for i, cell in enumerate(row.cells) if cell.strip()}
    unused = frozenset(i for i in range(width) if i not in filled)
    if columns is None:
        chosen = [i for i in range(width) if i not in unused or names[i]]
    else:
        spans = (numbered_columns(item, width) or [_find_column(item, headers)] for item in columns)
        chosen = [i for span in spans for i in span]
    if words := [i for i in chosen if not any(is_number(row[i]) for row in later)]:
        usable = ",".join(str(i + 1) for i in numeric)
        raise BadInput(
            f"column {words[0] + 1} holds {readable(later[0][words[0]])!r:.40}, not numbers; "
            f"choose the model's inputs, as with --columns {usable:.80}"
        )
    # A gap in a column that is left out does not keep a row from being the first.
    has_stamps = 0 not in chosen and all(has_digit(row[0]) for row in later[:-1] or later)
    while (
        first
        and has_values(sample[first - 1], chosen)
        and (not has_stamps or has_digit(sample[first - 1].cells[0]))
    ):
        first -= 1
    if above := [row for row in sample[:first] if not row.is_comment]:
        _check_is_title(above[-1], width, chosen)
    elif not start_known:
        _check_is_not_header(values, chosen)
    return Layout(first, names, tuple(chosen), unused, has_stamps)
