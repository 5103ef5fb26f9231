"""Finds the lowering for an op on values that are held back until their use is known."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tickwise.ops.composites.attention.masks import PairMask
from tickwise.ops.composites.attention.scores import Scores, on_scores
from tickwise.ops.composites.indexing.shapes import FirstFrames, on_first_frames
from tickwise.ops.composites.spectral.convolution import Spectrum, on_spectra


def held_back_lowering(name: str, operands: Iterable[Any]) -> Callable[..., Any] | None:
    """It takes the arguments of the ATen op `name`. None if the op table's own entry applies."""
    values = list(operands)
    if any(isinstance(value, FirstFrames) for value in values):
        return functools.partial(on_first_frames, name)
    if any(isinstance(value, Scores | PairMask) for value in values):
        return functools.partial(on_scores, name)
    if any(isinstance(value, Spectrum) for value in values):
        return functools.partial(on_spectra, name)
    return None
