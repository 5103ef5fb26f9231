"""Splits the streams of one push over threads."""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from tickwise.backends.engine import Worker
from tickwise.runtime.interface import Interface


class Team:
    """The calling thread is the leader; the others are started on first use."""

    def __init__(self, workers: Sequence[Worker], interface: Interface) -> None:
        self.leader, self._workers, self._interface = workers[0], workers, interface
        self._executors: dict[
            int, ThreadPoolExecutor
        ] = {}  # by process: threads do not survive fork

    def advance(
        self, handles: np.ndarray, inputs: Sequence[Any], units: np.ndarray
    ) -> tuple[list[Any], np.ndarray]:
        count = min(len(self._workers), len(handles))
        if count == 1:
            return self.leader.advance(handles, inputs, units)
        if os.getpid() not in self._executors:
            self._executors = {os.getpid(): ThreadPoolExecutor(len(self._workers) - 1, "tickwise")}
        before = np.concatenate([[0], units.cumsum()])
        cuts = np.searchsorted(before, before[-1] * np.arange(1, count) / count).tolist()
        rates, shares = self._interface.program.input_rates, []
        for first, stop in itertools.pairwise(sorted({0, *cuts, len(handles)})):
            own = [
                x[before[first] * rate : before[stop] * rate]
                for x, rate in zip(inputs, rates, strict=True)
            ]
            shares.append((handles[first:stop], own, units[first:stop]))
        executor = self._executors[os.getpid()]
        others = [
            executor.submit(w.advance, *s)
            for w, s in zip(self._workers[1:], shares[1:], strict=False)
        ]
        try:
            results = [self.leader.advance(*shares[0])]
        finally:
            wait(others)
        outputs, frames = zip(*results, *(other.result() for other in others), strict=True)
        return [
            self._interface.engine.join(parts) for parts in zip(*outputs, strict=True)
        ], np.concatenate(frames)
