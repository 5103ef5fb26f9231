"""Finds the lengths for which a trace is the model.

A trace holds under guards on the length. Beyond a guard, the model is traced again and the graphs
are compared. Running both on data can only show that they differ, never that they are the same.
"""

import contextlib
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import OutputKind

from tickwise.errors import CaptureError, Refusal
from tickwise.importers.torch.aten import HALVES
from tickwise.importers.torch.blame import LENGTH_FIX, user_line
from tickwise.importers.torch.capture import Capture
from tickwise.importers.torch.conditions import Guard, Region, deciding, horizon, inside
from tickwise.importers.torch.frozen_noise import FrozenNoise
from tickwise.importers.torch.loops.ops import LeftOut
from tickwise.importers.torch.pinning import MOST_ROUNDS
from tickwise.importers.torch.rehearsal import rehearsal
from tickwise.importers.torch.sameness import compute_the_same
from tickwise.importers.torch.symbols import SETTLED, as_size, may_vary_early, on_arrays
from tickwise.importers.torch.tracer import Failed, Tracer
from tickwise.ir import TIME, Size, length
from tickwise.ir.model import Limit, Requirement, leaves
from tickwise.torch_private import expression

_MOST_PROBED_ELEMENTS = 1 << 23
_MOST_TRACES = 12  # on each side of the example
_MOST_RUNS = 200
_CACHE_HINT = " (if that is a cache that grows, compile a model that has not been called yet)"


class Branches(CaptureError):
    """The trace of another example may yet hold for all lengths."""


class _Outcome(enum.Enum):
    NO_RESULT = enum.auto()  # the model raises, so no stream can be wrong
    AGREES = enum.auto()
    DIFFERS = enum.auto()


