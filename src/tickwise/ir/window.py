"""The geometry of a sliding window, the only way in which one frame reads another."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

# What a window reads outside the signal. None: anything, because its reader never uses it.
Fill: TypeAlias = float | Literal["reflect", "replicate"] | None


@dataclass(frozen=True)
class Window:
    """Tap `k` of output frame `j` is input frame `start + j * stride + k * dilation`."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    start: int = 0  # negative pads, positive crops
    fill: Fill = None

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def last_tap(self) -> int:
        """How far past `j * stride` window `j` has to wait."""
        reach = self.start + self.span - 1
        if self.start < 0 and self.fill == "reflect":
            return max(reach, -self.start)
        return max(reach, 0) if self.start < 0 and self.fill == "replicate" else reach

    def count(self, entries: Any, right: Any = 0) -> Any:
        """How many whole windows fit on an axis that has `right` entries of padding."""
        return (entries + right - self.start - self.span) // self.stride + 1
