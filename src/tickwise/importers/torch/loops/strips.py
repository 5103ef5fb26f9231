"""A mask that a loop puts together from rectangles whose sizes differ from round to round."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tickwise.errors import Refusal, unsupported
from tickwise.importers.torch.loops.numbers import Number, affine
from tickwise.importers.torch.reach import Opaque
from tickwise.torch_private import is_known

FILLS = {"zeros": 0, "ones": 1, "new_zeros": 0, "new_ones": 1}


def sized_by_the_round() -> Refusal:
    return unsupported(
        "makes a tensor of another size in each round of a loop, and does more than to join it",
        "keep the sizes fixed, or build a mask by comparing positions from `torch.arange`",
    )


@contextlib.contextmanager
def taking_any_sizes() -> Iterator[None]:
    """torch only takes sizes one by one if the first is a plain number."""

    def packed(make: Any, *sizes: Any, **options: Any) -> Any:
        return make(*([sizes] if sizes and isinstance(sizes[0], Number) else sizes), **options)

    makers: Any = {
        name: functools.partial(packed, getattr(torch, name)) for name in ("zeros", "ones")
    }
    with mock.patch.multiple(torch, **makers):
        yield


@dataclass(frozen=True)
class Strip(Opaque):
    """Rectangles of one height side by side, each filled with one value."""

    height: Any
    widths: tuple[Any, ...]
    values: tuple[float, ...]
    dtype: torch.dtype

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Only here so that torch takes it as a tensor. The loop's mode then deals with it."""
        return NotImplemented

    @classmethod
    def side_by_side(cls, strips: Sequence["Strip"]) -> "Strip":
        """Offline, `cat` checks that the heights are equal."""
        dtype = strips[0].dtype
        for strip in strips:
            dtype = torch.promote_types(dtype, strip.dtype)
        widths, values = (
            sum((getattr(x, key) for x in strips), ()) for key in ("widths", "values")
        )
        return cls(strips[0].height, widths, values, dtype)

    def of_all_rounds(self, count: Any, device: torch.device) -> Tensor | None:
        """One below the other. Only the last may be lower than the rest."""
        match self.height:
            case int(height):
                rows = count * height
            case Number(op="min", operands=(int(height), left) | (left, int(height))):
                step, rows = affine(left, may_ask=False) or (0, 0)
                if step != -height:
                    return None
                rows = (
                    rows
                    if is_known(rows <= count * height)
                    else torch.sym_min(rows, count * height)
                )
            case _:
                return None
        if any(isinstance(n, Number) and not n.is_positional for n in self.widths):
            return None
        total = sum(n.at(0) if isinstance(n, Number) else n for n in self.widths)
        y = torch.full((rows, total), self.values[0], dtype=self.dtype, device=device)
        rounds = torch.arange(rows, device=device)[:, None] // max(height, 1)
        columns = torch.arange(total, device=device)
        start: Any = 0
        for width, value in zip(self.widths, self.values[1:], strict=False):
            start = start + (width.tensor(rounds) if isinstance(width, Number) else width)
            y = y.masked_fill(columns >= start, value)
        return y
