"""Values computed from the length alone, and reading an attention window off such a mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import Length, length
from tickwise.ops.builder import current

_LEAST_PROBE_FRAMES = 1024  # how far to look even if no number in the mask's code is as large
_MOST_PROBE_FRAMES = 10_000
_HIDES = -1e4  # an additive mask this low leaves no weight in float32


@dataclass(frozen=True)
class PairMask:
    """A tensor with two time axes that does not depend on the data, such as a causal mask."""

    at: Callable[[int], np.ndarray]  # its value for a given T
    largest_number: int  # in the code that computes it: a hint at how wide a window can be

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "PairMask":
        return PairMask(lambda total: function(self.at(total)), self.largest_number)


CAUSAL = PairMask(lambda total: np.ones((1, 1), bool), 0)  # stands for `is_causal=True`


@dataclass(frozen=True)
class Band:
    """Each query sees `back` frames before it (None: all), itself, and `ahead` after it."""

    back: int | None
    ahead: int


def additive_to_bool(mask: np.ndarray) -> np.ndarray:
    if mask.dtype == bool:
        return mask
    hidden = mask <= _HIDES
    if not (hidden | (mask == 0)).all():
        raise unsupported(
            "adds a bias that depends on the distance between frames",
            "use a mask of 0 and -inf, with rotary or added positions",
        )
    return ~hidden


def _visible(masks: Sequence[PairMask], frames: Length, wanted: int) -> np.ndarray:
    total = length.longest_total(frames, wanted - 1) + 1
    size = length.value_at(frames, total)
    visible = np.ones((size, size), bool)
    for mask in masks:
        value = np.tri(size, dtype=bool) if mask is CAUSAL else mask.at(total)
        value = value.reshape(-1, *value.shape[-2:])
        if (value != value[0]).any():
            raise unsupported("masks each head differently", "use one attention call per mask")
        visible &= value[0]
    return visible


def _band_of(visible: np.ndarray) -> tuple[int, int] | None:
    size = len(visible)
    back, ahead = int(visible[-1].sum()) - 1, int(visible[0].sum()) - 1
    expected = np.tri(size, k=ahead, dtype=bool) & ~np.tri(size, k=-back - 1, dtype=bool)
    return (back, ahead) if min(back, ahead) >= 0 and (visible == expected).all() else None


def read_band(masks: Sequence[PairMask], frames: Length) -> Band:
    """The band that all of `masks` (True is visible) leave, checked at several lengths."""
    if masks and all(mask is CAUSAL for mask in masks):
        return Band(None, 0)
    builder, hint = current(), max((mask.largest_number for mask in masks), default=0)
    furthest = max(hint + hint // 4 + 8, _LEAST_PROBE_FRAMES)
    if furthest > _MOST_PROBE_FRAMES and builder.max_total is not None:
        builder.bound_total(builder.max_total, f"max_length bounds the mask of {builder.source}")
    if builder.limit is not None:
        furthest = min(furthest, length.value_at(frames, builder.limit.total))
    if furthest > _MOST_PROBE_FRAMES:
        raise unsupported(
            f"has a mask that may reach {hint} frames, too far to check",
            f"use a narrower window, `is_causal=True`, or a max_length below {_MOST_PROBE_FRAMES}",
        )
    visible = _visible(masks, frames, furthest)
    band, size = _band_of(visible), len(visible)
    if band is None:
        raise unsupported(
            "has a mask that is not one band around each frame",
            "use a causal or sliding-window mask",
        )
    back, ahead = band
    for shorter in (size // 16 + 1, size // 3 + 1):
        part = _visible(masks, frames, shorter)
        if (part != visible[: len(part), : len(part)]).any():
            raise not_streamable("has a mask that changes with the length", "use a fixed window")
    if ahead == size - 1:
        raise not_streamable(
            "attends to all future frames", "mask it: `is_causal=True`, or a sliding window"
        )
    return Band(None if back == size - 1 else back, ahead)
