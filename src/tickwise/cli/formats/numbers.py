"""Numbers as people and spreadsheets spell them."""

import math
import re
from collections.abc import Iterable, Sequence

from tickwise.cli.formats.signal import Warn

_SPELLINGS = {
    mark: re.compile(
        rf"[-+]?(?:nan|inf|infinity|(?:\d+(?:[{mark}]\d+|\.)?|[{mark}]\d+)(?:e[-+]?\d+)?"
        rf"|[1-9]\d?\d?([{other} '\u2019\xa0\u202f])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d+)?)",
        re.IGNORECASE | re.ASCII,
    )
    for mark, other in ((".", ","), (",", "."))
}
_TO_ASCII = {0x2212: "-"} | {0xFEE0 + ord(sign): sign for sign in "+,-.0123456789"}  # full-width
_PLAIN = {mark: re.compile(rf"[-+0-9eE {mark}]*") for mark in ("", ".", ",")}
_MISSING = re.compile(
    r"(?i:|-+|[.?]|n/?a|<na>|null|none|missing|-?nan\(ind\)|#n/a)"
    r"|#[^\sa-z]+([!?]|/[^\sa-z]+)|#NV"  # a spreadsheet's errors, such as #WERT! and #N/D
)


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    cell = cell.strip().translate(_TO_ASCII)
    matches = ((mark, spelling.fullmatch(cell)) for mark, spelling in _SPELLINGS.items())
    return {
        mark: float(cell.replace(m[1] or " ", "").replace(",", ".")) for mark, m in matches if m
    }


def is_number(cell: str) -> bool:
    return bool(_readings(cell))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


class Notation:
    """One file's decimal mark. `1,234` has two readings, so other cells must settle it."""

    def __init__(
        self, chosen: str | None, sample: Iterable[str], delimiter: str, warn: Warn
    ) -> None:
        shown = (next(iter(found)) for cell in sample if len(found := _readings(cell)) == 1)
        self._mark, self._is_chosen = chosen or next(shown, ""), chosen is not None
        self._delimiter, self._warn = delimiter, warn

    def plain(self, cells: Sequence[str]) -> list[float] | None:
        """The quick way for a usual row. None if each cell has to be looked at."""
        try:
            values = [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            return None
        is_plain = _PLAIN[self._mark].fullmatch("".join(cells)) and math.isfinite(sum(values))
        return values if is_plain else None

    def value(self, cell: str) -> float:
        """A `ValueError` says what is wrong, as the end of a sentence about the cell."""
        if not (found := _readings(cell)):
            raise ValueError(
                "is a missing value; fill it in" if is_missing(cell) else "is no number"
            )
        if any(map(math.isinf, found.values())) and "n" not in cell.lower():
            raise ValueError("is too large")
        if len(found) == 2 and not re.search("[.,]", cell := cell.translate(_TO_ASCII)):
            return found["."]
        if not self._mark and (len(found) == 1 or (self._delimiter != ";" and "." in cell)):
            self._mark = next(iter(found))
            if len(set(found.values())) == 2 and self._delimiter != ",":
                self._warn(
                    f"{cell!r} is read with a decimal point; `--decimal ,` makes it thousands"
                )
        if self._mark and self._mark not in found:
            name = "point" if self._mark == "." else "comma"
            raise ValueError(f"does not fit this file's decimal {name}")
        if len(found) == 1 or self._is_chosen or (self._mark and self._mark in cell):
            return found[self._mark]
        raise ValueError(
            f"is ambiguous: pass `--decimal .` to read {found['.']:g}, "
            f"or `--decimal ,` to read {found[',']:g}"
        )
