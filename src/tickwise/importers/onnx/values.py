"""The kinds of value that a tensor of an ONNX graph can have, beside constants and `Array`s."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import FLOAT, Size, length
from tickwise.ir.dtypes import MODEL_DTYPES
from tickwise.ops.array import Array, length_as_value
from tickwise.ops.composites.attention.masks import PairMask
from tickwise.ops.composites.attention.scores import Scores
from tickwise.ops.composites.indexing.shapes import FirstFrames
from tickwise.ops.positions.formula import Formula
from tickwise.ops.positions.terms import NoFormula


@dataclass(frozen=True)
class Sizes:
    """A small tensor of exact functions of the length: `tops / bottom`. Truth values are 0 or 1."""

    tops: np.ndarray  # of objects, each an int or a Length
    dtype: np.dtype[Any]
    bottom: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tops.shape

    def at(self, total: int) -> np.ndarray:
        tops = np.reshape([length.value_at(top, total) for top in self.tops.flat], self.shape)
        return np.asarray(tops if self.bottom == 1 else tops / self.bottom).astype(self.dtype)


@dataclass(frozen=True)
class Positional:
    """A value that depends on the length alone and cannot stream. It can still be a mask."""

    mask: PairMask

    @property
    def _formula(self) -> Formula:
        try:
            return self.mask.formula()
        except NoFormula:
            raise length_as_value() from None

    @property
    def shape(self) -> tuple[Size, ...]:
        return self._formula.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._formula.dtype


@dataclass(frozen=True)
class Empty:
    """A tensor with no elements, which only `Concat` can use."""

    shape: tuple[Size, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class NanWeights:
    """Where attention weights are NaN, which exporters ask in order to zero fully masked rows."""

    weights: Scores


class Parts(tuple[Any, ...]):
    """An ONNX sequence of tensors."""


@dataclass(frozen=True)
class Stacked:
    """A sequence with a tensor for each round of a loop over time, which are on axis 0 here."""

    array: Array


def shape_of(value: Any) -> tuple[Size, ...]:
    if isinstance(value, Scores):
        sides = (x.with_rank(value.rank).shape[:-2] for x in (value.query, value.key))
        batch = [b if a == 1 else a for a, b in zip(*sides, strict=True)]
        return (*batch, value.query.shape[-2], value.key.shape[-2])
    if isinstance(value, FirstFrames):
        shape, count = value.source.shape, value.count * value.repeats
        return (*shape[: value.axis], count, *shape[value.axis + 1 :])
    return tuple(value.shape)


def element_type(value: Any) -> np.dtype[Any]:
    if isinstance(value, FirstFrames):
        return value.source.dtype
    return FLOAT if isinstance(value, Scores) else np.dtype(value.dtype)


def computed_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.name not in MODEL_DTYPES:
        raise unsupported(f"computes in {dtype}", "use the model's float32 version")
    return dtype
