"""Runs a model at its own sample rate inside a host that has another, sample for sample."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tickwise.errors import BadInput
from tickwise.ir import FLOAT
from tickwise.runtime.interface import Interface
from tickwise.runtime.pacing import Paced

# A Kaiser window. Its stop band, 93 dB down or more, begins at half the lower rate.
_REACH = 43  # samples of the lower rate, to each side
_BETA = 9.5
_CUTOFF = 0.928  # of half the lower rate
_LEAST_PERIOD, _MOST_PERIOD = 128, 1280  # samples after which the two clocks meet again


def periods_for(
    interface: Interface, host_rate: float, model_rate: float | None
) -> tuple[int, int]:
    """A number of the host's samples, and as long a run of the model's."""
    machine = interface.machine
    if model_rate is None:
        raise BadInput("host_rate: the model's own rate is unknown; compile it with `sample_rate`")
    if not (interface.is_plain and machine.outputs[0].rows == machine.inputs[0].rows):
        raise BadInput(
            "host_rate: it needs one float32 input and one such output at the same rate; "
            "resample the signal yourself"
        )
    ratio = Fraction(host_rate) / Fraction(model_rate)
    longer = max(ratio.numerator, ratio.denominator)
    if longer > _MOST_PERIOD or not Fraction(1, 24) <= ratio <= 24:
        raise BadInput(
            f"host_rate: {host_rate:g} Hz and the model's {model_rate:g} Hz are in no ratio of "
            "small numbers; use a usual rate, such as 44100"
        )
    scale = -(-_LEAST_PERIOD // longer)
    return ratio.numerator * scale, ratio.denominator * scale


class _Resampler:
    """Gives `gives` samples for each `takes`. None needs input from after its own moment."""

    def __init__(self, takes: int, gives: int, delay: float, channels: int) -> None:
        self._takes, self._gives = takes, gives
        scale = min(1, gives / takes)
        self._past = math.ceil(delay + _REACH / scale)
        moments = np.arange(2 * gives + 1)[:, None] * takes / gives
        distance = (moments - delay - np.arange(-self._past, 2 * takes + 1)) * scale
        window = np.i0(_BETA * np.sqrt(np.maximum(0, 1 - (distance / _REACH) ** 2))) / np.i0(_BETA)
        taps = scale * _CUTOFF * np.sinc(_CUTOFF * distance) * window * (abs(distance) < _REACH)
        self._taps = taps.astype(FLOAT)[:, None]  # a row for each result of two periods
        self.samples = np.full((channels, taps.shape[1]), 0, FLOAT)
        self._spare = self.samples.copy()
        self.counts = np.zeros(2, np.int64)  # taken and given since the period began
        self._counts = self.counts.data

    def convert(self, source: np.ndarray, result: np.ndarray) -> None:
        """Both are (time, channels), and at most one period long."""
        counts, samples, past = self._counts, self.samples, self._past
        taken, given = counts[0] + len(source), counts[1] + len(result)
        samples[:, past + counts[0] : past + taken] = source.T
        read = slice(counts[1] * self._takes // self._gives, past + taken)
        np.vecdot(self._taps[counts[1] : given, :, read], samples[:, read], out=result)
        if taken >= self._takes and given >= self._gives:
            taken, given = taken - self._takes, given - self._gives
            kept = self._spare[:, : past + taken]
            kept[...] = samples[:, self._takes : self._takes + past + taken]
            samples[:, : past + taken] = kept
        counts[0], counts[1] = taken, given


class AtHostRate:
    """A stage of one input and one output at the same rate, between two resamplers."""

    def __init__(self, inner: Paced, lag: int, host: int, model: int) -> None:
        self._inner, self._host, self._model, self.most = inner, host, model, host
        self.sources: Sequence[np.ndarray]
        self.results: Sequence[np.ndarray]
        self.sources, self.results = (
            [np.full((host, *x.shape[1:]), 0, FLOAT)] for (x,) in (inner.sources, inner.results)
        )
        self._flat = [
            x.reshape(len(x), -1)
            for (x,) in (self.sources, inner.sources, inner.results, self.results)
        ]
        reach = _REACH * Fraction(max(host, model), model)
        before = reach + Fraction(lag * host, model)
        self.delay = math.ceil(before + reach)  # the way back makes it a whole number
        back = (self.delay - before) * model / host
        self._in = _Resampler(host, model, float(reach), self._flat[0].shape[1])
        self._out = _Resampler(model, host, float(back), self._flat[-1].shape[1])
        self._phase = self._in.counts.data

    def pushed_by(self, units: int) -> int:
        return -(-(self._phase[0] + units) * self._model // self._host) - self._phase[1]

    def run(self, units: int) -> None:
        source, inner_source, inner_result, result = self._flat
        count = self.pushed_by(units)
        self._in.convert(source[:units], inner_source[:count])
        self._inner.run(count)
        self._out.convert(inner_result[:count], result[:units])

    def restart(self, prime: int) -> None:
        for array in self.memory():
            array.fill(0)
        if (level := self._inner.restart(prime)) is not None:  # or a step up to it would click
            self._out.samples[...] = level.reshape(-1, 1)

    def memory(self) -> list[np.ndarray]:
        own = [array for side in (self._in, self._out) for array in (side.samples, side.counts)]
        return own + self._inner.memory()
