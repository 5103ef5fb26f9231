"""Turns what users give as data into arrays and shapes."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from tickwise.popxl import dtypes

DOWNCASTS = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


def as_array(data: Any) -> np.ndarray:
    """May share memory with `data`."""
    if hasattr(data, "requires_grad"):
        widened = data.float() if str(data.dtype) == "torch.bfloat16" else data
        data = widened.numpy(force=True)
    array = np.asarray(data)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"expected numbers, a NumPy array or a torch tensor, got {data!r:.80}")
    return array


def copied(data: Any, dtype: dtypes.dtype | None, downcast: bool) -> np.ndarray:
    array = as_array(data)
    check_shape(array.shape)
    name = array.dtype.name
    if dtype is not None:
        name = dtypes.dtype.as_dtype(dtype).name
    elif downcast:
        name = DOWNCASTS.get(name, name)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(array, name, order="C")


def check_shape(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if any(size < 1 for size in sizes):
        raise ValueError(f"a tensor needs at least one element on each axis, got shape {sizes}")
    return sizes
