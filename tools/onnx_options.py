"""Compares ONNX's windows and Resize, with random options, with ONNX Runtime."""

from tests.importers.onnx.options import check_options
from tools._runs import run_seeds

if __name__ == "__main__":
    run_seeds(check_options, __doc__)
