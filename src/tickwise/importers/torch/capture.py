"""Traces a module with torch.export, with time left open."""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import math
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from tickwise.errors import BadInput, CaptureError
from tickwise.importers.torch.blame import LENGTH_FIX, failure, frozen_length, is_users, users_place
from tickwise.importers.torch.example import Example
from tickwise.importers.torch.pinning import PINNING_CALL, symbolic_builtins
from tickwise.importers.torch.scalars import following_scalars
from tickwise.importers.torch.substitutes import Substitutes, masks_taken_as_given
from tickwise.importers.torch.symbols import on_arrays
from tickwise.importers.torch.watching import LoopOverTime, Watch
from tickwise.ir import TIME, Size
from tickwise.torch_private import expression, guards_of_tensor, place_of_guard, schema

_LONGER_EXAMPLES = (4, 32)
_SPARE_CALLS = 1000  # for a longer example's other branches; a loop over time soon needs more


@dataclass(frozen=True)
class Guard:
    """A condition on the length that held while tracing."""

    condition: Any
    line: str
    filename: str = ""


@dataclass(frozen=True)
class Capture:
    exported: ExportedProgram
    original: Callable[..., Any]
    example: Example
    name: str
    callers: Mapping[Any, Sequence[traceback.FrameSummary]] = field(default_factory=dict)
    calls: int = 0  # of torch functions, while tracing

    @cached_property
    def user_inputs(self) -> list[torch.fx.Node]:
        specs = self.exported.graph_signature.input_specs
        nodes = self.exported.graph.find_nodes(op="placeholder")
        return [
            n for n, spec in zip(nodes, specs, strict=True) if spec.kind is InputKind.USER_INPUT
        ]

    @cached_property
    def weights(self) -> dict[str, tuple[str, Any]]:
        """Every other placeholder's name in the model and its value, by its name in the graph."""
        stored = {**self.exported.state_dict, **self.exported.constants}
        specs = self.exported.graph_signature.input_specs
        return {s.arg.name: (s.target, stored[s.target]) for s in specs if s.target is not None}

    @cached_property
    def time_sizes(self) -> list[Any]:
        pairs = zip(self.user_inputs, self.example.time_axes, strict=True)
        return [node.meta["val"].shape[axis] for node, axis in pairs if axis is not None]

    @cached_property
    def symbols(self) -> dict[Any, Size]:
        """What each of the trace's symbols stands for."""
        found: dict[Any, Size] = {}
        for node, x in zip(self.user_inputs, self.example.tensors, strict=True):
            for size, actual in zip(node.meta["val"].shape, x.shape, strict=True):
                if isinstance(size, torch.SymInt) and expression(size).is_Symbol:
                    found[expression(size)] = actual
        for size, rate in zip(self.time_sizes, self.example.rates, strict=True):
            for symbol in expression(size).free_symbols if isinstance(size, torch.SymInt) else ():
                offset, term = expression(size).as_coeff_Add()
                factor, rest = term.as_coeff_Mul()
                if rest == symbol:
                    found[symbol] = (TIME * rate - int(offset)) // int(factor)
        return found

    @cached_property
    def guards(self) -> list[Guard]:
        guards = [
            Guard(g.expr, *users_place(self.callers.get(g.expr) or [place_of_guard(g)]))
            for g in guards_of_tensor(self.user_inputs[0].meta["val"]) or ()
        ]
        for symbol, bounds in self.exported.range_constraints.items():
            guards.append(
                Guard(
                    symbol >= max(int(bounds.lower), 2) if bounds.lower.is_Integer else symbol >= 2,
                    "",
                )
            )
            if bounds.upper.is_Integer:
                guards.append(Guard(symbol <= bounds.upper, ""))
        return guards

    def broken(self, guard: Guard, totals: np.ndarray) -> np.ndarray:
        """Those of `totals` for which a guard does not hold, as far as can be told."""
        try:
            return np.asarray(
                totals[~on_arrays(guard.condition, self.symbols, totals).astype(bool)]
            )
        except KeyError:
            return totals[:0]

    @property
    def frozen(self) -> bool:
        return any(isinstance(size, int) or expression(size).is_number for size in self.time_sizes)

    def excludes(self, total: int) -> bool:
        """Whether the trace rules out every length from `total` to twice that."""
        nearby = np.arange(total, 2 * total)
        return self.frozen or any(len(self.broken(g, nearby)) == total for g in self.guards)

    @property
    def changes_state(self) -> bool:
        return bool(self.exported.graph_signature.buffers_to_mutate)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torch.export warns, logs and prints partial graphs; our errors say what matters."""
    logger = logging.getLogger("torch")
    before = logger.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def rehearsal(model: Any) -> Iterator[None]:
    """For running the user's model on inputs of our choosing: what it stores is put back."""
    own = [vars(module) for module in model.modules()]
    containers = [*own, *(v for each in own for v in each.values() if isinstance(v, list | dict))]
    saved = [(container, copy.copy(container)) for container in containers]
    try:
        # oneDNN crashes the process on some very short inputs.
        with quietly(), torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None):
            yield
    finally:
        for container, before in saved:
            if _contents(container) != _contents(before):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(before)


