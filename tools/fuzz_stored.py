"""Opens damaged and forged programs and snapshots, and runs invented graphs.

Programs in the current folder join the fixture as material. To find stray accesses too, run it in
the environment that `tests/targets/sanitizers.py` describes.
"""

import functools
import os
from pathlib import Path

import tickwise as tw
from tests.runtime import fuzz
from tests.runtime.invented import Inventor, ScanInventor
from tools._runs import run_for


@functools.cache
def material():
    samples = [fuzz.PROGRAM, *(path.read_bytes() for path in sorted(Path().glob("*.tick")))]
    return tw.load(fuzz.FIXTURE / "model.tick"), samples


def check(seed, folder):
    yield from fuzz.check(seed, folder, *material())
    if seed % 10 == 0:  # torch cannot run under the sanitizers
        inventor = ScanInventor if seed % 20 else Inventor
        fuzz.check_invented(seed, folder, "LD_PRELOAD" not in os.environ, inventor)
        yield "invented graphs"


if __name__ == "__main__":
    run_for(check, __doc__, hang_seconds=120)
