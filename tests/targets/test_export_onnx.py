"""The exported step obeys the law in ONNX Runtime.

For a long run: `python -m tools.export_onnx FIRST STOP`.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from workloads import WORKLOADS

from tests.support.everything import everything, flat
from tests.support.law import Apply, assert_equal, offline
from tests.support.pointwise import BINARY, SPECIAL, UNARY
from tests.targets.onnx_step import check_network, exported

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_obey_the_law(seed):
    check_network(seed)
