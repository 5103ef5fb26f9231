"""Checks the law on the exported steps of random networks, in ONNX Runtime."""

from tests.targets.onnx_step import check_network
from tools._runs import run_seeds

if __name__ == "__main__":
    run_seeds(check_network, __doc__)
