"""Numbers as people and spreadsheets spell them."""

import math
import re
from collections.abc import Iterable, Sequence

_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"
_GROUPING = {".": ",", ",": "."}
_UNGROUPED = {
    mark: re.compile(rf"[-+]?(?:[0-9]+(?:[{mark}][0-9]+|\.)?|[{mark}][0-9]+){_EXPONENT}")
    for mark in ".,"
}
_GROUPED = {
    mark: re.compile(
        rf"[-+]?[1-9][0-9]{{0,2}}([{other} '\u2019\xa0\u202f])[0-9]{{3}}(?:\1[0-9]{{3}})*"
        rf"(?:[{mark}][0-9]+)?"
    )
    for mark, other in _GROUPING.items()
}
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_PLAIN = {mark: re.compile(rf"[-+0-9eE {mark}]*") for mark in ("", ".", ",")}
_MISSING = re.compile(r"|-+|\?|n/?a|null|none|#.*[!?]|#n/a", re.IGNORECASE)
_MARK_NAMES = {".": "point", ",": "comma"}


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    cell, found = cell.strip().replace("\u2212", "-"), {}
    for mark in ".,":
        if _NOT_FINITE.fullmatch(cell) or _UNGROUPED[mark].fullmatch(cell):
            found[mark] = float(cell.replace(",", "."))
        elif grouped := _GROUPED[mark].fullmatch(cell):
            found[mark] = float(cell.replace(grouped[1], "").replace(",", "."))
    return found


def is_number(cell: str) -> bool:
    return bool(_readings(cell))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


class Notation:
    """One file's decimal mark. `1,234` has two readings, so other cells must settle it."""

    def __init__(self, chosen: str | None, sample: Iterable[str], presume_point: bool) -> None:
        shown = (next(iter(found)) for cell in sample if len(found := _readings(cell)) == 1)
        self._mark, self._is_chosen = chosen or next(shown, ""), chosen is not None
        self._presume_point = presume_point

    def plain(self, cells: Sequence[str]) -> list[float] | None:
        """The quick way for a usual row. None if each cell has to be looked at."""
        if not _PLAIN[self._mark].fullmatch("".join(cells)):
            return None
        try:
            values = [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            return None
        return values if math.isfinite(sum(values)) else None

    def value(self, cell: str) -> float:
        """A `ValueError` says what is wrong, as the end of a sentence about the cell."""
        if not (found := _readings(cell)):
            raise ValueError(
                "is a missing value; fill it in" if is_missing(cell) else "is no number"
            )
        value = self._settle(cell, found)
        if math.isinf(value) and "n" not in cell.lower():
            raise ValueError("is too large")
        return value

    def _settle(self, cell: str, found: dict[str, float]) -> float:
        if len(found) == 2 and not ("." in cell or "," in cell):
            return found["."]
        if not self._mark and (len(found) == 1 or (self._presume_point and "." in cell)):
            self._mark = next(iter(found))
        if self._mark and self._mark not in found:
            raise ValueError(f"does not fit this file's decimal {_MARK_NAMES[self._mark]}")
        if len(found) == 1 or self._is_chosen or (self._mark and self._mark in cell):
            return found[self._mark]
        raise ValueError(
            f"is ambiguous: pass `--decimal .` to read {found['.']:g}, "
            f"or `--decimal ,` to read {found[',']:g}"
        )
