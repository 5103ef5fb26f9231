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
_STAMP = re.compile(r"\W*\d[\d\WTZeE]*( [AP]M)?")
_UNIT = re.compile(r"(?!(?i:n/a))([(\[].*|.*[/°%].*|\D?[a-z]?|[a-zµ][A-Z])")
TOTAL = re.compile(r"(?i)\W*((grand |sub-?)?total[es]?|sum(me|a)?|gesamt(summe)?)\W*")
_NO_HEADER = (
    "no line above its first numbers has one name for each column. Give the column's number, or "
    "pass --skip-rows N if the header is on a later line N"
)


class Layout(NamedTuple):
    first: int  # the index of the first row after the title and header
    names: list[str]  # of every column; empty where there is no header
    chosen: list[int]
    least_width: int  # any further columns are empty, as after a delimiter that ends each line
    has_stamps: bool  # the first column is left out, and counts rows or tells their time
    labels: list[int]  # the columns of words that are left out, in which `Total` would stand out


def has_digit(text: str) -> bool:
    return re.search("[0-9]", text) is not None


def _is_name(cell: str) -> bool:
    return cell[:1] not in "([#" and not is_number(cell) and not is_missing(cell)


def _names(row: Row, width: int) -> list[str]:
    """In a table aligned with spaces, a name may hold single ones, as `Time (s)` does."""
    aligned = re.split(" {2,}", text := row.text.strip("# \n"))
    is_aligned = len(aligned) == width and text.split() == list(filter(None, row.cells))
    return [" ".join(cell.split()) for cell in (aligned if is_aligned else row.cells)]


def _headers(above: Sequence[Row], width: int, used: int) -> list[list[str]]:
    """Rows that could name the columns, the likeliest first. Units often follow the names."""
    rows = [_names(row, width) for row in reversed(above) if row.cells]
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
    known = f"its header has {', '.join(headers[0]):.200}" if headers else _NO_HEADER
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


def _check_headers(above: Sequence[Row], width: int, chosen: Sequence[int], warn: Warn) -> None:
    """Words under the header, such as `OVERLOAD`, may stand for frames. Units do not."""
    under: list[Row] | None = None  # until there is a header
    for row in above:
        picked = [row.cells[i].strip() for i in chosen if i < len(row.cells)]
        is_full = len(picked) == len(chosen) and all(picked) and len(row.cells) >= width
        # `Channel 1` may be the header, but under another one it may be a damaged value.
        number = r"\b\d+[.,]\d" if row is above[0] else r"(?<!\S)[-+$]?\d[\d.,]*(?!\S)"
        if (
            row is above[-1]
            and len(row.cells) == width
            and all(re.search(number, c) for c in picked)
        ):
            under = [*(under or ()), row]
        elif any(map(is_number, picked)):  # a setting, so the header is still to come
            under = None
        elif under is None:
            under = [] if is_full else None
        elif not (picked and all(map(_UNIT.fullmatch, picked))):
            under.append(row)
    if under := [row for row in under or () if not row.is_comment]:
        line, last = under[0].line, above[-1].line
        warn(
            f"line {line} ({under[0].text.strip()!r:.40}) is taken for a header"
            f"{f', as is all down to line {last}' * (last > line)}; fill in any values that are "
            f"missing, or pass --skip-rows {last}"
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
            _check_headers([*skipped, *(sample[i] for i in rows if i <= at)], width, chosen, warn)
            break
        first = at
    while first and first - 1 not in rows and not any(map(_is_name, sample[first - 1].cells[1:])):
        first -= 1  # empty rows and comments under the header may stand for frames
    # In a short file, the later rows also hold any settings from its top.
    stamps = list(itertools.dropwhile(lambda row: not _STAMP.fullmatch(row[0]), later))
    has_stamps = 0 not in chosen and any(
        part and all(has_digit(row[0]) for row in part)
        for part in (stamps, later[1:-1] or later[:1])
    )
    labels = [i for i in range(used) if i not in chosen and i not in numeric]
    labels = [i for i in labels if not all(TOTAL.fullmatch(row[i]) for row in later)]
    return Layout(first, names, chosen, max(used, max(chosen) + 1), has_stamps, labels)
