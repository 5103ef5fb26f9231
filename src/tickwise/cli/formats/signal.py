"""What every reader gives, and what every writer takes."""

import math
import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import IO, TypeAlias

import numpy as np

from tickwise.errors import BadInput
from tickwise.ir.model import Port

Warn: TypeAlias = Callable[[str], None]
Write: TypeAlias = Callable[[np.ndarray], None]  # takes [frames, channels]


@dataclass(frozen=True)
class Signal:
    """An open input. `blocks(n)` reads it once, as arrays of [at most n frames, channels]."""

    format: str  # the output format that is most like it
    names: tuple[str, ...]  # one for each channel
    blocks: Callable[[int], Iterator[np.ndarray]] = field(repr=False)
    rate: float | None = None
    frames: int | None = None

    @property
    def channels(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Product:
    """One output of a model, and how to spell it."""

    port: Port
    rate: Fraction | None
    encoding: str
    header: bool
    warn: Warn

    @property
    def channels(self) -> int:
        return math.prod(self.port.frame)


def numbered(channels: int) -> tuple[str, ...]:
    return tuple(map(str, range(1, channels + 1)))


def size_of(file: IO[bytes]) -> int | None:
    """None for a pipe or a device."""
    status = os.fstat(file.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def numbered_columns(item: str, count: int) -> range | None:
    """The indices that `3`, `2-4` or `2-` stands for; None if `item` is a name.

    >>> numbered_columns("2-", 4)
    range(1, 4)
    """
    if not (match := re.fullmatch(r"([0-9]{1,9})(-([0-9]{0,9}))?", item)):
        return None
    first = int(match[1])
    last = int(match[3] or count) if match[2] else first
    if not 1 <= first <= last <= count:
        raise BadInput(f"--columns: expected numbers from 1 to {count}, got {item}")
    return range(first - 1, last)
