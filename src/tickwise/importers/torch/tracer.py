"""Traces a module with torch.export, as often as it takes to get one trace that holds."""

import contextlib
import dataclasses
import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from tickwise.errors import Error, refuse
from tickwise.importers.torch import blame
from tickwise.importers.torch.answers import Answers, TooManyQuestions, is_own_raise
from tickwise.importers.torch.capture import Capture, flat_and_functional
from tickwise.importers.torch.conditions import Guard, deciding, inside
from tickwise.importers.torch.example import Example
from tickwise.importers.torch.loops.operators import as_loops
from tickwise.importers.torch.loops.rolling import rolled
from tickwise.importers.torch.loops.tracing import LoopTrace
from tickwise.importers.torch.pinning import MOST_ROUNDS, Builtins, shadowing
from tickwise.importers.torch.rehearsal import tracelessly
from tickwise.importers.torch.rounds import rounds_are_alike
from tickwise.importers.torch.sameness import compute_the_same
from tickwise.importers.torch.scalars import following_scalars
from tickwise.importers.torch.substitutes import Substitutes, masks_taken_as_given
from tickwise.importers.torch.watching import Pinned, Watch
from tickwise.ir import TIME
from tickwise.torch_private import choosing_lines, without_solving_guards


class Failed(Exception):
    """The model could not be traced, and likewise cannot be wherever these guards hold."""

    def __init__(self, error: Error, guards: Sequence[Guard], pin: Pinned | None) -> None:
        self.error, self.guards, self.pin = error, guards, pin


