"""Feeds whole and damaged audio, .npy and CSV files to the command's readers."""

import random

from tests.cli.fuzz import CHECKS
from tools._runs import run_for


def check(seed, folder):
    for each in CHECKS:
        each(folder / "input", random.Random(seed))
        yield each.__name__


if __name__ == "__main__":
    run_for(check, __doc__, hang_seconds=20)
