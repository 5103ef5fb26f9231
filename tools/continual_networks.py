"""Compares `forward`, stepping and `co.compile` on random nested networks."""

from tests.continual.networks import check_network
from tools._runs import run_seeds

if __name__ == "__main__":
    run_seeds(check_network, __doc__)
