"""Finds the lengths for which a trace is not the model.

A trace holds under conditions on the length. Most are harmless, and some hide a Python branch.
Running both the model and the trace where a condition fails tells which is which.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch.export.graph_signature import OutputKind

from tickwise.errors import CaptureError
from tickwise.importers.torch.blame import LENGTH_FIX
from tickwise.importers.torch.capture import Capture, Guard, rehearsal
from tickwise.ir import TIME, Size, length
from tickwise.ir.model import Limit, Requirement, leaves

_MOST_PROBED_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Prober:
    traced: Capture
    example_total: int  # the user's own, which may be shorter than the traced one
    output_lengths: Sequence[Size] = ()

    def limit(self, limit: Limit | None, max_total: int | None = None) -> Limit | None:
        """The longest stream for which the trace is known to be right."""
        traced, own = self.traced, self.traced.example.total
        elements = max(x.numel() for x in traced.example.tensors)
        affordable = max(_MOST_PROBED_ELEMENTS * own // elements, 4 * own)
        for total, guard in sorted(self._nearest(longer=True).items()):
            if limit is not None and total > limit.total:
                break
            if total > affordable:
                return Limit(total - 1, f"the trace of {traced.name} assumes {guard.condition}")
            if self._differs(total):
                if max_total is None or total <= max_total:
                    raise self._branches(total, guard.line)
                return Limit(total - 1, f"{traced.name} takes another path for longer inputs")
        return limit

    def shortest(self) -> tuple[Requirement, ...]:
        """Where the model takes another path for short inputs, the need for a longer one."""
        traced, guards = self.traced, self._nearest(longer=False)
        if self._differs(traced.example.total):
            raise CaptureError(
                f"{traced.name} gives other results than its own trace. "
                "Fix: keep no state between calls, and take the same path while being exported."
            )
        ladder = {2**power for power in range(max(guards, default=0).bit_length())}
        right = traced.example.total
        for wrong in sorted(ladder | set(guards), reverse=True):
            if self._differs(wrong):
                break
            right = wrong
        else:
            return ()
        while right - wrong > 1:
            middle = (right + wrong) // 2
            wrong, right = (middle, right) if self._differs(middle) else (wrong, middle)
        line = guards[wrong].line if wrong in guards else ""
        if wrong >= self.example_total:
            raise self._branches(wrong, line)
        frames, where = right * traced.example.rates[0], f" at {line}" * bool(line)
        need = f"at least {frames} frames: it treats shorter inputs differently{where}"
        return (Requirement(TIME - right, traced.name, need),)

    def _nearest(self, longer: bool) -> dict[int, Guard]:
        """For each guard, the lengths closest to the traced one at which it fails."""
        traced, own = self.traced, self.traced.example.total
        found: dict[int, Guard] = {}
        for guard in sorted(traced.guards, key=lambda guard: not guard.line):
            near = [
                int(abs(number)) // rate + step
                for number in guard.condition.atoms(sympy.Integer)
                for rate in {1, *traced.example.rates}
                for step in (-1, 0, 1)
                if abs(number) < 2**40
            ]
            totals = np.concatenate([np.arange(2 * own + 4096), 2 ** np.arange(31), near])
            broken = traced.broken(guard, np.unique(totals[totals > 0]).astype(int))
            for total in broken[broken > own][:2] if longer else broken[broken < own][-1:]:
                found.setdefault(int(total), guard)
        return found

    def _differs(self, total: int) -> bool:
        traced = self.traced
        try:
            with rehearsal(traced.original):
                expected = leaves(traced.original(*traced.example.resized(total).tensors))
        except Exception:  # the model has no answer for this length, so none can be wrong
            return False
        sizes = [length.value_at(size, total) for size in self.output_lengths]
        if sizes and max(sizes) <= 0 and not any(y.numel() for y in expected):
            return False
        try:
            for found, y in zip(self._run_trace(total), expected, strict=True):
                peak = float(y.double().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
                torch.testing.assert_close(found, y, rtol=0, atol=2e-5 * peak, equal_nan=True)
        except Exception:
            return True
        return False

    def _run_trace(self, total: int) -> list[Any]:
        traced, exported = self.traced, self.traced.exported
        given = dict(zip(traced.user_inputs, traced.example.resized(total).tensors, strict=True))
        nodes = exported.graph.find_nodes(op="placeholder")
        with rehearsal(exported.graph_module):
            results = exported.graph_module(
                *(given[n] if n in given else traced.weights[n.name][1] for n in nodes)
            )
        pairs = zip(results, exported.graph_signature.output_specs, strict=True)
        return leaves([y for y, spec in pairs if spec.kind is OutputKind.USER_OUTPUT])

    def _branches(self, total: int, line: str) -> CaptureError:
        example, where = self.traced.example, f" at {line}" * bool(line)
        return CaptureError(
            f"{self.traced.name} takes another path for {total * example.rates[0]} frames than "
            f"for {example.total * example.rates[0]}{where}. Fix: {LENGTH_FIX}."
        )