@dataclass
class Prover:
    traced: Capture
    tracer: Tracer | None  # an exported program has no other paths
    example_total: int  # the user's own, which the trace must cover
    output_lengths: Sequence[Size] = ()
    draws_noise: bool = False
    visited: list[int] = field(default_factory=list)  # a length beyond each guard
    _covered: list[Region] = field(default_factory=list)
    _traces: int = 0

    def limit(self, limit: Limit | None, max_total: int | None = None) -> Limit | None:
        """The longest stream for which the trace is proved."""
        traced, own = self.traced, self.traced.example.total
        elements = max(x.numel() for x in traced.example.tensors)
        affordable = max(_MOST_PROBED_ELEMENTS * own // elements, 4 * own, self.example_total)
        self._traces = 0
        if (end := horizon(traced.guards)) is not None and (limit is None or end < limit.total):
            limit = Limit(max(end, own), f"{traced.name} may take another path for longer inputs")
        while (total := self._next(traced.guards, longer=True)) is not None:
            if limit is not None and total > limit.total:
                if total == limit.total + 1 and any(g.is_branch for g in self._broken(total)):
                    return Limit(
                        limit.total, limit.cause + _CACHE_HINT * (total != (max_total or 0) + 1)
                    )
                break
            guard = self._broken(total)[0]
            if total > affordable or len(self.visited) > _MOST_RUNS:
                return Limit(total - 1, f"the trace of {traced.name} assumes {guard.condition}")
            outcome = self._run(total)
            if outcome is not _Outcome.DIFFERS and self._cover(total, outcome):
                self.visited.append(total)
                continue
            # A path that only seems the same bounds the stream, unless short inputs take it too.
            later = deciding(traced.guards, total)
            returns = inside(traced.guards, later[later > total]).any()
            is_refused = outcome is _Outcome.DIFFERS or returns
            if total <= self.example_total or (is_refused and total <= (max_total or total)):
                raise self._branches(total, guard.line)
            where = f" at {guard.line}" * bool(guard.line)
            return Limit(total - 1, f"{traced.name} takes another path for longer inputs{where}")
        return limit

    def shortest(self) -> tuple[Requirement, ...]:
        """Where the model takes another path for short inputs, the need for a longer one."""
        traced, wrong = self.traced, self._longest_that_differs()
        self._traces = 0
        while (total := self._next(traced.branches, longer=False)) is not None and total > wrong:
            outcome = self._run(total)
            if outcome is _Outcome.DIFFERS or not self._cover(total, outcome):
                wrong = total
        if not wrong:
            return ()
        line = next((guard.line for guard in self._broken(wrong) if guard.line), "")
        if wrong >= self.example_total:
            raise self._branches(wrong, line)
        frames, where = (wrong + 1) * traced.example.rates[0], f" at {line}" * bool(line)
        need = f"at least {frames} frames: it treats shorter inputs differently{where}"
        return (Requirement(TIME - wrong - 1, traced.name, need),)

    def settled(self, needs: Sequence[Requirement]) -> tuple[Requirement, ...]:
        """Where a size such as `20 // n` is only fixed for long inputs, the need for such a one."""
        traced, found = self.traced, []
        sizes = {expression(n.meta["val"]): n for n in traced.needed if traced.is_size(n)}
        for expr in filter(may_vary_early, sizes):
            totals = np.arange(1, SETTLED)
            for need in needs:
                totals = totals[length.values(need.slack, totals) >= 0]
            try:
                real = on_arrays(expr, traced.symbols, totals)
                assumed = length.values(as_size(expr, traced.symbols), totals)
            except (Refusal, KeyError):  # then nothing was assumed
                continue
            wrong = int(totals[np.isfinite(real) & (real != assumed)].max(initial=0))
            where = f" at {line}" if (line := user_line(sizes[expr])) else ""
            if wrong >= self.example_total:
                raise CaptureError(
                    f"{traced.name} computes a number that neither is fixed nor follows time"
                    f"{where} ({expr}). Fix: use a constant, and do not divide by the length."
                )
            text = (
                f"at least {(wrong + 1) * traced.example.rates[0]} frames: it divides by the length"
            )
            found += [Requirement(TIME - wrong - 1, traced.name, text + where)] * bool(wrong)
        return tuple(found)

    def _next(self, guards: Region, longer: bool) -> int | None:
        """The length nearest to the traced one that nothing covers yet."""
        own, regions = self.traced.example.total, [guards, *self._covered]
        totals = deciding([guard for region in regions for guard in region], own)
        totals = totals[totals > own] if longer else totals[totals < own][::-1]
        for region in regions:
            totals = totals[~inside(region, totals)]
        return int(totals[0]) if len(totals) else None

    def _broken(self, total: int) -> list[Guard]:
        return [guard for guard in self.traced.guards if not guard.holds(np.array([total]))[0]]

    def _cover(self, total: int, outcome: _Outcome) -> bool:
        """Tries to prove the trace for this length, and for all that take the same path."""
        traced, broken = self.traced, self._broken(total)
        keeps_path = not any(guard.is_branch for guard in broken)
        if self.tracer is None or (keeps_path and outcome is _Outcome.NO_RESULT):
            self._covered.append([*traced.branches, *(guard.negated() for guard in broken)])
            return True
        self._traces += 1
        if self._traces > _MOST_TRACES:
            return False
        try:
            calls = (MOST_ROUNDS + 1) * traced.calls + 1000
            other = self.tracer.trace(traced.example.resized(total), calls, MOST_ROUNDS)
        except Failed as failure:
            if outcome is _Outcome.NO_RESULT:
                self._covered.append([Guard.only(total)] if failure.pin else failure.guards)
            return outcome is _Outcome.NO_RESULT
        region = other.guards
        totals = deciding([*traced.guards, *region], total)
        totals = totals[inside(region, totals) & ~inside(traced.guards, totals)]
        if (keeps_path and other.path == traced.path) or compute_the_same(other, traced, totals):
            repeats = other.repeats and len(totals) > 1
            self._covered.append(_with_more_rounds(other, traced) if repeats else region)
        elif outcome is _Outcome.NO_RESULT:  # tracing does not notice all that a kernel rejects
            self._covered.append([Guard.only(total)])
        else:
            return False
        return True

    def _longest_that_differs(self) -> int:
        """Among the inputs so short that a shape rule of torch's changes; 0 if there is none."""
        traced, own = self.traced, self.traced.example.total
        if self._run(own) is _Outcome.DIFFERS:
            raise CaptureError(
                f"{traced.name} gives other results than its own trace. "
                "Fix: keep no state between calls, and take the same path while being exported."
            )
        totals = deciding(traced.guards, own)
        totals = totals[totals < own]
        edges = {int(n) for guard in traced.guards for n in totals[~guard.holds(totals)][-1:]}
        ladder, right = {2**power for power in range(max(edges, default=0).bit_length())}, own
        for wrong in sorted(ladder | edges, reverse=True):
            if self._run(wrong) is _Outcome.DIFFERS:
                break
            right = wrong
        else:
            return 0
        while right - wrong > 1:
            middle = (right + wrong) // 2
            differs = self._run(middle) is _Outcome.DIFFERS
            wrong, right = (middle, right) if differs else (wrong, middle)
        return wrong

    def _run(self, total: int) -> _Outcome:
        with FrozenNoise() if self.draws_noise else contextlib.nullcontext():
            return self._compared(total)

    def _compared(self, total: int) -> _Outcome:
        traced, is_short = self.traced, total < self.example_total
        try:
            with rehearsal(traced.original, is_short):
                expected = leaves(traced.original(*traced.example.resized(total).tensors))
        except Exception:
            return _Outcome.NO_RESULT
        sizes = [length.value_at(size, total) for size in self.output_lengths]
        if sizes and max(sizes) <= 0 and not any(y.numel() for y in expected):
            return _Outcome.NO_RESULT
        try:
            for found, y in zip(self._run_trace(total, is_short), expected, strict=True):
                peak = float(y.double().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
                noise = 4 * torch.finfo(y.dtype).eps if y.dtype in HALVES else 2e-5
                torch.testing.assert_close(found, y, rtol=0, atol=noise * peak, equal_nan=True)
        except LeftOut:
            return _Outcome.NO_RESULT
        except Exception:
            return _Outcome.DIFFERS
        return _Outcome.AGREES

    def _run_trace(self, total: int, is_short: bool) -> list[Any]:
        traced, exported = self.traced, self.traced.exported
        given = dict(zip(traced.user_inputs, traced.example.resized(total).tensors, strict=True))
        nodes = exported.graph.find_nodes(op="placeholder")
        with rehearsal(exported.graph_module, is_short):
            results = exported.graph_module(
                *(given[n] if n in given else traced.weights[n.name][1] for n in nodes)
            )
        pairs = zip(results, exported.graph_signature.output_specs, strict=True)
        return leaves([y for y, spec in pairs if spec.kind is OutputKind.USER_OUTPUT])

    def _branches(self, total: int, line: str) -> Branches:
        example, where = self.traced.example, f" at {line}" * bool(line)
        bound = f". Or pass max_length={(total - 1) * example.rates[0]}" * (
            total > self.example_total
        )
        return Branches(
            f"{self.traced.name} takes another path for {total * example.rates[0]} frames than "
            f"for {example.total * example.rates[0]}{where}. Fix: {LENGTH_FIX}{bound}."
        )


def _with_more_rounds(traced: Capture, first: Capture) -> Region:
    """Without the guards that only say that its last round is the last."""
    total = traced.example.total
    ends = traced.excluding(4 * total)
    totals = deciding(ends, total)
    beyond = totals[(totals > total) & ~inside(ends, totals)][:1] + 1
    kept = [guard for guard in traced.guards if guard not in ends or guard.holds(beyond).all()]
    kept += [guard for guard in first.guards if guard.holds(np.array([total]))[0]]
    return [*kept, Guard.from_on(total)]
