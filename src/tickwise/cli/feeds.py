"""Reads a model's streamed inputs side by side, each from its own file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tickwise.cli import inputs
from tickwise.errors import BadInput, Error
from tickwise.ir.model import Port


def assigned(every: Sequence[Port], texts: Sequence[str], has_own: bool) -> list[str | None]:
    """The file that --input gives for each streamed input. None is for the INPUT argument."""
    names, files = [port.name for port in every], dict[str, str]()
    for text in texts:
        name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
        if name is None or name in files or not text[len(name) + 1 :]:
            raise BadInput(
                f"--input: expected NAME=FILE, once for each; of streamed inputs, the model has "
                f"{inputs.names_of(every)}"
            )
        files[name] = text[len(name) + 1 :]
    if len(names) - len(files) != has_own:
        raise BadInput(
            f"of streamed inputs, the model has {inputs.names_of(every)}, but got "
            f"{len(files) + has_own}; give a file for each with --input NAME=FILE"
        )
    return [*map(files.get, names)]


@dataclass
class Feed:
    name: str
    rate: int  # frames per unit of T
    blocks: Iterator[np.ndarray]
    waiting: np.ndarray
    frames: int = 0  # read so far

    def refill(self) -> None:
        with inputs.naming(self.name):
            while len(self.waiting) < self.rate and (block := next(self.blocks, None)) is not None:
                self.waiting = np.concatenate([self.waiting, block])
                self.frames += len(block)
            if not self.frames:
                raise BadInput("it holds no frames")

    def take(self, units: int) -> np.ndarray:
        """With silence after its end."""
        block, self.waiting = np.split(self.waiting, [units * self.rate])
        return np.pad(block, [(0, units * self.rate - len(block)), (0, 0)])


def side_by_side(feeds: Sequence[Feed], pads: bool) -> Iterator[list[np.ndarray]]:
    """Blocks that cover the same time."""
    while True:
        for feed in feeds:
            feed.refill()
        if not any(len(feed.waiting) for feed in feeds):
            return
        ended = [feed for feed in feeds if len(feed.waiting) < feed.rate]
        if ended and not pads:
            raise Error(
                f"{inputs.shown(ended[0].name)}: it ends after {ended[0].frames:,} frames, before "
                "the model's other inputs do; --pad adds silence"
            )
        units = min(filter(None, (len(feed.waiting) // feed.rate for feed in feeds)), default=1)
        yield [feed.take(units) for feed in feeds]
