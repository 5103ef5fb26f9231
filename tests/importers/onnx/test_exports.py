"""Files from both of PyTorch's exporters.

For a long run: `python -m tools.onnx_exports FIRST STOP`.
"""

import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from workloads import WORKLOADS

import tickwise as tw
from tests.importers.onnx.exports import assert_streams_like, check_network
from tests.importers.onnx.files import EXPORTERS, export
from tests.support.law import Apply

# Every kind of layer that each workload has, but fewer of them: exporting is slow.
SMALL = {
    **{name: {"depth": 2} for name in ("tcn", "keyword", "amp", "transformer")},
    "denoiser": {"width": 16},
    "vocoder": {"width": 16, "factors": (5,)},
    "video": {"widths": (4, 4, 4)},
}


@pytest.mark.parametrize(("exporter", "seeds"), [("legacy", range(12)), ("dynamo", (10, 13, 15))])
def test_random_networks_stream_from_their_exports(exporter, seeds):
    assert sum(check_network(seed, [exporter]) for seed in seeds) > len(seeds) // 2


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", SMALL)
def test_workloads_stream_from_their_exports(name, exporter, tmp_path):
    workload = dataclasses.replace(
        WORKLOADS[name], make=partial(WORKLOADS[name].make, **SMALL[name])
    )
    model, axis = workload.model(), workload.time_dim
    inputs = [workload.signal(frames) for frames in (6, 11)]
    path = export(model, inputs[0], tmp_path / "model.onnx", exporter, axis)
    assert_streams_like(
        model, path, inputs, axis, backend="native" if exporter == "legacy" else "torch"
    )


def shift_in_time(x):
    y = torch.zeros_like(x)
    y[:, :2, 1:], y[:, 2:, :-1] = x[:, :2, :-1], x[:, 2:, 1:]
    return y


def causal_attention(x, attention):
    x = x.transpose(1, 2)
    mask = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
    return attention(x, x, x, attn_mask=mask, need_weights=False)[0].transpose(1, 2)


def spectrum(x):
    return torch.stft(x[0], 8, 2, window=torch.ones(8), return_complex=False).square().sum(-1)


def attention_layer():
    return Apply(causal_attention, nn.MultiheadAttention(4, 2, batch_first=True))


IDIOMS = {
    "shift by assignment": (EXPORTERS, lambda: Apply(shift_in_time)),
    "spectrum": (EXPORTERS, lambda: Apply(spectrum)),
    "linear upsampling": (EXPORTERS, lambda: nn.Upsample(scale_factor=3, mode="linear")),
    "im2col": (
        EXPORTERS,
        lambda: Apply(lambda x: F.unfold(x.transpose(1, 2)[None], (3, 4), padding=(1, 0))),
    ),
    "unfold": (["dynamo"], lambda: Apply(lambda x: x.unfold(2, 4, 3).sum(-1))),
    "attention layer": (["dynamo"], attention_layer),
}


@pytest.mark.parametrize(
    ("name", "exporter"), [(name, each) for name, (able, _) in IDIOMS.items() for each in able]
)
def test_idioms_stream_from_their_exports(name, exporter, tmp_path):
    model, inputs = IDIOMS[name][1](), [torch.randn(1, 4, frames) for frames in (12, 5, 31)]
    path = export(model, inputs[0], tmp_path / "model.onnx", exporter)
    assert_streams_like(model, path, inputs, max_length=40, backend="torch")


@pytest.mark.parametrize("opset", [13, 17, 23])
def test_other_opsets_and_external_data(opset, tmp_path):
    workload = WORKLOADS["transformer"]
    model, inputs = workload.make(16, 1, 2, 3), [workload.signal(frames) for frames in (6, 11)]
    exporter = "dynamo" if opset > 20 else "legacy"
    if opset < 14:  # it has no attention
        model = nn.Sequential(model[0], model[2])
    path = export(model, inputs[0], tmp_path / "model.onnx", exporter, 1, opset_version=opset)
    assert (tmp_path / "model.onnx.data").exists() == (exporter == "dynamo")
    assert_streams_like(model, path, inputs, 1, backend="torch")


def test_a_length_that_an_exporter_froze_is_refused_at_its_node(tmp_path):
    x = torch.randn(1, 4, 12)
    path = export(attention_layer(), x, tmp_path / "legacy.onnx", "legacy")
    with pytest.raises(tw.CaptureError, match=r"node `/part0/Reshape_\d` .* length of 12") as error:
        tw.compile(path, x, max_length=40)
    assert "every other frame" not in str(error.value)  # its mask is not to blame


def test_a_refusal_names_the_module_and_line_that_the_exporter_recorded(tmp_path):
    model, x = (
        nn.Sequential(nn.Conv1d(4, 4, 1), Apply(lambda x: x / x.amax(2, True))),
        torch.randn(1, 4, 9),
    )
    path = export(model, x, tmp_path / "model.onnx", "dynamo")
    with pytest.raises(tw.NotStreamable, match=r"over all time \(ReduceMax, in 1, law\.py:\d+ `"):
        tw.compile(path, x)
