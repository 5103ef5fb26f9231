"""Works out from a table's first rows where its values start, and which columns to read."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from tickwise.cli.formats.numbers import is_missing, is_number
from tickwise.cli.formats.rows import Row
from tickwise.cli.formats.signal import Warn, numbered_columns
from tickwise.errors import BadInput

_STARTS_AS_NUMBER = re.compile(r"(?i)[-+\u2212(<>~]?[.,]?\d|[-+]?(nan|inf)$")


class Layout(NamedTuple):
    first: int  # the index of the first row after the title and header
    names: list[str]  # of every column; empty where there is no header
    chosen: list[int]
    least_width: int  # any further columns are empty, as after a delimiter that ends each line
    has_stamps: bool  # the first column is left out, and counts rows or tells their time


def has_digit(text: str) -> bool:
    return re.search("[0-9]", text) is not None


def _is_name(cell: str) -> bool:
    return cell[:1] not in "([#" and not is_number(cell) and not is_missing(cell)


def _headers(above: Sequence[Row], width: int, used: int) -> list[list[str]]:
    """Rows that could name the columns, the likeliest first. Units often follow the names."""
    rows = [[" ".join(cell.split()) for cell in row.cells] for row in reversed(above) if row.cells]
    rows = [[row[0].lstrip("# "), *row[1:]] for row in rows]
    rows = [row[1:] if len(row) == width + 1 and not row[0] else row for row in rows]
    rows = [row for row in rows if any(row) and not any(row[width:]) and (row[1:] or used == 1)]
    return sorted(rows, key=lambda row: -len(set(filter(_is_name, row[:used]))))


def _find_column(item: str, headers: Sequence[list[str]]) -> tuple[int, list[str]]:
    """Its place, and in which header. Case, spaces and underscores only break ties."""
    for header in headers:
        *loose, wanted = (re.sub(r"[\s_]", "", name.casefold()) for name in (*header, item))
        alike = [i for i, name in enumerate(loose) if name == wanted]
        if len(places := [i for i in alike if header[i] == item] or alike) > 1:
            numbers = " and ".join(str(place + 1) for place in places[:4])
            raise BadInput(f"--columns: {item!r} names columns {numbers}; give its number")
        if places:
            return places[0], header
    known = f"its header has {', '.join(headers[0]):.200}" if headers else "it has no header"
    raise BadInput(f"--columns: no column is named {item!r}; {known}")


def _are_row_names(cells: Sequence[str]) -> bool:
    if all(re.fullmatch("[0-9]{1,18}", cell) for cell in cells):
        return all(int(a) < int(b) for a, b in itertools.pairwise(cells))
    return not any(map(is_number, cells))


def _pattern(label: str) -> str:
    """The same for `Mar 9` and `Apr 10`. Words without a number stay as they are."""
    return re.sub("[0-9]+", "0", re.sub(r"[^\W\d]+", "a", label)) if has_digit(label) else label


def _is_title(cells: list[str], later: Sequence[list[str]], chosen: Sequence[int]) -> bool:
    """Or a header, a row of units or a setting. A damaged row of values must not pass for one."""
    picked = [cells[i].strip() for i in chosen if i < len(cells)]
    label, is_full = cells[0].strip(), len(cells) == len(later[0])
    starts_alike = label and _pattern(label) in {_pattern(row[0].strip()) for row in later}
    is_stamp = 0 not in chosen and _STARTS_AS_NUMBER.match(label)
    if starts_alike or is_stamp or (is_full and any(map(is_number, picked))):
        return False
    if label[:1].isalpha() and not is_missing(label) and not (is_full and 0 in chosen):
        return True
    return not picked or not (
        any(map(_STARTS_AS_NUMBER.match, picked)) or all(map(is_missing, picked))
    )


def find_layout(
    sample: Sequence[Row], skipped: Sequence[Row], columns: Sequence[str] | None, warn: Warn
) -> Layout:
    """The later rows show what a row of values is like; the values start with the first such."""
    rows = {i: row.cells for i, row in enumerate(sample) if row.is_filled}
    if not (later := [row for row in rows.values() if any(map(is_number, row))]):
        raise BadInput("it is not audio or .npy, and as CSV it has no rows of numbers")
    later = later[min(len(later) // 2, max(0, len(later) - 5)) :]
    widths = collections.Counter(map(len, later))
    width = max(widths, key=lambda width: (widths[width], width))
    later = [row for row in later if len(row) == width]
    numeric = [i for i in range(width) if 2 * sum(is_number(row[i]) for row in later) > len(later)]

    def has_values(row: list[str]) -> bool:
        return not any(row[width:]) and all(i < len(row) and is_number(row[i]) for i in numeric)

    first = next((at for at, row in rows.items() if has_values(row)), 0)
    values = [row for at, row in rows.items() if at >= first]
    filled = {i for row in values for i, cell in enumerate(row[:width]) if cell.strip()}
    headers = _headers([*skipped, *sample[:first]], width, used := max(filled) + 1)
    # R and pandas leave the column of row names out of the header.
    unnamed = [""] * _are_row_names([row[0].strip() for row in later])
    shifted = [unnamed * (len(header) == used - 1) + header for header in headers]
    names = [*(shifted[0] if shifted else ()), *[""] * width][:width]
    chosen = [] if columns else [i for i in range(width) if i in filled or names[i]]
    for item in columns or ():
        if (span := numbered_columns(item, width)) is None:
            place, header = _find_column(item, shifted)
            if len(headers[shifted.index(header)]) < used:
                warn(f"its header has too few names; {item!r} is taken for column {place + 1}")
            span = range(place, place + 1)
        chosen.extend(span)
    if words := [i for i in chosen if not any(is_number(row[i]) for row in later)]:
        usable, cell = ",".join(str(i + 1) for i in numeric), later[0][words[0]].strip()
        raise BadInput(
            f"column {words[0] + 1} holds {f'{cell!r:.40}' if cell else 'nothing'}, not numbers; "
            f"choose the model's inputs, as with --columns {usable:.80}"
        )
    for at in reversed([at for at in rows if at < first]):
        if _is_title(rows[at], later, chosen):
            # `Channel 1` may be the header, but under another one it may be a damaged value.
            number = r"\b\d+[.,]\d" if at == min(rows) else r"(?<!\S)[-+$]?\d[\d.,]*(?!\S)"
            if len(rows[at]) == width and all(re.search(number, rows[at][i]) for i in chosen):
                line, text, *_ = sample[at]
                warn(f"line {line} ({text.strip()!r:.40}) is taken for a header")
            break
        first = at
    while first and first - 1 not in rows and not any(map(_is_name, sample[first - 1].cells[1:])):
        first -= 1  # empty rows and comments under the header may stand for frames
    has_stamps = 0 not in chosen and all(has_digit(row[0]) for row in later[1:-1] or later[:1])
    return Layout(first, names, chosen, max(used, max(chosen) + 1), has_stamps)
