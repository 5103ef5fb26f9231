"""Runs ONNX's node tests at every opset, with constant, fixed and streamed inputs."""

import argparse
import collections
import faulthandler
import re
import sys
import tempfile
import warnings
from pathlib import Path

import onnxruntime

from tests.importers.onnx.node_tests import forms, kind_of, node_tests, outcome, samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the tests whose name has it")
    parser.add_argument("--backend", choices=["torch", "native"], default="torch")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only each Nth test")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    faulthandler.enable()
    tests = [test for test in node_tests() if re.search(arguments.pattern, test.name)]
    tests, counts = tests[:: arguments.every], collections.defaultdict(collections.Counter)
    with tempfile.TemporaryDirectory() as folder:
        for sample in (sample for test in tests for sample in samples(test)):
            for form in forms(sample):
                try:
                    result = outcome(sample, form, Path(folder, "m.onnx"), arguments.backend)
                except Exception as fault:
                    result = "failed"
                    print(f"{sample.name}, opset {sample.opset}, {form}: {fault!r}", flush=True)
                counts[kind_of(form)].update([result] if result else [])
    print(f"{len(tests)} tests")
    for kind, each in counts.items():
        print(f"{kind}: {', '.join(f'{each[n]} {n}' for n in ('right', 'refused', 'failed'))}")
    sys.exit(any(each["failed"] for each in counts.values()))


if __name__ == "__main__":
    main()
