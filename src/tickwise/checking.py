"""`check`: streams a model against itself."""

import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.api import compile
from tickwise.errors import BadInput
from tickwise.importers.example import Example
from tickwise.ir.model import leaves
from tickwise.runtime.program import Program

TOLERANCE = 1e-4
_TRIALS = 8


@dataclass(frozen=True)
class Report:
    """`max_error` is relative to the largest offline value, and infinite if a shape differs."""

    max_error: float
    lengths: tuple[int, ...]  # in input frames, one for each trial
    failures: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        summary = (
            f"{len(self.lengths)} streams of {min(self.lengths)} to {max(self.lengths)} frames, "
            f"largest error {self.max_error:.1e}"
        )
        return "\n".join(
            [f"{'ok' if self.ok else 'FAILED'}: {summary}", *(f"  {f}" for f in self.failures)]
        )


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """NaN and infinity must be in the same places."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = found.astype(float), expected.astype(float)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = float(np.abs(found[finite] - expected[finite]).max(initial=0))
    error = difference and difference / (float(np.abs(expected[finite]).max()) or 1.0)
    return math.inf if math.isnan(error) else error


def _offline(
    model: Any, example: Any, options: dict[str, Any]
) -> tuple[Example, Callable[[Sequence[Any]], list[Any]]]:
    """The example as the model takes it, and the model's own outputs for any such inputs."""
    if isinstance(model, str | os.PathLike):
        from tickwise.importers.onnx.oracle import offline

        return offline(model, example, options)
    import torch

    from tickwise.importers.torch.example import Example as TorchExample
    from tickwise.importers.torch.rehearsal import rehearsal

    module = model if isinstance(model, torch.nn.Module) else model.module()

    def run(inputs: Sequence[Any]) -> list[Any]:
        with torch.no_grad(), rehearsal(module):
            return leaves(module(*(x.clone() for x in inputs)))

    return TorchExample.of(model, example, options.get("time_dim", -1)), run


def _as_array(y: Any) -> np.ndarray:
    return y if isinstance(y, np.ndarray) else np.asarray(y.numpy(force=True))


def check(model: Any, example: Any, **options: Any) -> Report:
    """Compile with these options, and compare streams of random lengths and chunks with the model.

    An ONNX file is run by ONNX Runtime.

    >>> tw.check(torch.nn.Conv1d(2, 2, 3, stride=2), torch.randn(1, 2, 20)).ok
    True
    """
    program = compile(model, example, **options)
    return compare(program, *_offline(model, example, options))


def compare(
    program: Program, inputs: Example, offline: Callable[[Sequence[Any]], list[Any]]
) -> Report:
    """`offline` gives the list of right outputs for inputs like the example."""
    choices = random.Random(0)
    errors, lengths, failures, rejection = [0.0], [], [], ""
    for trial in _trials(program, inputs, choices):
        try:
            expected = offline(trial.tensors)
        except Exception as cause:  # the model does not accept this length
            rejection = rejection or str(cause).strip().partition("\n")[0]
            continue
        lengths.append(trial.total * inputs.rates[0])
        try:
            found = _streamed(program, trial, choices)
        except BadInput as refusal:
            failures.append(str(refusal))
            continue
        errors.append(
            max(relative_error(a, _as_array(b)) for a, b in zip(found, expected, strict=True))
        )
        if errors[-1] > TOLERANCE:
            failures.append(f"{lengths[-1]} frames: off by {errors[-1]:.1e} of the largest value")
        if len(lengths) == _TRIALS:
            break
    if not lengths:
        raise BadInput(
            "the model accepted no input to check with; try a longer example or max_length"
            + f" (it said: {rejection})" * bool(rejection)
        )
    return Report(max(errors), tuple(lengths), tuple(failures))


def _trials(program: Program, example: Example, choices: random.Random) -> Iterator[Example]:
    """The example itself, then other lengths, some beyond the receptive field."""
    interface = program._interface
    tick, limit = interface.machine.timing.tick, interface.model.limit
    reach = max(program.receptive_field or 0, program.lookahead) // example.rates[0]
    longest = min(max(2 * example.total, reach + 8 * tick), limit.total if limit else 1 << 62)
    if example.total <= longest:
        yield example
    for seed in range(1, 20 * _TRIALS):
        total = longest if seed == 1 else choices.randint(1, longest)
        if seed % 2 == 0:  # for models that take only some lengths
            total += (example.total - total) % tick
        if total <= longest and all(need.holds(total) for need in interface.model.requirements):
            yield example.resized(total, seed)


def _streamed(program: Program, trial: Example, choices: random.Random) -> Sequence[np.ndarray]:
    pairs = list(zip(trial.tensors, trial.time_axes, strict=True))
    stream = program.stream(*(x for x, axis in pairs if axis is None))
    streamed = [(x, axis, x.shape[axis] // trial.total) for x, axis in pairs if axis is not None]
    parts, done = [], 0
    while done < trial.total:
        size = choices.choice(
            [0, 1, choices.randint(1, 8), choices.randint(1, trial.total // 4 + 1)]
        )
        size = min(size, trial.total - done)
        chunks = [
            x[(slice(None),) * axis + (slice(done * rate, (done + size) * rate),)]
            for x, axis, rate in streamed
        ]
        parts.append(leaves(stream.push(*chunks)))
        done += size
    parts.append(leaves(stream.flush()))
    outputs = zip(program._interface.model.outputs, zip(*parts, strict=True), strict=True)
    return [np.concatenate([_as_array(y) for y in ys], port.time_axis) for port, ys in outputs]
