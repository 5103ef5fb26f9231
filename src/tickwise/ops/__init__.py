"""The op table. Importing this package fills it, one file per family."""

from tickwise.ops import (
    activations,
    attention,
    convolution,
    framing,
    gather,
    linear,
    pointwise,
    pooling,
    ranks,
    reductions,
    resample,
    routines,
    scans,
    shapes,
    spectral,
    windows,
)

__all__ = [
    "activations",
    "attention",
    "convolution",
    "framing",
    "gather",
    "linear",
    "pointwise",
    "pooling",
    "ranks",
    "reductions",
    "resample",
    "routines",
    "scans",
    "shapes",
    "spectral",
    "windows",
]
