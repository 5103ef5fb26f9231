"""Checks the law on random networks. TICKWISE_CFLAGS can choose another CPU."""

from tests.models.random_networks import check_network
from tools._runs import run_seeds

if __name__ == "__main__":
    run_seeds(check_network, __doc__)
