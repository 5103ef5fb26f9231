"""Whether a model that was refused for relating all of time only ever looks back all the same.

That proves nothing, so it only decides which error is raised.
"""

import dataclasses
from collections.abc import Sequence

import torch

from tickwise.errors import Blocker, Error, NotStreamable, refuse, unsupported
from tickwise.importers.torch.capture import Capture
from tickwise.importers.torch.rehearsal import rehearsal
from tickwise.ir.model import leaves


def truthful(blockers: Sequence[Blocker], traced: Capture) -> Error:
    if not any(each.refusal.is_doubtful for each in blockers) or not _looks_causal(traced):
        return refuse(blockers)
    refusal = unsupported(
        "seems causal, but computes all of time at once in a form that tickwise cannot stream yet",
        "write it as a Python loop over time that carries a state of fixed size, or compile its "
        "step with `hop` and `state`",
    )
    kept = (x for x in blockers if x.refusal.is_doubtful or x.refusal.kind is not NotStreamable)
    return refuse(
        [dataclasses.replace(x, refusal=refusal) if x.refusal.is_doubtful else x for x in kept]
    )


def _looks_causal(traced: Capture) -> bool:
    """Whether the first results stay as they are when the input goes on."""
    example = traced.example
    whole = example.resized(2 * example.total, 1).tensors
    start = [
        x if axis is None else x.narrow(axis, 0, x.shape[axis] // 2)
        for x, axis in zip(whole, example.time_axes, strict=True)
    ]
    try:
        results = []
        for inputs in (start, whole):
            with rehearsal(traced.original):
                results.append(leaves(traced.original(*(x.clone() for x in inputs))))
    except Exception:  # user code can raise anything
        return False
    return all(map(_starts_alike, *results))


def _starts_alike(short: torch.Tensor, long: torch.Tensor) -> bool:
    growing = [axis for axis in range(short.ndim) if short.shape[axis] != long.shape[axis]]
    if len(growing) != 1:
        return False
    a, b = (
        y.narrow(growing[0], 0, short.shape[growing[0]] * 3 // 4).double() for y in (short, long)
    )
    return bool(a.numel() and (a - b).abs().max() < 1e-4 * a.abs().max())
