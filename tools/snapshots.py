"""Moves the streams of random networks through a snapshot after every push."""

from tests.runtime.resuming import check_network
from tools._runs import run_seeds

if __name__ == "__main__":
    run_seeds(check_network, __doc__)
