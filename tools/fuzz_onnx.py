"""Compiles mutated ONNX files, with a cap on memory, and compares them with ONNX Runtime."""

import resource
import warnings

from tests.importers.onnx.fuzz import MOST_BYTES, outcome
from tools._runs import run_for


def check(seed, folder):
    yield outcome(seed, folder / "m.onnx")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (4 * MOST_BYTES, 4 * MOST_BYTES))
    run_for(check, __doc__, hang_seconds=60)
