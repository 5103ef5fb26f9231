"""Streams random networks from the files of both of PyTorch's ONNX exporters."""

from tests.importers.onnx.exports import check_network
from tools._runs import run_seeds

if __name__ == "__main__":
    run_seeds(check_network, __doc__)
