"""`check`: streams a model against itself."""

import contextlib
import itertools
import math
import numbers
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tickwise import pipeline
from tickwise.api import compile
from tickwise.errors import BadInput
from tickwise.importers.example import Example
from tickwise.importers.oracle import InFloat64, Offline
from tickwise.ir.model import Model, leaves
from tickwise.ir.storage import FLOAT32, Storage
from tickwise.ops.primitives.products import Attend
from tickwise.runtime.build import frame_count, weight_format
from tickwise.runtime.program import Program

TOLERANCE = 1e-4
_MULTIPLE = 5  # of an unstable model's own distance from float64, which a stream may have
_NEIGHBOURS = 6  # inputs on which that distance is measured again, before a stream fails
_MOST_LUCK = 200  # how much closer than usual the model can be by chance
_LEVELS = {"louder": 30.0, "quieter": 1e-3, "silent": 0.0}
_RANDOM_LENGTHS = 3
_AMPLIFIER_FRAMES = 16384
_ATTEMPTS = 20  # at a length that the model accepts
_MOST_ELEMENTS = 1 << 24  # of an input, or of attention scores, that nobody asked for


@dataclass(frozen=True)
class Report:
    """`max_error` is relative to the largest offline value, and infinite if a shape differs."""

    max_error: float
    lengths: tuple[int, ...]  # in input frames, one for each trial
    failures: tuple[str, ...]
    warnings: list[str] = field(default_factory=list, hash=False)  # why `ok` may say little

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
        notes = [*self.failures, *(f"warning: {warning}" for warning in self.warnings)]
        return "\n  ".join([f"{'ok' if self.ok else 'FAILED'}: {summary}", *notes])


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


