"""Checks the law on random networks that also branch on the length, write in place and compare."""

from tests.models.networks_with_logic import check_network
from tools._runs import run_seeds

if __name__ == "__main__":
    run_seeds(check_network, __doc__)