def _contents(container: Any) -> list[int]:
    return list(
        map(id, [*container, *container.values()] if isinstance(container, dict) else container)
    )


def _functional(exported: ExportedProgram) -> ExportedProgram:
    """Without in-place ops, whose effect on views the graph does not show."""
    schemas = (schema(node.target) for node in exported.graph.nodes)
    if any(found is not None and found.is_mutable for found in schemas):
        exported = exported.run_decompositions({})
    return exported


def _trace_once(
    model: torch.nn.Module, example: Example, files: set[str], most_calls: float
) -> Capture:
    shapes: Any = torch.export.ShapesCollection()
    inputs = tuple(x.clone() for x in example.tensors)
    for x, axis in zip(inputs, example.time_axes, strict=True):
        if axis is not None:
            shapes[x] = {axis: Dim.AUTO}  # lets a frozen trace finish, so that its cause is known
    try:
        with rehearsal(model):
            with (
                Watch(is_users, most_calls) as watch,
                Substitutes(),
                masks_taken_as_given(model),
                following_scalars(model) as callers,
                symbolic_builtins(model, files),
            ):
                exported = torch.export.export(model, inputs, dynamic_shapes=shapes, strict=False)
            traced = Capture(exported, model, example, type(model).__name__, watch.places | callers)
            functional = Capture(
                _functional(exported), model, example, traced.name, {}, watch.calls
            )
    except LoopOverTime as loop:
        if loop.place.filename not in files:  # it may have one round, given a symbolic `range`
            return _trace_once(model, example, files | {loop.place.filename}, most_calls)
        raise frozen_length(
            type(model).__name__, users_place([loop.place])[0], LENGTH_FIX
        ) from None
    except Exception as cause:  # user code can raise anything
        raise failure(model, cause) from cause
    vars(functional)["guards"] = traced.guards
    return functional


def _trace(model: torch.nn.Module, example: Example, most_calls: float = math.inf) -> Capture:
    """Tries again, for as long as a builtin in yet another file pins the length."""
    files: set[str] = set()
    traced = _trace_once(model, example, files, most_calls)
    while more := {g.filename for g in traced.guards if PINNING_CALL.search(g.line)} - files:
        files |= more
        try:
            traced = _trace_once(model, example, files, most_calls)
        except CaptureError:
            break
    return traced


def _from_module(model: torch.nn.Module, example: Example) -> Capture:
    first = _trace(model, example)
    # Export treats a size of 1 as a constant, so a short example can freeze a sound model.
    for factor in _LONGER_EXAMPLES:
        total = example.total * factor
        if not first.excludes(total):
            break
        with contextlib.suppress(CaptureError):
            longer = _trace(model, example.resized(total), 2 * first.calls + _SPARE_CALLS)
            if not longer.excludes(2 * total):
                return longer
    return first


def capture(model: torch.nn.Module | ExportedProgram, example: Example) -> Capture:
    if isinstance(model, torch.nn.Module):
        traced, fix = _from_module(model, example), LENGTH_FIX
    else:
        with quietly():
            traced = Capture(_functional(model), model.module(), example, "the exported program")
        fix = "Export it with `Dim.DYNAMIC` on time, or pass the module itself"
        _check_matches(traced)
    if traced.frozen:
        lines = [g.line for g in traced.guards if g.line and g.condition.is_Equality]
        raise frozen_length(traced.name, lines[-1] if lines else "", fix)
    return traced


def _check_matches(traced: Capture) -> None:
    values = [node.meta["val"] for node in traced.user_inputs]
    expected = [
        tuple(n if isinstance(n, int) else None for n in getattr(x, "shape", ())) for x in values
    ]
    given = [tuple(x.shape) for x in traced.example.tensors]
    if [len(shape) for shape in expected] != [len(shape) for shape in given] or any(
        size not in (None, actual)
        for shapes in zip(expected, given, strict=True)
        for size, actual in zip(*shapes, strict=True)
    ):
        raise BadInput(f"the exported program takes inputs of shapes {expected}, got {given}")
