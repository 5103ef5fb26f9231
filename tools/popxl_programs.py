"""Compares random PopXL programs, as native code, with NumPy."""

from tests.popxl.random_programs import check
from tools._runs import run_seeds

if __name__ == "__main__":
    run_seeds(lambda seed: check(seed, "native"), __doc__)
