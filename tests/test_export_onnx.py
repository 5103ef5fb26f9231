"""The exported step obeys the law in ONNX Runtime.

For a long run: `PYTHONPATH=benchmarks python tests/test_export_onnx.py FIRST STOP`.
"""

import json
import math
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from law import Apply, assert_equal, offline, run_seeds
from make_fixtures import everything, flat
from networks import MAX_LENGTH, Network
from test_ops import BINARY, SPECIAL, UNARY
from test_random_networks import accepted, some_input
from torch import nn
from workloads import WORKLOADS

import tickwise as tw

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Caller:
    """Drives an exported step from nothing but what its file says."""

    def __init__(self, program):
        with tempfile.TemporaryDirectory() as folder:
            program.export_onnx(path := Path(folder, "step.onnx"))
            onnx.checker.check_model(path, full_check=True)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 3
            self.session = onnxruntime.InferenceSession(path, options)
            self.graph = onnx.load(path).graph
        self.facts = json.loads(self.session.get_modelmeta().custom_metadata_map["tickwise"])

    def calls(self, *inputs):
        """The results of each call. Frames past the end are NaN, or -1."""
        feed, axes = {}, self.facts["input_time_axes"]
        for x in self.graph.input:
            kind = x.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feed[x.name] = np.zeros([size.dim_value for size in kind.shape.dim], dtype)
        for call in range(10**4):
            counts = []
            for i, (x, axis) in enumerate(zip(inputs, axes, strict=True)):
                if axis is None:
                    feed[f"input{i}"] = x.numpy()
                    continue
                block = np.moveaxis(feed[f"input{i}"], axis, 0)
                part = x.movedim(axis, 0)[call * len(block) :][: len(block)]
                block[:], block[: len(part)] = math.nan if x.is_floating_point() else -1, part
                counts.append(len(part))
            feed["frames"] = np.array(counts[0])
            names = [y.name for y in self.graph.output]
            results = dict(zip(names, self.session.run(None, feed), strict=True))
            yield results
            if results["done"]:
                return
            feed |= {name: results[f"next_{name}"] for name in feed if name.startswith("state")}
        raise AssertionError("never done")

    def __call__(self, *inputs):
        calls = list(self.calls(*inputs))
        assert not any(call["refused"] for call in calls)
        return [
            np.concatenate([c[f"output{i}"].compress(c[f"valid{i}"], axis) for c in calls], axis)
            for i, axis in enumerate(self.facts["output_time_axes"])
        ]


def exported(model, example, **options):
    return Caller(tw.compile(model, example, backend="torch", **options))


@pytest.mark.parametrize("name", [name for name, w in WORKLOADS.items() if w.step_shape[0] == 1])
def test_an_exported_workload_obeys_the_law(name):
    work = WORKLOADS[name]
    model, x = work.model(), work.signal(max(20 * work.chunk, work.window + 41))
    step = exported(model, x, time_dim=work.time_dim, chunk=work.chunk)
    assert_equal(step(x)[0], offline(model, x))
    assert step.facts["block"] == work.chunk and step.facts["output_delays"] == [0]


@pytest.mark.parametrize("chunk", [None, 7])
def test_every_kind_of_primitive_and_input_at_any_length(chunk):
    model, (x, words, speaker) = everything()
    step = exported(model, (x, words, speaker), time_dim=(2, 1, None), chunk=chunk)
    for frames in (2, 3, 8, 16, 17, 24):
        inputs = x[..., :frames], words[..., :frames], speaker
        for pair in zip(step(*inputs), flat(offline(model, *inputs)), strict=True):
            assert_equal(*pair)


def test_every_pointwise_op():
    def model(a, b):
        unary = [getattr(torch, name)(a) for name in UNARY.split()]
        return unary + [getattr(torch, name)(a, b) for name in BINARY.split()]

    a = torch.cat([torch.tensor(SPECIAL[:8]), 3 * torch.randn(40)])
    b = torch.cat([torch.tensor([1.0, 0, -2, 0.5]), torch.randn(44)])
    found = exported(Apply(model), (a, b), chunk=48)(a, b)
    for name, y, expected in zip((UNARY + " " + BINARY).split(), found, model(a, b), strict=True):
        np.testing.assert_allclose(y, expected, rtol=2e-5, atol=1e-6, err_msg=name)


def test_integer_division_rounds_as_in_torch():
    def model(a, b):
        return a // b, a % b, torch.fmod(a, b), torch.maximum(a, b), torch.minimum(a, b)

    a = torch.tensor([7, -7, 7, -7, 6, 2**60 + 1, 2**31 + 5, -(2**31) - 5])
    b = torch.tensor([2, 2, -2, -2, -3, 7, 3, -3])
    for pair in zip(exported(Apply(model), (a, b), chunk=8)(a, b), model(a, b), strict=True):
        assert_equal(*pair)


def test_a_length_that_the_model_rejects_is_refused():
    def model(x, places):
        return F.pad(x + places[: x.shape[-1]], (0, 3), mode="reflect")

    step = exported(Apply(model, nn.Parameter(torch.randn(30))), torch.randn(1, 20), chunk=4)
    for frames, refused in ((0, False), (2, True), (4, False), (30, False), (31, True)):
        last = list(step.calls(torch.randn(1, frames)))[-1]
        assert last["refused"] == refused
        assert last["valid0"].any() == (frames > 0 and not refused)


def check_network(seed):
    model, choices = Network(seed), random.Random(seed)
    x = some_input(model, choices)
    step = exported(model, x, chunk=choices.choice([None, 5, 33]), max_length=MAX_LENGTH)
    for part in (x, x[..., : choices.randint(1, 19)]):
        if (expected := accepted(model, part)) is not None:
            assert_equal(step(part)[0], expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_obey_the_law(seed):
    check_network(seed)


if __name__ == "__main__":
    run_seeds(check_network)
