"""Torch's `scan` and `associative_scan` as the plain loops that they stand for."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tickwise.importers.torch.loops.steps import flat, mapped, zipped
from tickwise.importers.torch.loops.tracing import LoopTrace
from tickwise.torch_private import replacing_scans


def as_loops(trace: LoopTrace) -> contextlib.AbstractContextManager[Any]:
    def rounds(sequences: Sequence[Tensor]) -> Iterable[Any]:
        found = [steps for x in sequences if (steps := trace.as_steps(x)) is not None]
        if len(found) < len(sequences):
            return zip(*sequences, strict=True)
        return trace.rounds(zipped(found))

    def scan(step: Callable[..., Any], firsts: list[Tensor], sequences: list[Tensor]) -> Any:
        state, outputs = None, []
        for items in rounds(sequences):
            state, y = step(*(firsts if state is None else flat(state)), *items)
            outputs.append(y)
        return state, stacked(outputs)

    def associative_scan(combine: Callable[..., Any], sequences: list[Tensor]) -> Any:
        total, totals = None, []
        for items in rounds(sequences):
            total = [*items] if total is None else combine(total, items)
            totals.append(total)
        return stacked(totals)

    def stacked(entries: Any) -> Any:
        if (steps := trace.as_steps(entries)) is not None:
            return mapped(steps.columns, lambda x: x and x.stacked(steps.length, trace.device))
        columns = zip(*map(flat, entries), strict=True)
        parts = (None if each[0] is None else torch.stack(each) for each in columns)
        return mapped(entries[0], lambda _: next(parts))

    return replacing_scans(scan, associative_scan)
