"""What cannot stream is refused, with the place, the reason and a way out."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_streams

X = torch.randn(1, 4, 24)


def attend(x, mask=None, **options):
    return F.scaled_dot_product_attention(x.mT, x.mT, x.mT, mask, **options)


NOT_STREAMABLE = {
    "mean": (lambda x: x - x.mean(-1, keepdim=True), "averages over all time.*cumulative"),
    "std": (lambda x: x / x.std(), "variance over all time"),
    "peak": (lambda x: x / x.abs().max(), "maximum over all time"),
    "softmax": (lambda x: x.softmax(-1), "softmax over all time"),
    "instance norm": (nn.InstanceNorm1d(4), "averages over all time"),
    "batch statistics": (nn.BatchNorm1d(4, track_running_stats=False), "averages over all time"),
    "layer norm": (lambda x: F.layer_norm(x, x.shape[1:]), "averages over all time"),
    "squeeze-excite": (lambda x: x * F.adaptive_avg_pool1d(x, 1), "pools over all time"),
    "pool of any length": (lambda x: F.max_pool1d(x, x.shape[-1]), "pools over all time"),
    "global max pool": (nn.AdaptiveMaxPool1d(1), "pools over all time"),
    "adaptive pool": (nn.AdaptiveAvgPool1d(3), "pools over all time"),
    "flip": (lambda x: x.flip(-1), "reverses time"),
    "roll": (lambda x: x.roll(1, -1), "pad and crop"),
    "sort": (lambda x: x.sort()[0], "all of time"),
    "fft": (lambda x: torch.fft.rfft(x).abs(), "over all time"),
    "bidirectional": (
        Apply(lambda x, f: f(x[0].T)[0], nn.GRU(4, 2, bidirectional=True)),
        "backwards",
    ),
    "final state": (Apply(lambda x, f: f(x[0].T), nn.GRU(4, 2)), "final state.*y, _ ="),
    "circular": (nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), "circular"),
    "corners": (
        nn.Upsample(scale_factor=2, mode="linear", align_corners=True),
        "align_corners=False",
    ),
    "fixed size": (nn.Upsample(size=50), "whole length"),
    "last frames": (lambda x: x[..., -3:], "last frames"),
    "last frame": (lambda x: x[..., -1], "single frame"),
    "first frames": (lambda x: x[..., :3], "first frames"),
    "first half": (lambda x: x[..., : x.shape[-1] // 2], "part of the sequence"),
    "length as a value": (lambda x: x / x.shape[-1], "length as a value"),
    "length in a root": (lambda x: x * x.shape[-1] ** -0.5, "length as a value"),
    "one after another": (lambda x: torch.cat([x, x], -1), "one sequence after another"),
    "flattened": (lambda x: x.flatten(1), "whole sequences follow"),
    "left pad by length": (lambda x: F.pad(x, (x.shape[-1] % 3, 0)), "where the input ends"),
    "unmasked attention": (attend, "all future frames"),
    "unbounded attention": (lambda x: attend(x, is_causal=True), "max_length"),
    "gram matrix": (lambda x: x @ x.mT, "sums over all time"),
    "similarity matrix": (lambda x: x.mT @ x, "every other frame"),
}


@pytest.mark.parametrize("name", NOT_STREAMABLE)
def test_dependence_on_all_time_is_refused(name):
    model, message = NOT_STREAMABLE[name]
    with pytest.raises(tw.NotStreamable, match=message):
        tw.compile(model.eval() if isinstance(model, nn.Module) else Apply(model), X)


def test_every_blocker_is_listed_with_its_module():
    model = nn.Sequential()
    model.encoder = nn.Sequential(nn.Conv1d(4, 4, 3), nn.GroupNorm(2, 4))
    model.odd = Apply(torch.lgamma)
    model.head = nn.Sequential(nn.ReLU(), nn.Softmax(-1))
    with pytest.raises(tw.NotStreamable) as caught:
        tw.compile(model, X)
    heading, *lines = str(caught.value).splitlines()
    assert "3 blockers" in heading
    assert [line.split()[1] for line in lines] == ["encoder.1", "odd", "head.1"]
    assert all("Fix: " in line for line in lines)


def test_a_blocker_that_no_output_needs_is_ignored():
    assert_streams(lambda x: (x.mean(), x + 1)[1], X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.lgamma, "`lgamma`"),
        (lambda x: x.mode(1)[0], "`mode`"),
        (lambda x: F.interpolate(x, scale_factor=41), "irregular"),
        (lambda x: x.half().float(), "float16"),
        (lambda x: attend(x, x[0].T @ x[0] > 0), "every other frame|depends on the data"),
    ],
)
def test_missing_ops_are_named_with_the_users_line(function, message):
    with pytest.raises((tw.Unsupported, tw.NotStreamable), match=message) as caught:
        tw.compile(Apply(function), X)
    assert ".py:" in str(caught.value)
    assert isinstance(caught.value, tw.Unsupported) or "every other" in message


@pytest.mark.parametrize(
    "model",
    [
        nn.Dropout(),
        nn.BatchNorm1d(4),
        Apply(lambda x, rnn: rnn(x[0].T)[0], nn.GRU(4, 4, 2, dropout=0.5)),
    ],
)
def test_train_mode_is_refused_where_it_matters(model):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(tw.NotStreamable, match=r"model\.eval\(\)"):
        tw.compile(model.train(), X)
    assert model.training
    torch.testing.assert_close(dict(model.state_dict()), before)


def test_train_mode_is_accepted_where_it_does_not_matter():
    assert tw.check(nn.Sequential(nn.Conv1d(4, 4, 2), nn.Dropout(0.0)).train(), X).ok


def loop_over_time(x):
    return torch.stack([x[..., t] * t for t in np.arange(x.shape[-1].__index__())], -1)


def pad_if_odd(x):
    if x.shape[-1] % 2:
        x = F.pad(x, (0, 1))
    return x + 1


def louder_if_long(x):
    return x * 2 if x.shape[-1] > 500 else x


def branch_on_data(x):
    return x / 2 if x.abs().max() > 1 else x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (loop_over_time, "froze it at .*range"),
        (lambda x: x * math.sqrt(int(x.shape[-1])), "froze"),
        (lambda x: x + torch.ones(24), "froze"),
        (pad_if_odd, "another path for 25 frames.*% 2"),
        (louder_if_long, "another path for 501 frames.*> 500"),
        (branch_on_data, r"tensor's values at .*abs\(\).max.*torch.where"),
        (lambda x: F.conv1d(x, torch.ones(1, 3, 1)), "could not be traced"),
    ],
)
def test_capture_failures_point_at_the_cause(function, message):
    with pytest.raises(tw.CaptureError, match=message):
        tw.compile(Apply(function), X)


def test_a_branch_for_short_inputs_makes_short_streams_an_error():
    stream = tw.compile(Apply(lambda x: x * 2 if x.shape[-1] < 10 else x + 1), X).stream()
    stream.push(X[..., :7])
    with pytest.raises(tw.BadInput, match=r"at least 10 frames.*Push 3 more"):
        stream.flush()
    torch.testing.assert_close(stream.push(X[..., 7:10]), X[..., 7:10] + 1)
    assert stream.flush().shape == (1, 4, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"time_dim": 3},
        {"time_dim": (2, 2)},
        {"time_dim": [None]},
        {"chunk": 0},
        {"chunk": 1.5},
        {"max_length": -1},
        {"backend": "cuda"},
        {"device": "cuda"},
        {"backend": "torch", "device": "nonsense"},
        {"sample_rate": 0},
    ],
)
def test_wrong_options_are_bad_input(options):
    with pytest.raises(tw.BadInput):
        tw.compile(nn.ReLU(), X, **options)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchs_own_files_are_named_with_a_way_out(tmp_path):
    scripted = torch.jit.script(layer := nn.Conv1d(4, 1, 3))
    for model in scripted, nn.Sequential(scripted):
        with pytest.raises(tw.CaptureError, match=r"is a TorchScript module.*torch.onnx.export"):
            tw.compile(model, X)
    for kind, save in {
        "a TorchScript file": scripted.save,
        "a PyTorch checkpoint": lambda path: torch.save(layer.state_dict(), path),
        "an exported program": lambda path: torch.export.save(
            torch.export.export(layer, (X,)), path
        ),
    }.items():
        save(path := str(tmp_path / "model.pt2"))
        for read in tw.load, lambda path: tw.compile(path, X):
            with pytest.raises(tw.BadInput, match=f"it is {kind}. Fix: "):
                read(path)
