"""The values of constants, and the formats in which float32 weights are held.

Kernels widen the narrow formats again in registers, so all arithmetic stays in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

_LARGEST_CODE = 127


@dataclass(frozen=True)
class Storage:
    name: str
    dtype: np.dtype[Any]
    tolerance: float  # of `check`, for a model whose weights were rounded to it

    def __repr__(self) -> str:
        return self.name

    @property
    def is_scaled(self) -> bool:
        """Whether each row's words are multiples of a float32 scale."""
        return self.dtype.kind == "i"


FLOAT32 = Storage("float32", np.dtype(np.float32), 1e-4)
FLOAT16 = Storage("float16", np.dtype(np.float16), 2e-3)
# Held as the upper half of a float32. Importing ml_dtypes can take longer than loading a program.
BFLOAT16 = Storage("bfloat16", np.dtype(np.uint16), 2e-2)
INT8 = Storage("int8", np.dtype(np.int8), 5e-2)
NARROW = {each.name: each for each in (INT8, BFLOAT16, FLOAT16)}  # storage.h widens each


class Values:
    """What a constant holds. Tied weights share one of these.

    A `storage` of FLOAT32 says that the words are the values, whatever their dtype.
    """

    def __init__(
        self, words: np.ndarray, storage: Storage = FLOAT32, scales: np.ndarray | None = None
    ) -> None:
        self.storage, self.scales, self.shape = storage, scales, words.shape
        self.dtype = words.dtype if storage is FLOAT32 else FLOAT32.dtype
        self._words: np.ndarray | Callable[[], np.ndarray] = words

    @property
    def words(self) -> np.ndarray:
        return self._words() if callable(self._words) else self._words

    @cached_property
    def only(self) -> Any:
        """The value that it repeats everywhere, else None."""
        if self.storage is not FLOAT32:
            return None
        first = (words := self.words).flat[0]
        if words.size > 1 and (words.flat[-1] != first or (words != first).any()):
            return None
        return first.item()

    def read(self) -> np.ndarray:
        if self.storage is FLOAT32:
            return self.words
        if self.storage is BFLOAT16:
            return np.asarray(np.left_shift(self.words, 16, dtype=np.uint32)).view(np.float32)
        wide = self.words.astype(np.float32)
        if self.scales is not None:
            wide *= _by_row(self.scales, wide)
        return wide

    def equals(self, other: Values) -> bool:
        """Of float32 values, bit for bit."""
        return self is other or np.array_equal(self.read().view("i4"), other.read().view("i4"))

    def move(self, words: Callable[[], np.ndarray]) -> None:
        """From now on they are read back from a packed copy, so that memory holds them once."""
        self._words = words


def _by_row(scales: np.ndarray, like: np.ndarray) -> np.ndarray:
    return scales.reshape(-1, *[1] * (like.ndim - 1))


def _as_halves(weight: np.ndarray, storage: Storage) -> Values:
    """The nearest values, with ties to even."""
    if storage is FLOAT16:
        return Values(weight.astype(np.float16), storage)
    bits = weight.view(np.uint32)
    return Values(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), storage)


def _as_codes(weight: np.ndarray, scales: np.ndarray) -> Values:
    codes = np.rint(weight / _by_row(np.where(scales > 0, scales, 1), weight))
    return Values(codes.clip(-_LARGEST_CODE - 1, _LARGEST_CODE).astype(np.int8), INT8, scales)


@np.errstate(all="ignore")
def rounded(weight: np.ndarray, storage: Storage) -> Values | None:
    """None if the weight lies outside the range in which the format has its usual precision."""
    peaks = np.abs(weight).reshape(len(weight), -1).max(1)
    least, most = (2.0**-10, 65504) if storage is FLOAT16 else (2.0**-110, 2.0**127)
    if not least <= peaks.max() <= most:
        return None
    if storage.is_scaled:
        return _as_codes(weight, peaks / np.float32(_LARGEST_CODE))
    return _as_halves(weight, storage)


def _scales_of(rows: np.ndarray) -> np.ndarray | None:
    """For each row, a scale that was multiplied by int8 codes to make it."""
    sizes = np.abs(rows)
    least, peak = np.where(sizes > 0, sizes, np.inf).min(1), sizes.max(1)
    if (least * (_LARGEST_CODE + 2) < peak)[peak > 0].any():
        return None
    scales, open_rows = np.zeros(len(rows), np.float32), np.flatnonzero(peak != 0)
    for code in range(1, _LARGEST_CODE + 2):  # that of the least weight, which is nearly always 1
        near = least / np.float32(code)
        for guess in (near, np.nextafter(near, 0), np.nextafter(near, np.inf)):
            if not len(open_rows):
                return scales
            fits = (_as_codes(rows[open_rows], guess[open_rows]).read() == rows[open_rows]).all(1)
            scales[open_rows[fits]] = guess[open_rows[fits]]
            open_rows = open_rows[~fits]
    return None if len(open_rows) else scales


def _lossless(weight: np.ndarray, storage: Storage) -> Values | None:
    if not storage.is_scaled:
        values = _as_halves(weight, storage)
    elif (scales := _scales_of(weight.reshape(len(weight), -1))) is not None:
        values = _as_codes(weight, scales)
    else:
        return None
    return values if values.equals(Values(weight)) else None


@np.errstate(all="ignore")
def narrowest(weight: np.ndarray, may_scale: bool = True) -> Values | None:
    """In the smallest format that changes no value. A few rows rule out most at once."""
    for storage in (each for each in NARROW.values() if may_scale or not each.is_scaled):
        is_likely = _lossless(weight[:: -(-len(weight) // 4)], storage)
        if is_likely and np.isfinite(weight).all() and (values := _lossless(weight, storage)):
            return values
    return None
