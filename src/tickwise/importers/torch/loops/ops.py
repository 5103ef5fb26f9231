"""The ops that stand for a loop in a trace, and their lowerings.

`given`, `item_of` and `loop` only last until `rolling` has made a scan of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import BOOL, Length, Size, length
from tickwise.ops.array import Array, along
from tickwise.ops.builder import current
from tickwise.ops.composites import loops
from tickwise.ops.composites.elementwise.pointwise import eq, where
from tickwise.ops.composites.indexing.gather import positions
from tickwise.ops.composites.sliding.windows import filled, repeated_value, shifted
from tickwise.ops.table import aten

CASE = "tickwise case"  # the key under which a node notes the case that made it
ROUND = -1  # in place of a carry's number: the number of the round


class LeftOut(Exception):
    """The trace says itself that it does not hold for this length."""


def _op(function: Any) -> Any:
    name = function.__name__.lstrip("_")
    return torch.library.custom_op(f"tickwise::{name}", function, mutates_args=())


@_op
def given(
    count: int, case: int, carry: int, size: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """What a round starts from."""
    return torch.zeros(size, dtype=dtype, device=device)


@_op
def item_of(sequence: Tensor, case: int) -> Tensor:
    """The entry of a sequence that belongs to a round."""
    return sequence.new_zeros(sequence.shape[1:])


def _loop(
    numbers: Tensor,
    cases: list[int],
    lows: list[int],
    highs: list[int],
    conditions: list[Tensor],
    carries: list[Tensor | None],
    outputs: list[Tensor | None],
) -> list[Tensor]:
    """The last two have, for each carry or output, its value in each case, if that matters."""
    groups = (outputs[at : at + len(cases)] for at in range(0, len(outputs), len(cases)))
    likes = (next(y for y in group if y is not None) for group in groups)
    return [y.new_empty([numbers.shape[0], *y.shape]) for y in likes]


@_op
def round_numbers(count: int, slacks: list[int], needs: str, device: torch.device) -> Tensor:
    """`needs` has a line for each slack, which must not be negative."""
    if min([count, *slacks]) < 0:
        raise LeftOut
    return torch.arange(count, device=device)


@_op
def rounds_before(end: int, step: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(max(count, 0), device=device) * step < end


@_op
def blocks_of(x: Tensor, dim: int, start: int, step: int, size: int, count: int) -> Tensor:
    at = start + step * torch.arange(max(count, 0))[:, None] + torch.arange(size)
    outside = torch.cat([x.movedim(dim, 0), x.new_zeros(_block_shape(x, dim, 1)).movedim(dim, 0)])
    at = at.where((at >= 0) & (at < x.shape[dim]), -1)
    return outside[at.to(x.device)].movedim(1, dim + 1).contiguous()


@_op
def with_blocks(x: Tensor, blocks: Tensor, dim: int, start: int, step: int) -> Tensor:
    at = start + step * torch.arange(len(blocks))[:, None] + torch.arange(blocks.shape[dim + 1])
    inside, y = (at >= 0) & (at < x.shape[dim]), x.clone(memory_format=torch.contiguous_format)
    y.movedim(dim, 0)[at[inside]] = blocks.movedim(dim + 1, 1)[inside]
    return y


@_op
def with_frame(x: Tensor, frames: Tensor, dim: int, index: int) -> Tensor:
    return x.select_scatter(frames[index], dim, index).contiguous()


@_op
def first_frames(
    x: Tensor, dim: int, start: int, size: int, rounds: list[int], count: int
) -> Tensor:
    if x.shape[dim] < start + size:
        raise LeftOut
    return x.narrow(dim, start, size).expand(count, *[-1] * x.ndim).clone()


@_op
def with_rounds(x: Tensor, count: int) -> Tensor:
    """For what is joined to other frames, which a count below 0 would take from."""
    if count < 0:
        raise LeftOut
    return x.clone(memory_format=torch.contiguous_format)


@_op
def wrapped_frame(x: Tensor, dim: int) -> Tensor:
    """Any frame that a negative index gives. It only streams if they are all the same."""
    return x.narrow(dim, -1, 1).clone()


def _block_shape(x: Tensor, dim: int, size: int) -> list[Any]:
    return [*x.shape[:dim], size, *x.shape[dim + 1 :]]


given.register_fake(lambda _n, _c, _k, size, dtype, at: torch.empty(size, dtype=dtype, device=at))
item_of.register_fake(lambda x, _: x.new_empty(x.shape[1:]))
loop = _op(_loop)
loop.register_fake(_loop)
round_numbers.register_fake(lambda n, _s, _t, at: torch.empty(n, dtype=torch.int64, device=at))
rounds_before.register_fake(lambda _e, _s, n, at: torch.empty(n, dtype=torch.bool, device=at))
blocks_of.register_fake(lambda x, dim, _a, _b, k, n: x.new_empty([n, *_block_shape(x, dim, k)]))
first_frames.register_fake(lambda x, dim, _a, k, _r, n: x.new_empty([n, *_block_shape(x, dim, k)]))
with_blocks.register_fake(lambda x, *_: x.new_empty(x.shape))
with_rounds.register_fake(lambda x, _: x.new_empty(x.shape))
with_frame.register_fake(lambda x, *_: x.new_empty(x.shape))
wrapped_frame.register_fake(lambda x, dim: x.new_empty(_block_shape(x, dim, 1)))


def scan(body: Any, firsts: Sequence[Tensor], sequences: Sequence[Tensor], captured: Any) -> Any:
    """As torch's operator of this name, which only runs bodies that it has traced itself."""
    carries, passes = firsts, []
    for items in zip(*sequences, strict=True):
        results = body(*carries, *items, *captured)
        carries = results[: len(firsts)]
        passes.append(results[len(firsts) :])
    if not passes:
        likes = body(*firsts, *(x.new_zeros(x.shape[1:]) for x in sequences), *captured)
        return [*firsts, *(y.new_empty(0, *y.shape) for y in likes[len(firsts) :])]
    return [*carries, *map(torch.stack, zip(*passes, strict=True))]


