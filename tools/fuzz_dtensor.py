"""Feeds damaged checkpoints, and strings of meshes and layouts, to dtensor's readers."""

import random

from tests.dtensor.fuzz import fuzz_checkpoint, fuzz_string
from tools._runs import run_for


def check(seed, _folder):
    yield (fuzz_string if seed % 10 else fuzz_checkpoint)(random.Random(seed))


if __name__ == "__main__":
    run_for(check, __doc__, hang_seconds=60)
