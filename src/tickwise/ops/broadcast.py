"""Brings operands to one dtype and one memory order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tickwise.errors import CaptureError, Refusal, doubtful
from tickwise.ir import BOOL, FLOAT, INDEX, Length, Size, Tensor
from tickwise.ops.array import Array, Axes, Operand

_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def common_dtype(operands: Sequence[Operand]) -> np.dtype[Any]:
    """PyTorch's promotion: a scalar only matters if it is of a higher category."""
    tiers: list[list[np.dtype[Any]]] = [[], [], []]
    for x in operands:
        if isinstance(x, Array | np.ndarray):
            tiers[0 if x.shape else 1].append(x.dtype)
        else:
            tiers[2].append(
                BOOL if isinstance(x, bool) else FLOAT if isinstance(x, float) else INDEX
            )
    top = max(_CATEGORY[dtype.kind] for tier in tiers for dtype in tier)
    leading = ([dtype for dtype in tier if _CATEGORY[dtype.kind] == top] for tier in tiers)
    return np.result_type(*next(dtypes for dtypes in leading if dtypes))


def two_time_axes() -> Refusal:
    return doubtful(
        "relates every frame to every other frame",
        "use attention with a causal or sliding-window mask, or a window from `unfold`",
    )


def align(arrays: Sequence[Array], skip: int | None = None) -> tuple[list[Tensor], Axes]:
    """Tensors of equal rank that broadcast together, and the logical axes of their result.

    The largest operand that varies keeps its memory order. Sizes may differ on axis `skip`.
    """
    rank = max(x.rank for x in arrays)
    arrays = [x.with_rank(rank) for x in arrays]
    if skip is not None:
        arrays = [x.isolated(skip) for x in arrays]
    time_axes = {x.time_axis for x in arrays} - {None}
    if len(time_axes) > 1:
        raise two_time_axes()
    by_priority = sorted(
        arrays,
        key=lambda x: (x.time_axis is None, x.tensor.value is not None, -x.tensor.frame_size),
    )
    # Each logical axis is cut into the factors that its leading operand has there.
    factors = [
        next((x.factors(axis) for x in by_priority if x.axes[axis]), []) for axis in range(rank)
    ]
    if skip is not None:
        factors[skip] = factors[skip] or [1]
    parts = [_in_factors(x, factors, skip) for x in arrays]
    lead = parts[arrays.index(by_priority[0])]
    order = [part for part in range(lead.rank) if lead.axes[part] != (0,)]
    # A new axis to join on goes outermost, so that each part stays contiguous.
    joined = None if skip is None else sum(map(len, factors[:skip]))
    spare = len(lead.tensor.frame) + 1
    order.sort(key=lambda part: lead.axes[part][0] if lead.axes[part] else spare * (part != joined))
    numbers = iter(order.index(part) + 1 if part in order else 0 for part in range(lead.rank))
    axes = tuple(tuple(next(numbers) for _ in sizes) for sizes in factors)
    return [x.arrange([x.axes[part] for part in order]) for x in parts], axes


def _in_factors(x: Array, factors: Sequence[Sequence[Size]], skip: int | None) -> Array:
    """`x` with one logical axis per factor."""
    for axis in reversed(range(x.rank)):
        wanted = factors[axis]
        timed = any(isinstance(size, Length) for size in wanted)
        if not x.axes[axis]:
            x = Array(x.tensor, (*x.axes[:axis], *[()] * len(wanted), *x.axes[axis + 1 :]))
        elif timed and x.time_axis is None:
            raise Refusal(
                CaptureError,
                f"combines time with a fixed axis of {x.shape[axis]} entries",
                "slice the fixed tensor to the input's length, as in `table[: x.shape[-1]]`",
            )
        elif axis != skip:
            x = x.split(axis, *(-1 if isinstance(size, Length) else size for size in wanted))
    for axis in range(x.rank):
        x = x.isolated(axis)
    return x