def _outside_its_round(*_: Any) -> Any:
    raise not_streamable(
        "uses what a loop over time leaves behind, which is only known at the end",
        "collect the value in every round, and return them all",
    )


def _round_numbers(count: Length, slacks: Sequence[Size], needs: str) -> Array:
    for slack, need in zip(slacks, needs.splitlines(), strict=True):
        if length.rate(slack) <= 0 and length.late_values(slack).max() < 0:
            raise unsupported(
                "reads past the end in the last rounds of a loop, which then get fewer frames",
                "pad the input first, or end the loop earlier",
            )
        current().require(slack, need)
    return positions(count)


def _rounds_before(end: Size, step: int, count: Length) -> Array:
    if length.rate(end) != length.rate(count) * step:
        raise not_streamable(
            "compares the number of a round with a share of the length", "compare with a constant"
        )
    return shifted(filled([length.maximum(end, 0)], True, BOOL), 0, 0, count, 0.0, step)


def _with_frame(x: Array, frames: Array, dim: int, index: int) -> Array:
    current().require(x.shape[dim] - index - 1, f"at least {index + 1} frames", too_short=True)
    return where(along(eq(positions(frames.frames), index), dim, x.rank), frames.move(0, dim), x)


def _with_rounds(x: Array, count: Size) -> Array:
    current().require(count, "an input that reaches the start of its loop")
    return x


def _wrapped_frame(x: Array, dim: int) -> Array:
    if (value := repeated_value(x)) is None:
        raise not_streamable(
            "reads the last frame in its first round, through a negative index",
            "start the loop later, or pad the sequence on the left",
        )
    return filled([1 if at == dim else n for at, n in enumerate(x.shape)], value, x.dtype)


aten("given", "item_of", takes="count? sequence? case", ignores="carry size dtype")(
    _outside_its_round
)
aten("round_numbers", takes="count slacks needs")(_round_numbers)
aten("rounds_before", takes="end step count")(_rounds_before)
aten("blocks_of", takes="x dim start step size count")(loops.blocks_of)
aten("with_blocks", takes="x blocks dim start step")(loops.with_blocks)
aten("with_frame", takes="x frames dim index")(_with_frame)
aten("first_frames", takes="x dim start size rounds count")(loops.first_frames)
aten("with_rounds", takes="x count")(_with_rounds)
aten("wrapped_frame", takes="x dim")(_wrapped_frame)