def check(
    model: Any,
    example: Any = None,
    *,
    frames: int | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> Report:
    """Compile with these options, and compare streams of many lengths and levels with the model.

    An ONNX file is run by ONNX Runtime. A `.nam` file has no offline model at hand, so one whole
    pass of the program stands in.

    Args:
        frames: also stream one input of this many frames.
        tolerance: the largest error that passes, relative to the largest value. It is 1e-4 by
            default, or 2e-3, 2e-2 and 5e-2 for weights rounded to float16, bfloat16 and int8,
            and for a model that itself computes in these.

    >>> report = tw.check(torch.nn.Conv1d(2, 2, 3, stride=2), torch.randn(1, 2, 20), frames=5000)
    >>> report.ok, report.warnings
    (True, [])
    """
    frames = frame_count("frames", frames)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise BadInput(f"tolerance: expected a number that is not negative, got {tolerance!r}")
    program = compile(model, example, **options)
    if pipeline.is_amplifier(model):
        (port,) = program._interface.model.inputs
        signal = np.random.default_rng(0).uniform(-1, 1, port.shape(_AMPLIFIER_FRAMES))
        return compare(
            program,
            Example.along([signal.astype(port.dtype)], -1),
            lambda inputs: [program(*inputs)],
            frames=frames,
            tolerance=tolerance,
        )
    if isinstance(model, str | os.PathLike):
        from tickwise.importers.onnx.oracle import offline
    else:
        from tickwise.importers.torch.oracle import offline  # type: ignore[assignment]
    draws_noise = program._interface.model.draws_noise
    inputs, run, in_float64, precision = offline(model, example, options, draws_noise)
    if tolerance is None and (storage := weight_format(options.get("weights", "exact"))):
        tolerance = max(storage.tolerance, precision.tolerance)
    return compare(program, inputs, run, in_float64, precision, frames=frames, tolerance=tolerance)


def compare(
    program: Program,
    inputs: Example,
    offline: Offline,
    in_float64: InFloat64 = lambda *_: None,
    precision: Storage = FLOAT32,
    *,
    frames: int | None = None,
    tolerance: float | None = None,
) -> Report:
    """`offline` gives the list of right outputs for inputs like the example, to `precision`.

    Its noise must be frozen.
    """
    draws_noise, program = program._interface.model.draws_noise, program._with_frozen_noise
    trials = _Trials(program, inputs, offline)
    judge = _Judge(
        program._interface.model,
        offline,
        in_float64,
        precision,
        precision.tolerance if tolerance is None else float(tolerance),
    )
    choices, lengths = random.Random(1), []
    for trial in trials.each(frames):
        lengths.append(trial.frames)
        try:
            found = _streamed(program, trial.inputs, choices)
        except BadInput as refusal:
            judge.failures.append(str(refusal))
        else:
            judge.weigh(trial, found)
    if not lengths:
        raise BadInput(
            "the model accepted no input to check with; try a longer example or max_length"
            + trials.rejection
        )
    warnings = [*judge.warnings(), *trials.warnings]
    if draws_noise:
        warnings.append("the model draws noise, so both sides were given a constant in its place")
    return Report(judge.max_error, tuple(lengths), tuple(judge.failures), warnings)


@dataclass(frozen=True)
class _Trial:
    inputs: Example
    expected: list[np.ndarray]
    level: str  # a key of `_LEVELS`, or "" for the example's
    probes_stability: bool  # whether to run it in float64 even if the stream is right

    @property
    def frames(self) -> int:
        return self.inputs.total * self.inputs.rates[0]

    def __str__(self) -> str:
        return f"{self.frames} frames" + f" of {self.level} input" * bool(self.level)


class _Trials:
    """Makes up inputs that the offline model accepts."""

    def __init__(self, program: Program, example: Example, offline: Offline) -> None:
        self._example, self._offline = example, offline
        self._model, self._rate = program._interface.model, example.rates[0]
        self._tick = program._interface.machine.timing.tick
        self._most = self._model.limit.total if self._model.limit else 1 << 62
        reach = max(program.receptive_field or 0, program.lookahead) // self._rate
        self._longest = min(max(2 * example.total, reach + 8 * self._tick), self._most)
        self._choices, self._seeds = random.Random(0), itertools.count(1)
        self.rejection = ""
        self.warnings: list[str] = []

    def each(self, frames: int | None) -> Iterator[_Trial]:
        example, longest = self._example, self._longest
        if frames is not None:  # first, so that a refusal comes at once
            yield self._as_long_as(frames)
        if example.total <= self._most:
            yield from self._accepted(example, "", True)
        yield from self._first([longest, *self._random(longest // 2 + 1)], probes_stability=True)
        for _ in range(_RANDOM_LENGTHS):
            yield from self._first(self._random(1))
        for level in _LEVELS:
            yield from self._first(self._random(longest // 2 + 1), level)
        for total in sorted(set(self._model.turning_points)):
            if total <= min(self._most, self._affordable()):
                yield from self._first(self._from(total))
            elif total <= self._most:
                self.warnings.append(
                    f"the model may change its ways at {total * self._rate} frames, which is too "
                    "long to try unasked; pass that number as `frames`"
                )

    def _as_long_as(self, frames: int) -> _Trial:
        total = -(-frames // self._rate)
        if self._model.limit and total > self._most:
            raise BadInput(
                f"frames: a stream can take {self._most * self._rate} frames, not {frames}: "
                f"{self._model.limit.cause}"
            )
        for trial in self._first(self._from(total), probes_stability=True):
            return trial
        raise BadInput(f"frames: the model takes no input of about {frames} frames{self.rejection}")

    def _affordable(self) -> int:
        """The largest T that is safe to run offline."""
        streamed = (port for port in self._model.inputs if port.time_axis is not None)
        pairs = zip(streamed, self._example.rates, strict=True)
        most = _MOST_ELEMENTS // sum(math.prod(port.frame) * rate for port, rate in pairs)
        if any(isinstance(node.op, Attend) for node in self._model.graph.walk()):
            most = min(most, 2 * math.isqrt(_MOST_ELEMENTS) * self._tick)
        return max(most, self._longest)

    def _in_phase(self, total: int) -> int:
        """For models that take only some lengths: the next that the strides see as the example."""
        return total + (self._example.total - total) % self._tick

    def _from(self, total: int) -> list[int]:
        return [total, self._in_phase(total), *range(total + 1, total + _ATTEMPTS)]

    def _random(self, least: int) -> Iterator[int]:
        for attempt in range(_ATTEMPTS):
            total = self._choices.randint(least, self._longest)
            yield self._in_phase(total) if attempt % 2 else total
        yield self._example.total

    def _first(
        self, totals: Iterable[int], level: str = "", probes_stability: bool = False
    ) -> Iterator[_Trial]:
        """A trial at the first of these lengths that works, if any does."""
        needs = self._model.requirements
        for total in totals:
            if 0 < total <= self._most and all(need.holds(total) for need in needs):
                inputs = self._example.resized(total, next(self._seeds))
                inputs = _scaled(inputs, self._model, _LEVELS[level]) if level else inputs
                for trial in self._accepted(inputs, level, probes_stability):
                    yield trial
                    return

    def _accepted(self, inputs: Example, level: str, probes_stability: bool) -> Iterator[_Trial]:
        try:
            expected = self._offline(inputs.tensors)
        except Exception as cause:  # the model does not accept this input
            said = str(cause).strip().partition("\n")[0]
            self.rejection = self.rejection or f" (it said: {said})"
        else:
            yield _Trial(inputs, [*map(_as_array, expected)], level, probes_stability)


class _Judge:
    """Holds streams to the law, and notes what makes a pass say little."""

    def __init__(
        self,
        model: Model,
        offline: Offline,
        in_float64: InFloat64,
        precision: Storage,
        tolerance: float,
    ) -> None:
        self._model, self._ports = model, model.outputs
        self._offline, self._in_float64, self._tolerance = offline, in_float64, tolerance
        self._precision, self._rounding = precision, precision.tolerance
        # A stream computes in float32, so it has to be better than a coarser model.
        self._multiple = _MULTIPLE if precision is FLOAT32 else 1
        self.max_error = 0.0
        self.failures: list[str] = []
        self._peaks = [0.0] * len(self._ports)  # at the example's level
        self._seen: list[set[str]] = [set() for _ in self._ports]
        self._instabilities: list[tuple[float, str]] = []

    def weigh(self, trial: _Trial, found: Sequence[np.ndarray]) -> None:
        outputs = enumerate(zip(found, trial.expected, strict=True))
        errors = [self._error(trial, index, *pair) for index, pair in outputs]
        self.max_error = max(self.max_error, *errors)
        if trial.probes_stability or max(errors) > self._rounding:
            would_fail = max(errors) > max(self._rounding, self._tolerance) and not self.failures
            for index, exact in self._exact(trial.inputs, trial.expected, would_fail):
                if self._is_excused(trial, index, errors[index], found[index], exact):
                    errors[index] = 0
        if max(errors) > self._tolerance:
            self.failures.append(f"{trial}: off by {max(errors):.1e} of the largest value")

    def _exact(
        self, inputs: Example, like: Sequence[np.ndarray], at_any_cost: bool
    ) -> list[tuple[int, np.ndarray]]:
        """The numbered outputs in float64, if the model runs that way."""
        exact = [*map(_as_array, self._in_float64(inputs.tensors, at_any_cost) or ())]
        return [*enumerate(exact)] if [y.shape for y in exact] == [y.shape for y in like] else []

    def _error(self, trial: _Trial, index: int, found: np.ndarray, expected: np.ndarray) -> float:
        self._seen[index] |= _kinds_in(expected, self._ports[index].time_axis or 0)
        peak = _peak(expected)
        if not trial.level:
            self._peaks[index] = max(self._peaks[index], peak)
            return relative_error(found, expected)
        error = _distance(found, expected)
        if trial.level == "silent" and peak < self._rounding * self._peaks[index]:
            return error * (peak or 1.0) / self._peaks[index]  # the output is only rounding
        return error

    def _is_excused(
        self, trial: _Trial, index: int, error: float, found: np.ndarray, exact: np.ndarray
    ) -> bool:
        """The law's exception, for a model that float32 itself cannot compute."""
        expected = trial.expected[index]
        if found.shape != expected.shape:
            return False
        sound = np.isfinite(expected) == np.isfinite(exact)  # elsewhere, there is no right answer
        own, ours = (_distance(y[sound], exact[sound]) for y in (expected, found))
        if not sound.all():
            note = f"on {trial}, only one of the two gives NaN or infinity in some places"
            self._instabilities.append((math.inf, note))
            return ours <= max(self._multiple * own, self._tolerance)
        is_excused = False
        if error > self._rounding:  # a smaller one is plain rounding, which `tolerance` may forbid
            if self._multiple * own < ours <= _MOST_LUCK * own:
                own = max([own, *self._distances_nearby(trial, index)])
            is_excused = ours <= self._multiple * own
        if own > self._rounding or is_excused:
            note = (
                f"on {trial}, they differ by {own:.1e} of the largest value, "
                f"and the stream is {ours:.1e} from float64"
            )
            self._instabilities.append((own, note))
        return is_excused

    def _distances_nearby(self, trial: _Trial, index: int) -> Iterator[float]:
        """Where one rounding decides the error, the offline model may just have been lucky.
        Inputs that differ in their last bits show how far from float64 it usually is."""
        for step in range(1, _NEIGHBOURS + 1):
            nudge = step * 2.0**-22
            offset = nudge * bool(trial.level)  # or a faint input would vanish in the first bias
            inputs = _scaled(trial.inputs, self._model, 1 + nudge, offset)
            exact = dict(self._exact(inputs, trial.expected, not self.failures))
            if exact:
                with contextlib.suppress(Exception):  # the model may reject them
                    found = _as_array(self._offline(inputs.tensors)[index])
                    yield from filter(math.isfinite, [_distance(found, exact[index])])

    def warnings(self) -> Iterator[str]:
        for port, seen in zip(self._ports, self._seen, strict=True):
            if "signal" not in seen:
                held = "only " + " and ".join(sorted(seen)) if seen else "no frames"
                yield (
                    f"the result `{port.name}` held {held}, so the comparison says little; "
                    "use a realistic example, fixed inputs included"
                )
        if self._instabilities:
            yield (
                f"the offline model is itself unstable in {self._precision}, against float64: "
                + max(self._instabilities)[1]
            )


def _scaled(inputs: Example, model: Model, factor: float, offset: float = 0.0) -> Example:
    """Changes each streamed float input. Even an offset of 0 clears negative zeros."""
    tensors = (
        x * factor + offset if port.time_axis is not None and port.dtype.kind == "f" else x
        for x, port in zip(inputs.tensors, model.inputs, strict=True)
    )
    return replace(inputs, tensors=tuple(tensors))


def _as_array(y: Any) -> np.ndarray:
    if isinstance(y, np.ndarray):
        return y
    return np.asarray((y.float() if str(y.dtype) == "torch.bfloat16" else y).numpy(force=True))


def _finite_or_nan(y: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(y), y, math.nan)


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Outside a model's range, the order of a sum decides between infinity and NaN."""
    return relative_error(_finite_or_nan(found), _finite_or_nan(expected))


def _peak(y: np.ndarray) -> float:
    return float(np.abs(y[np.isfinite(y)].astype(float)).max(initial=0))


def _kinds_in(y: np.ndarray, time_axis: int) -> set[str]:
    """A signal is something finite that changes over time."""
    if not y.size:
        return set()
    y = _finite_or_nan(y)
    changes = np.fmax.reduce(y, time_axis) > np.fmin.reduce(y, time_axis)
    kinds = {"NaN or infinity": np.isnan(y), "constants": ~np.isnan(y), "signal": changes}
    return {kind for kind, places in kinds.items() if places.any()}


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
