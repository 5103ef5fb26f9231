"""Values that differ from replica to replica, for PopXL."""

from typing import Any

import numpy as np

from tickwise.ir import FLOAT, INDEX
from tickwise.ops.array import Array, from_order, wrap
from tickwise.ops.primitives import framewise
from tickwise.ops.primitives.noise import Noise
from tickwise.ops.primitives.replicas import ReplicaIndex, Replicas


def noise(seed: Array, count: int, dtype: np.dtype[Any] = FLOAT) -> Array:
    return from_order(framewise(Noise(), [seed.in_order()], (count,), dtype), None)


def replicas(x: Array, count: int) -> Array:
    """Every replica's `x`, on a new first axis."""
    tensor = framewise(Replicas(), [x.tensor], (count, *x.tensor.frame), x.dtype)
    return wrap(tensor, [(1,), *x.renumbered([None, *x.others()])])


def replica_index() -> Array:
    return Array(framewise(ReplicaIndex(), [], (), INDEX), ())
