"""Checks of the small arguments that many calls share."""

import numbers
from collections.abc import Iterable
from typing import Any, TypeVar

from tickwise.errors import BadInput

MOST_DEVICES = 65536
MOST_AXES = 64  # of a mesh or a layout, as in NumPy

T = TypeVar("T")


def integer(what: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if isinstance(value, numbers.Integral) and least <= int(value) <= most:
        return int(value)
    bounds = f"of at least {least}" if most == 2**63 - 1 else f"from {least} to {most}"
    raise BadInput(f"{what}: expected an int {bounds}, got {value!r:.80}")


def listed(what: str, values: Any) -> list[Any]:
    """Refuses a string, which would pass for a list of its letters."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise BadInput(f"{what}: expected a list, got {values!r:.80}")
    return list(values)


def instance(what: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{what}: expected a {kind.__name__}, got {type(value).__name__}")
    return value
