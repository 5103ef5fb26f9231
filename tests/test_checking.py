"""`check` finds a wrong stream wherever it hides, and says when a pass means little."""

import copy
import math
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import nn

import tickwise as tw
from tests.support.law import Apply
from tickwise import checking
from tickwise.importers.example import Example
from tickwise.importers.torch import oracle

X = torch.randn(1, 2, 40, generator=torch.Generator().manual_seed(0))


def compared(function, offline, turning_points=(), in_float64=lambda *_: None, **options):
    """Holds the stream of one function to another, as if capture had gone wrong."""
    interface = tw.compile(Apply(function), X, backend="torch")._interface
    model = replace(interface.model, turning_points=turning_points)
    program = tw.Program(replace(interface, model=model), None)
    example = Example.along([X.numpy()], -1)
    return checking.compare(program, example, lambda xs: [offline(*xs)], in_float64, **options)


@pytest.mark.parametrize(
    ("level", "offline"),
    [
        ("louder", lambda x: x.clip(-10, 10)),
        ("quieter", lambda x: x * (np.abs(x).max() > 0.05)),
        ("silent", lambda x: x + (not x.any())),
    ],
)
def test_a_stream_that_is_wrong_at_one_level_fails(level, offline):
    (failure,) = compared(torch.clone, offline).failures
    assert f"of {level} input" in failure


def test_lengths_beyond_each_guard_and_those_asked_for_are_tried():
    def offline(x):
        return x + (x.shape[-1] > 700)

    assert compared(torch.clone, offline, (300,)).ok
    report = compared(torch.clone, offline, (300, 701, 1 << 40))
    assert {300, 701} <= set(report.lengths) and "701 frames" in report.failures[0]
    assert f"{1 << 40} frames" in report.warnings[0]
    assert "900 frames" in compared(torch.clone, offline, frames=900).failures[0]


def test_the_tolerance_decides_what_passes():
    assert not compared(torch.clone, lambda x: x * 1.001).ok
    assert compared(torch.clone, lambda x: x * 1.001, tolerance=2e-3).ok
    report = tw.check(nn.Conv1d(2, 4, 9), X, tolerance=1e-12)
    assert not report.ok and report.max_error < 1e-5 and report.warnings == []


@pytest.mark.parametrize(
    "options", [{"frames": 0}, {"frames": 2.5}, {"tolerance": -1}, {"tolerance": math.nan}]
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(tw.BadInput, match=next(iter(options))):
        tw.check(nn.ReLU(), X, **options)


def test_more_frames_than_the_model_takes_are_refused():
    model = Apply(lambda x, places: x + places[: x.shape[-1]], nn.Parameter(torch.randn(50)))
    with pytest.raises(tw.BadInput, match="can take 50 frames, not 51"):
        tw.check(model, X, frames=51, backend="torch")


def test_comparing_only_nan_or_constants_gives_a_warning_for_that_output():
    model = Apply(lambda x: (x.sin(), (-1 - x * x).log(), x * 0 + torch.arange(2.0)[:, None]))
    report = tw.check(model, X, backend="torch")
    nan, constant = report.warnings
    assert report.ok and "1` held only NaN" in nan and "2` held only constants" in constant
    assert f"warning: {nan}" in str(report)


def denoiser(x, rnn, head):
    window = torch.hann_window(256)
    spectrum = torch.stft(x, 256, 128, window=window, return_complex=True)
    mask = head(rnn((spectrum.abs() ** 2 + 1e-12).log().mT.float())[0]).sigmoid().mT
    return torch.istft(spectrum * mask, 256, 128, window=window)


def test_a_tone_through_a_denoiser_is_unstable():
    model = Apply(denoiser, nn.GRU(129, 32, batch_first=True), nn.Linear(32, 129))
    tone = 0.5 * torch.sin(2 * math.pi * 440 * torch.arange(8000).double() / 16000)
    report = tw.check(model, tone.float()[None])
    assert report.ok and report.max_error > 1e-3 and "float64" in report.warnings[0]


def test_a_scan_in_log_space_is_unstable_only_in_a_long_run():
    def scan(x):
        decay = F.logsigmoid(-x).cumsum(-1)
        return (decay + (F.logsigmoid(x) - decay).logcumsumexp(-1)).exp()

    assert tw.check(Apply(scan), X).warnings == []
    report = tw.check(Apply(scan), X, frames=50_000)
    assert report.ok and "on 50000 frames" in report.warnings[0]


def test_instability_excuses_only_an_error_of_its_own_size():
    def offline(x):
        return x + 1e5 - 1e5

    def in_float64(inputs, _at_any_cost):
        return [offline(inputs[0].astype(float))]

    report = compared(torch.clone, offline, in_float64=in_float64)
    assert report.ok and report.max_error > 1e-4 and "unstable" in report.warnings[0]
    assert not compared(lambda x: x * 1.1, offline, in_float64=in_float64).ok


def saved(path, nodes, **weights):
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, 2, n]) for n in "xy")
    held = [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()]
    graph = helper.make_graph([helper.make_node(*node) for node in nodes], "g", [x], [y], held)
    versions = {"opset_imports": [helper.make_opsetid("", 17)], "ir_version": 9}
    onnx.save(helper.make_model(graph, **versions), path)
    return path


def test_an_onnx_file_is_compared_with_float64_too(tmp_path):
    nodes = [("Add", ["x", "large"], ["sum"]), ("Sub", ["sum", "large"], ["y"])]
    report = tw.check(saved(tmp_path / "a.onnx", nodes, large=1e5), X.numpy())
    assert report.ok and "float64" in report.warnings[0]

    # ONNX Runtime has no convolution in float64. This one cancels on a ramp, but not on noise.
    nodes = [("Conv", ["x", "kernel"], ["y"])]
    kernel = np.random.default_rng(0).normal(size=(2, 2, 9))
    kernel = np.apply_along_axis(np.convolve, -1, kernel, [1, -2, 1])
    ramp = np.linspace([[1000, 2000]], [[1001, 2003]], 40, axis=-1, dtype=np.float32)
    report = tw.check(saved(tmp_path / "b.onnx", nodes, kernel=kernel), ramp)
    assert report.ok and report.max_error > 1e-4 and "float64" in report.warnings[0]


def test_the_model_and_the_random_state_are_left_as_they_were():
    class Counting(nn.Conv1d):
        def forward(self, x):
            self.calls += 1 + torch.rand(())
            return super().forward(x)

    model = Counting(2, 2, 3)
    model.register_buffer("calls", torch.zeros(()))
    plain = nn.Conv1d(2, 2, 3)
    plain.weight, plain.bias = model.weight, model.bias
    program = tw.compile(plain, X, backend="torch")
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert checking.compare(program, *oracle.offline(model, X, {})).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
