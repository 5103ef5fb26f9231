"""`--plot`: a picture of a run's input and outputs."""

import importlib.util
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from tickwise.cli.messages import one_line
from tickwise.errors import BadInput, Error

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_BINS = 2048
_MOST_LINES = 8  # more channels are drawn as an image
_MOST_ROWS = 512


def check_possible(path: str) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise BadInput(f"--plot: expected a name ending in {', '.join(_SUFFIXES)}, got {path!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib; run `pip install 'tickwise[plot]'`")


class Outline:
    """The least and greatest value in each of a bounded number of equal stretches of a signal."""

    def __init__(self, title: str, names: Sequence[str], rate: float) -> None:
        """`rate` is in frames per unit of the time axis."""
        self.title, self.names, self.rate = title, names, rate
        self._stride = -(-len(names) // _MOST_ROWS)
        self.low = self.high = np.zeros((0, len(names[:: self._stride])), np.float32)
        self.frames, self.bin_frames = 0, 1

    def add(self, block: np.ndarray) -> None:
        block = block[:, :: self._stride].astype(np.float32)
        starts = np.concatenate(
            [np.arange(len(self.low)) * self.bin_frames, self.frames + np.arange(len(block))]
        )
        self.frames += len(block)
        while self.frames > _MOST_BINS * self.bin_frames:
            self.bin_frames *= 2
        edges = np.flatnonzero(np.diff(starts // self.bin_frames, prepend=-1))
        self.low = np.fmin.reduceat(np.concatenate([self.low, block]), edges)
        self.high = np.fmax.reduceat(np.concatenate([self.high, block]), edges)


def _draw_panel(axes: Any, outline: Outline) -> None:
    axes.set_title(one_line(outline.title), loc="left", fontsize="medium")
    if not outline.frames:
        return
    if len(outline.names) > _MOST_LINES:
        extreme = np.where(outline.high >= -outline.low, outline.high, outline.low)
        extent = (0, outline.frames / outline.rate, 0.5, len(outline.names) + 0.5)
        image = axes.imshow(extreme.T, aspect="auto", origin="lower", extent=extent)
        axes.figure.colorbar(image, ax=axes, pad=0.01)
        axes.set_ylabel("channel")
        return
    times = np.arange(len(outline.low)).repeat(2) * outline.bin_frames / outline.rate
    zigzag = np.stack([outline.low, outline.high], axis=1).reshape(len(times), -1)
    lines = axes.plot(times, zigzag, linewidth=0.7, alpha=0.8)
    axes.margins(x=0)
    if len(lines) > 1:
        labels = [f"{one_line(name):.40}" for name in outline.names]
        axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")


def draw(file: IO[bytes], path: str, outlines: Sequence[Outline], unit: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    names_stay_text: Any = {"text.parse_math": False, "text.usetex": False}
    with matplotlib.rc_context(names_stay_text), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(11, 0.5 + 2.4 * len(outlines)), layout="constrained")
        panels = figure.subplots(len(outlines), sharex=True)
        for axes, outline in zip(panels, outlines, strict=True):
            _draw_panel(axes, outline)
        panels[-1].set_xlabel(unit)
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)
