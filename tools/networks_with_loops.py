"""Checks the law on random networks with Python loops over time, and on ones that take blocks."""

from tests.models.networks_with_loops import check_blocks, check_network
from tools._runs import run_seeds


def check(seed):
    (check_blocks if seed % 3 == 0 else check_network)(seed)


if __name__ == "__main__":
    run_seeds(check, __doc__)
