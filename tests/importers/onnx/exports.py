"""Checks that an exported file streams like the module that it came from."""

import random
import tempfile
from pathlib import Path

import onnx
import onnxruntime

import tickwise as tw
from tests.importers.onnx.files import EXPORTERS, export
from tests.support.law import assert_equal, offline, random_cuts, streamed
from tests.support.networks import MAX_LENGTH, Network


def assert_streams_like(model, path, inputs, time_dim=-1, **options):
    stream = tw.compile(path, inputs[0], time_dim=time_dim, **options).stream()
    for x in inputs:
        cuts = random_cuts(random.Random(0), x.shape[time_dim])
        assert_equal(streamed(stream, x, cuts, time_dim), offline(model, x))


def runtime_agrees(path, model, x):
    """Whether the exporter got it right. ONNX Runtime only lacks the negative axes it writes."""
    file = onnx.load(path)
    for node in file.graph.node:
        for order in (a.ints for a in node.attribute if a.name == "perm"):
            order[:] = [axis % len(order) for axis in order]
    onnxruntime.set_default_logger_severity(4)
    try:
        (y,) = onnxruntime.InferenceSession(file.SerializeToString()).run(None, {"x": x.numpy()})
        assert_equal(y, offline(model, x))
    except Exception:
        return False
    return True


def check_network(seed, exporters=EXPORTERS):
    """How many exporters gave a file that streams. Any other file must be wrong or refused."""
    model, count = Network(seed), 0
    inputs = [model.signal(frames) for frames in (72, 53, 101)]
    for exporter in exporters:
        with tempfile.TemporaryDirectory() as folder:
            try:
                path = export(model, inputs[0], Path(folder) / "model.onnx", exporter)
                right = [x for x in inputs if runtime_agrees(path, model, x)]
            except Exception:  # the exporter lacks an op
                continue
            if len(right) == len(inputs):
                assert_streams_like(model, path, inputs, max_length=MAX_LENGTH, backend="torch")
                count += 1
    return count
