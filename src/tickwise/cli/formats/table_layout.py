"""Works out from a CSV file's first lines how it is split, and where its values are."""

import collections
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tickwise.cli.formats.numbers import is_missing, is_number
from tickwise.cli.formats.signal import numbered_columns
from tickwise.cli.formats.text import readable
from tickwise.errors import BadInput

ONE_COLUMN = "\x1f"  # a delimiter that does not occur

_ONE_OR_TWO_NUMBERS = re.compile(r"[-+]?[0-9]+(,[0-9]+([eE][-+]?[0-9]+)?)?")
_STARTS_AS_NUMBER = re.compile(r"(?i)[-+\u2212(<>~]?[.,]?\d|[-+]?(nan|inf)$")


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


def split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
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
        rows = split(lines, delimiter)
        return 2 * sum(len(row) > 1 and test(map(is_number, row)) for row in rows) >= len(lines)

    if delimiter := next(filter(splits, "\t;|"), None):
        return delimiter
    if decimal == "," and all(map(is_number, lines)):
        return ONE_COLUMN
    return " " if splits(" ", only_numbers=True) else next(filter(splits, ", "), ONE_COLUMN)


def may_be_decimal_commas(rows: Sequence[Row], layout: Layout, above: Sequence[str]) -> bool:
    """Whether two columns of whole numbers, split at commas, could just as well be one.

    A header among the lines `above` settles it, but `left,right` does and `Level, dB` does not.
    """
    lines = [",".join(row.cells) for row in rows]
    if len(layout.names) != 2 or not all(map(_ONE_OR_TWO_NUMBERS.fullmatch, lines)):
        return False
    header = next((line for line in reversed(above) if line.strip()), "")
    return not re.search(r",\S", header) or any(re.search("^-0,|,0[0-9]", line) for line in lines)


def _name(cell: str) -> str:
    return " ".join(readable(cell).split())


def _loosely(name: str) -> str:
    return re.sub("[ _]", "", name.casefold())


def _find_column(item: str, headers: Sequence[Sequence[str]]) -> int:
    wanted = _name(item)
    for header in headers:
        alike = [i for i, name in enumerate(header) if _loosely(name) == _loosely(wanted)]
        places = [i for i in alike if header[i] == wanted] or alike
        if len(places) > 1:
            numbers = " and ".join(str(place + 1) for place in places[:4])
            raise BadInput(f"--columns: {item!r} names columns {numbers}; give its number")
        if places:
            return places[0]
    known = f"its header has {', '.join(headers[0]):.200}" if headers else "it has no header"
    raise BadInput(f"--columns: no column is named {item!r}; {known}")


def _is_like_a_name(cell: str) -> bool:
    return cell[:1] not in "([" and not is_number(cell) and not is_missing(cell)


def _headers(above: Sequence[Sequence[str]], width: int, used: int) -> list[list[str]]:
    """Rows that could name the columns, the likeliest first. Units often follow the names."""
    rows = [[row[0].lstrip("#"), *row[1:]] for row in above if row]
    rows = [row[1:] if len(row) == width + 1 and not row[0] else row for row in rows]
    named = [[_name(cell) for cell in row] for row in rows if not any(row[width:])]
    full = [[*row, *[""] * width][:width] for row in named[::-1] if len(row) > 1 or used == 1]
    return sorted(full, key=lambda row: -len(set(filter(_is_like_a_name, row[:used]))))


def _pattern(label: str) -> str:
    """The same for `Mar 9` and `Apr 10`. Words without a number stay as they are."""
    if not has_digit(label):
        return label.strip()
    return re.sub("[0-9]+", "0", re.sub(r"[^\W\d]+", "a", label.strip()))


def _is_title(row: Row, later: Sequence[list[str]], chosen: Sequence[int]) -> bool:
    """Or a header, a row of units or a setting. A damaged row of values must not pass for one."""
    picked = [row.cells[i].strip() for i in chosen if i < len(row.cells)]
    label, is_full = row.cells[0].strip(), len(row.cells) == len(later[0])
    starts_alike = label and _pattern(label) in {_pattern(cells[0]) for cells in later}
    if starts_alike or (is_full and any(map(is_number, picked))):
        return False
    if 0 not in chosen and _STARTS_AS_NUMBER.match(label):
        return False
    if not picked or (
        label[:1].isalpha() and not is_missing(label) and not (is_full and 0 in chosen)
    ):
        return True
    return not (any(map(_STARTS_AS_NUMBER.match, picked)) or all(map(is_missing, picked)))


def _check_is_not_header(values: Sequence[Row], chosen: Sequence[int]) -> None:
    """pandas numbers the columns of a table that has no names."""
    first = [cell.strip() for i, cell in enumerate(values[0].cells) if i in chosen]
    counts = any(first == [str(start + i) for i in range(len(first))] for start in (0, 1))
    if counts and len(first) > 1 < len(values) and re.search("[.,]", "".join(values[1].cells)):
        raise BadInput(
            f"line {values[0].line} ({', '.join(first):.40}) may number the columns; pass "
            f"--skip-rows {values[0].line} if it does, or --skip-rows 0 if it holds values"
        )


def find_layout(
    sample: Sequence[Row], columns: Sequence[str] | None, skipped: Sequence[list[str]] | None
) -> Layout:
    """The later rows show what a row of values is like; the values start with the first such.

    `skipped` is the last rows that `--skip-rows` passed over, which may still name the columns.
    """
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
    values = [row for row in sample[first:] if not row.is_comment]
    filled = {i for row in values for i, cell in enumerate(row.cells) if cell.strip()}
    unused = frozenset(i for i in range(width) if i not in filled)
    before = [*(skipped or ()), *(row.cells for row in sample[:first])]
    headers = _headers(before, width, max(filled) + 1)
    names = tuple(headers[0]) if headers else ("",) * width
    if columns is None:
        chosen = [i for i in range(width) if i not in unused or names[i]]
    else:
        spans = (numbered_columns(item, width) or [_find_column(item, headers)] for item in columns)
        chosen = [i for span in spans for i in span]
    if words := [i for i in chosen if not any(is_number(row[i]) for row in later)]:
        usable = ",".join(str(i + 1) for i in numeric)
        cell = readable(later[0][words[0]]).strip()
        raise BadInput(
            f"column {words[0] + 1} holds {f'{cell!r:.40}' if cell else 'nothing'}, not numbers; "
            f"choose the model's inputs, as with --columns {usable:.80}"
        )
    has_stamps = 0 not in chosen and all(has_digit(row[0]) for row in later[1:-1] or later[:1])
    above = [i for i, row in enumerate(sample[:first]) if not row.is_comment]
    while above and not _is_title(sample[above[-1]], later, chosen):
        first = above.pop()
    if not above and skipped is None:
        _check_is_not_header(values, chosen)
    return Layout(first, names, tuple(chosen), unused, has_stamps)
