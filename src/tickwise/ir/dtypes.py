"""The one table of dtypes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

FLOAT = np.dtype(np.float32)
INDEX = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)


@dataclass(frozen=True)
class DType:
    c: str
    in_models: bool = True  # False: only PopXL computes in it, and no stored file holds it


# By the name that NumPy and torch share.
DTYPES = {
    "bool": DType("uint8_t"),
    "uint8": DType("uint8_t"),
    "int8": DType("int8_t"),
    "int16": DType("int16_t"),
    "int32": DType("int32_t"),
    "int64": DType("int64_t"),
    "float32": DType("float"),
    "float64": DType("double"),
    "uint16": DType("uint16_t", in_models=False),
    "uint32": DType("uint32_t", in_models=False),
    "uint64": DType("uint64_t", in_models=False),
    "complex64": DType("float _Complex", in_models=False),
    "complex128": DType("double _Complex", in_models=False),
}
MODEL_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name) for name, dtype in DTYPES.items() if dtype.in_models
}
