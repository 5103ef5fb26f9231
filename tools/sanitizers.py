"""Streams random networks under ASan and UBSan, and every eighth under TSan."""

from tests.targets.sanitizers import check_networks
from tools._runs import run_seeds


def check(seed):
    check_networks(*(("thread", 3) if seed % 8 == 7 else ("address,undefined", 1)), [seed])


if __name__ == "__main__":
    run_seeds(check, __doc__)