class Tracer:
    def __init__(
        self, model: torch.nn.Module, state: Container[str] = (), rolls_blocks: bool = False
    ) -> None:
        """`state` names the buffers that a stream carries from call to call."""
        self._rolls_blocks, self.has_block_loop = rolls_blocks, False
        self.model, self.name, self._state = model, type(model).__name__, state
        self._namespaces: dict[int, dict[str, Any]] = {}  # in which builtins keep sizes symbolic
        self._forced: dict[Any, bool] = {}

    def trace(self, example: Example, most_calls: float = math.inf, rounds: int = 1) -> Capture:
        """Raises `Failed`. Every path that a tensor's value could choose must compute the same."""
        while True:
            known = len(self._forced)
            paths = self._paths(example, most_calls, rounds)
            if len(self._forced) == known:
                break
        first = paths[0][0]
        for other, answers in paths:
            if other is None or (first is not other and not _same(first, other)):
                layer = blame.innermost_layer(self.model, answers.deciding.callers)
                error = blame.decides_on_values(layer, blame.users_line(answers.deciding.stack))
                raise Failed(error, [Guard.only(example.total)], None)
        assert first is not None
        return dataclasses.replace(first, seen=[g for x, _ in paths if x for g in x.seen])

    def _paths(
        self, example: Example, most_calls: float, rounds: int
    ) -> list[tuple[Capture | None, Answers]]:
        """A trace for each way to answer. It stops early on learning that an answer is forced."""
        scripts: list[tuple[bool, ...]] = [()]
        paths: list[tuple[Capture | None, Answers]] = []
        known = len(self._forced)
        for script in scripts:
            answers = Answers(script, self._forced)
            try:
                paths.append((self._keeping_symbols(example, answers, most_calls, rounds), answers))
            except Failed as failure:
                if len(self._forced) > known:  # within a loop
                    break
                if answers.is_exhausted:
                    paths.append((None, answers))
                elif answers.asked and is_own_raise(failure.error.__cause__):
                    self._forced[answers.asked[-1]] = not answers.given[-1]
                    break
                else:
                    raise
            given = answers.given
            scripts += [(*given[:at], True) for at in range(len(script), len(given))]
        return paths

    def _keeping_symbols(
        self, example: Example, answers: Answers, most_calls: float, rounds: int
    ) -> Capture:
        """Tries again, for as long as the length is pinned in yet another file."""
        while True:
            try:
                return self._once(example, answers, most_calls, rounds)
            except Failed as failure:
                names = failure.pin.namespace if failure.pin else None
                if names is None or id(names) in self._namespaces:
                    raise
                self._namespaces[id(names)] = names
                answers.given.clear()
                answers.asked.clear()

    def _once(self, example: Example, answers: Answers, most_calls: float, rounds: int) -> Capture:
        model = self.model
        shapes: Any = torch.export.ShapesCollection()
        inputs = tuple(x.clone() for x in example.tensors)
        for x, axis in zip(inputs, example.time_axes, strict=True):
            if axis is not None:
                shapes[x] = {axis: Dim.AUTO}  # lets a frozen trace finish, to show its cause
        with tracelessly(model) as caches:
            caches.remember(model.modules(), blame.is_users)
            caches.remember({type(module) for module in model.modules()}, blame.is_users)
            caches.remember(self._namespaces.values(), blame.is_users)  # before they are shadowed
            watch = Watch(answers, caches, most_calls, self._namespaces)
            loops = LoopTrace(model, watch, inputs[0].device, self._forced)
            builtins = Builtins(watch, loops, 0 if self._rolls_blocks else rounds)
            try:
                with contextlib.ExitStack() as stack:
                    for context in (
                        model.register_forward_pre_hook(lambda _, xs: watch.start(xs, inputs)),
                        watch.seeing_branches(),
                        watch.seeing_seeds(),
                        watch,
                        Substitutes(),
                        masks_taken_as_given(model),
                        loops.during_the_call(),
                        as_loops(loops),
                        following_scalars(model, answers, self._state, loops),
                        shadowing(self._namespaces.values(), builtins.stand_ins()),
                        without_solving_guards(),
                        choosing_lines(blame.own_line),
                    ):
                        stack.enter_context(context)
                    exported = torch.export.export(
                        model, inputs, dynamic_shapes=shapes, strict=False
                    )
                if blocker := loops.obstacle(has_failed=False):
                    raise loops.stop(blocker)
                if watch.pinned or answers.is_exhausted:
                    raise watch.pinned or TooManyQuestions
                seen = _guards(watch, example)
                exported = flat_and_functional(exported)
                if loops.has_loops:
                    rolled(exported)
            except Exception as cause:  # user code can raise anything
                error: Error
                if watch.pinned:
                    error = blame.frozen_length(self.name, blame.users_line(watch.pinned.place))
                elif blocker := loops.obstacle(has_failed=True):
                    error = refuse([blocker])
                else:
                    error = blame.failure(model, cause)
                    error.__cause__ = cause
                    if loops.latest and is_own_raise(cause):
                        self._forced[loops.latest[0]] = not loops.latest[1]
                raise Failed(error, _guards(watch, example), watch.pinned) from None
            finally:
                self.has_block_loop |= bool(builtins.rounds)
        repeats = set(builtins.rounds.values()) == {MOST_ROUNDS} and rounds_are_alike(
            model,
            example.resized(3 * example.total).tensors,
            self._namespaces.values(),
            builtins.rounds,
        )
        facts = watch.calls, watch.path, repeats, watch.sets_the_seed
        return Capture(exported, model, example, self.name, seen, *facts)


def _same(first: Any, other: Capture) -> bool:
    guards = [*first.guards, *other.guards]
    totals = deciding(guards, first.example.total)
    return compute_the_same(first, other, totals[inside(guards, totals)])


def _guards(watch: Watch, example: Example) -> list[Guard]:
    symbols = {s: TIME * (size // example.total) for s, size in watch.sizes.items() if s.is_Symbol}
    branches = dict.fromkeys(watch.branches)
    others = (guard.expr for guard in watch.guards if guard.expr not in branches)
    guards = [
        Guard(each, symbols, blame.users_line(watch.places.get(each, ())), each in branches)
        for each in (*branches, *dict.fromkeys(others))
        if each.free_symbols and each.free_symbols <= symbols.keys()
    ]
    own = np.array([example.total])
    if len(symbols) and all(guard.holds(own)[0] for guard in guards):
        return guards
    return [*guards, Guard.only(example.total)]
