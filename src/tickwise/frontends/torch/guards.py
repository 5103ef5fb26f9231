"""Finds the lengths for which a trace is not the model.

A trace holds under conditions on the length. Most are harmless, and some hide a Python branch.
Running both the model and the trace where a condition fails tells which is which.
"""

from typing import Any

import numpy as np
import sympy
import torch
from torch.export.graph_signature import OutputKind

from tickwise.errors import CaptureError
from tickwise.frontends.torch.capture import LENGTH_FIX, Capture, Guard, quietly
from tickwise.frontends.torch.example import Example
from tickwise.ir import TIME
from tickwise.ir.model import Limit, Requirement, leaves

_MOST_PROBED_ELEMENTS = 1 << 23


def _run_trace(traced: Capture, inputs: Example) -> list[Any]:
    given = dict(zip(traced.user_inputs, inputs.tensors, strict=True))
    nodes = traced.program.graph.find_nodes(op="placeholder")
    results = traced.program.graph_module(
        *(given[node] if node in given else traced.weights[node.name] for node in nodes)
    )
    specs = traced.program.graph_signature.output_specs
    return leaves(
        [y for y, s in zip(results, specs, strict=True) if s.kind is OutputKind.USER_OUTPUT]
    )


def _differs(traced: Capture, total: int) -> bool:
    try:
        expected = leaves(traced.original(*traced.example.resized(total).tensors))
    except Exception:  # the model has no answer for this length, so none can be wrong
        return False
    try:
        found = _run_trace(traced, traced.example.resized(total))
        for a, b in zip(found, expected, strict=True):
            scale = (
                float(b.nan_to_num(0, 0, 0).abs().max())
                if b.is_floating_point() and b.numel()
                else 0
            )
            torch.testing.assert_close(a, b, rtol=0, atol=2e-5 * scale, equal_nan=True)
    except Exception:
        return True
    return False


def _candidates(traced: Capture, guard: Guard) -> np.ndarray:
    near = [
        int(abs(number)) // rate + step
        for number in guard.condition.atoms(sympy.Integer)
        for rate in {1, *traced.example.rates}
        for step in (-1, 0, 1)
        if abs(number) < 2**40
    ]
    dense = np.arange(1, 2 * traced.example.total + 4096)
    totals = np.unique(np.concatenate([dense, 2 ** np.arange(31), np.array(near, int)]))
    return traced.broken(guard, totals[totals > 0])


def check_other_lengths(
    traced: Capture, limit: Limit | None, example_total: int
) -> tuple[tuple[Requirement, ...], Limit | None]:
    """The shortest and the longest stream for which the trace is right."""
    own = traced.example.total
    affordable = max(_MOST_PROBED_ELEMENTS * own // traced.example.tensors[0].numel(), 4 * own)
    shorter: dict[int, Guard] = {}
    longer: dict[int, Guard] = {}
    for guard in sorted(traced.guards, key=lambda guard: not guard.line):
        broken = _candidates(traced, guard)
        if (broken < own).any():
            shorter.setdefault(int(broken[broken < own][-1]), guard)
        for total in broken[broken > own][:2]:
            longer.setdefault(int(total), guard)
    with quietly():
        for total, guard in sorted(longer.items()):
            if limit is not None and total > limit.total:
                break
            if total > affordable:
                limit = Limit(total - 1, f"the trace of {traced.name} assumes {guard.condition}")
            elif _differs(traced, total):
                raise _branches(traced, total, guard.line)
        return _shortest(traced, shorter, example_total), limit


def _branches(traced: Capture, total: int, line: str) -> CaptureError:
    rate = traced.example.rates[0]
    return CaptureError(
        f"{traced.name} takes another path for {total * rate} frames than for "
        f"{traced.example.total * rate}{f' at {line}' if line else ''}. Fix: {LENGTH_FIX}."
    )


def _shortest(
    traced: Capture, shorter: dict[int, Guard], example_total: int
) -> tuple[Requirement, ...]:
    ladder = {2**power for power in range(max(shorter, default=0).bit_length())}
    right = traced.example.total
    for wrong in sorted(ladder | set(shorter), reverse=True):
        if _differs(traced, wrong):
            break
        right = wrong
    else:
        return ()
    while right - wrong > 1:
        middle = (right + wrong) // 2
        wrong, right = (middle, right) if _differs(traced, middle) else (wrong, middle)
    line = shorter[wrong].line if wrong in shorter else ""
    if wrong >= example_total:
        raise _branches(traced, wrong, line)
    need = (
        f"at least {right * traced.example.rates[0]} frames: it treats shorter inputs differently"
    )
    return (Requirement(TIME - right, traced.name, need + (f" at {line}" if line else "")),)
