"""The formats in which float32 weights are held. Kernels widen them again in registers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Storage:
    name: str
    bits: int
    encode: Callable[[np.ndarray], np.ndarray]
    decode: Callable[[np.ndarray], np.ndarray]

    def __repr__(self) -> str:
        return self.name

    def holds(self, values: np.ndarray) -> bool:
        """Whether every value comes back with the same bits."""
        again = self.decode(self.encode(values))
        return np.array_equal(again.view(np.uint32), values.view(np.uint32))


FLOAT32 = Storage("float32", 32, np.asarray, np.asarray)
BFLOAT16 = Storage(
    "bfloat16",
    16,
    lambda values: (values.view(np.uint32) >> 16).astype(np.uint16),
    lambda words: (words.astype(np.uint32) << 16).view(np.float32),
)
STORAGES = (BFLOAT16, FLOAT32)  # narrowest first; `tw_widened` in dense.h reads each


def narrowest(values: np.ndarray) -> Storage:
    """The smallest format that changes no value. A few values rule out most at once."""
    fitting = (s for s in STORAGES[:-1] if s.holds(values.flat[:64]) and s.holds(values))
    return next(fitting, FLOAT32)
