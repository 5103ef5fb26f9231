"""Native threads that share the streams of a push."""

import ctypes
import os
import weakref
from collections.abc import Sequence

import numpy as np

from tickwise.errors import OutOfMemory
from tickwise.targets.cpu import compiler
from tickwise.targets.cpu.memory import address
from tickwise.targets.cpu.render import header


class Team:
    def __init__(self, model: ctypes.CDLL, scratch: Sequence[np.ndarray]) -> None:
        """One helper thread for each block of scratch."""
        source = "\n".join(["#include <stdint.h>", header("call.h"), header("team.h")])
        self._library = compiler.load(compiler.find_compiler(), source)
        self._library.tw_team_start.restype = ctypes.c_void_p
        self._library.tw_team_advance.restype = ctypes.c_int64
        self._model, self._scratch = model, scratch
        self._start()

    def _start(self) -> None:
        count = len(self._scratch)
        blocks = (ctypes.c_void_p * count)(*map(address, self._scratch))
        functions = self._model.tw_count, self._model.tw_run
        team = self._library.tw_team_start(*functions, blocks, ctypes.c_int64(count))
        if team is None:
            raise OutOfMemory("no memory for a pool's threads")
        self._team, self._process = ctypes.c_void_p(team), os.getpid()
        # Not at exit, when a daemon thread may be in the middle of a push.
        weakref.finalize(self, _stop, self._library, self._team, self._process).atexit = False

    def advance(self, call: object) -> int:
        if self._process != os.getpid():  # threads do not survive a fork
            self._start()
        frames: int = self._library.tw_team_advance(self._team, call)
        return frames


def _stop(library: ctypes.CDLL, team: ctypes.c_void_p, process: int) -> None:
    if process == os.getpid():
        library.tw_team_stop(team)
