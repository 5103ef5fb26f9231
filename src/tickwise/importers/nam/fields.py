"""The JSON of a `.nam` file, where each value knows its place for an error to name."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tickwise.errors import BadInput
from tickwise.ir import FLOAT

_MOST_BYTES = 256 << 20
_MOST_SIZE = 1 << 22  # of a count of channels or taps, and of a dilation
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Field:
    value: Any
    place: str = ""

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Field:
        try:
            with Path(path).open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
            if len(data) > _MOST_BYTES:
                raise BadInput(f"it is larger than {_MOST_BYTES >> 20} MB")
            return cls(json.loads(data))
        except OSError as cause:
            raise BadInput(str(cause.strerror)) from None
        except (ValueError, RecursionError) as cause:
            raise BadInput(f"it is not whole JSON ({cause}); get the file again") from None

    def wrong(self, expected: str) -> BadInput:
        shown = json.dumps(self.value)
        shown = shown if len(shown) <= 40 else f"{shown[:37]}..."
        return BadInput(f"{self.place or 'its content'}: expected {expected}, got {shown}")

    def get(self, key: str, default: Any = _REQUIRED) -> Field:
        """A null counts as left out."""
        if not isinstance(self.value, dict):
            raise self.wrong("an object")
        place, value = f"{self.place}.{key}".lstrip("."), self.value.get(key)
        if value is None and default is _REQUIRED:
            raise BadInput(f"{place}: it is missing")
        return Field(default if value is None else value, place)

    def has(self, key: str) -> bool:
        return self.get(key, None).value is not None

    def items(self, least: int = 1) -> list[Field]:
        if not isinstance(self.value, list) or len(self.value) < least:
            raise self.wrong("a list that is not empty" if least else "a list")
        return [Field(item, f"{self.place}[{at}]") for at, item in enumerate(self.value)]

    def per_layer(self, count: int) -> list[Field]:
        """From one value for all, or a list."""
        if not isinstance(self.value, list):
            return [self] * count
        if len(self.value) != count:
            raise self.wrong(f"one value for each of {count} dilations")
        return self.items()

    def size(self, least: int = 1) -> int:
        if not (least <= self.number() <= _MOST_SIZE and self.value % 1 == 0):
            raise self.wrong(f"a whole number from {least} to {_MOST_SIZE:,}")
        return int(self.value)

    def require(self, size: int, reason: str) -> None:
        if self.size() != size:
            raise self.wrong(f"{size}, {reason}")

    def number(self) -> float:
        if type(self.value) not in (int, float) or not abs(self.value) < 1e38:
            raise self.wrong("a finite number")
        return float(self.value)

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.wrong("true or false")
        return self.value

    def choice(self, *known: str) -> str:
        if self.value not in known:
            raise self.wrong(f"one of {', '.join(known)}")
        return str(self.value)


class Weights:
    """One flat list, from which each layer takes its own in turn."""

    def __init__(self, field: Field) -> None:
        self._values = np.array([item.number() for item in field.items(0)], FLOAT)
        self._place, self._taken = field.place, 0

    def take(self, *shape: int) -> np.ndarray:
        start, self._taken = self._taken, self._taken + math.prod(shape)
        if self._taken > len(self._values):
            raise self._miscounted("more")
        return self._values[start : self._taken].reshape(shape).copy()

    def finish(self) -> None:
        if self._taken < len(self._values):
            raise self._miscounted(f"{self._taken:,}")

    def _miscounted(self, needed: str) -> BadInput:
        return BadInput(
            f"{self._place}: there are {len(self._values):,}, but the config needs {needed}"
        )
