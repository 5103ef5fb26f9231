"""Files in float16, and those from ONNX Runtime's `quantize_dynamic`."""

import copy
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import tickwise as tw
from tests.importers.onnx.files import EXPORTERS, export, parsed, run_on
from tickwise.checking import relative_error

OPTIONS = {"time_dim": 1, "backend": "torch"}
HALF_INPUT = "float16[1, T, 4] x"


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv1d(4, width, 3), nn.LayerNorm(width)
        self.head = nn.Linear(width, width)

    def forward(self, x):
        x = self.norm(self.conv(x.transpose(1, 2)).transpose(1, 2))
        future = torch.full((x.shape[1], x.shape[1]), -torch.inf, dtype=x.dtype).triu(1)
        x = (x @ x.transpose(1, 2) / 8 + future).softmax(-1) @ x
        return self.head(nn.functional.gelu(x))


def noise():
    return torch.randn(1, 12, 4, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_half_export_is_computed_in_float32(exporter, tmp_path):
    model, x = Net().half(), noise().half()
    path = export(model, x, tmp_path / "half.onnx", exporter, 1)
    y = tw.compile(path, x.float().numpy(), max_length=40, **OPTIONS)(x.numpy())
    expected = copy.deepcopy(model).float()(x.float()).detach().numpy()
    # An exporter may write a constant such as the root of 2 in float16.
    assert y.dtype == np.float32 and relative_error(y, expected) < 2e-4
    assert (report := tw.check(path, x.numpy(), max_length=40, **OPTIONS)), report


@pytest.mark.parametrize("keeps_ends", [False, True])
def test_a_converted_file_streams(keeps_ends, tmp_path):
    path = export(Net(), noise(), tmp_path / "model.onnx", "legacy", 1)
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=keeps_ends), path)
    assert (report := tw.check(path, noise().numpy(), max_length=40, **OPTIONS)), report


def test_a_half_file_can_be_cut(tmp_path):
    body = "a = Relu(x) b = Tanh(a) y = MatMul(b, w)"
    onnx.save(parsed(body, HALF_INPUT, w=np.eye(4, dtype=np.float16)), tmp_path / "half.onnx")
    assert tw.check(tmp_path / "half.onnx", noise().bfloat16(), inputs="a", **OPTIONS)


def test_the_command_takes_a_half_file(tmp_path):
    layer, x = nn.Conv1d(4, 2, 3).half(), noise()[0]
    export(layer, x.T[None].half(), tmp_path / "half.onnx", "legacy")
    np.save(tmp_path / "x.npy", x.T[None].half().numpy())
    for words in ("check half.onnx", "explain half.onnx", "run half.onnx x.npy -o y.npy"):
        subprocess.run([sys.executable, "-m", "tickwise", *words.split()], cwd=tmp_path, check=True)
    expected = layer.float()(x.half().float().T).detach().numpy()
    assert relative_error(np.load(tmp_path / "y.npy").reshape(expected.shape), expected) < 1e-5


POSITIONS = """s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) c = Unsqueeze(r, last)"""


@pytest.mark.parametrize(
    "body",
    [
        "y = CumSum(x, one)",
        POSITIONS + " h = Cast<to = 10>(c) y = Add(x, h)",
        POSITIONS + " f = Cast<to = 1>(c) h = CastLike(f, x) y = Add(x, h)",
    ],
)
def test_counting_in_float16_is_refused(body, tmp_path):
    model = parsed(body, HALF_INPUT, zero=0, one=1, last=[1])
    with pytest.raises(tw.Unsupported, match="cannot count far"):
        run_on(tw.compile, model, tmp_path, backend="torch")


def test_waves_of_float32_positions_stream(tmp_path):
    body = POSITIONS + " f = Cast<to = 1>(c) w = Sin(f) h = CastLike(w, x) y = Add(x, h)"
    model = parsed(body, HALF_INPUT, zero=0, one=1, last=[1])
    assert run_on(tw.check, model, tmp_path, backend="torch", frames=3000)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("codes", [QuantType.QInt8, QuantType.QUInt8])
def test_a_dynamically_quantised_file_streams(per_channel, codes, tmp_path):
    path = export(Net(32), noise(), tmp_path / "model.onnx", "legacy", 1)
    # Without VNNI, ONNX Runtime's own sums saturate on signed weights of all eight bits.
    seven_bits = codes == QuantType.QInt8
    quantize_dynamic(
        path, path, per_channel=per_channel, weight_type=codes, reduce_range=seven_bits
    )
    assert {"MatMulInteger", "ConvInteger"} <= {node.op_type for node in onnx.load(path).graph.node}
    report = tw.check(path, noise().numpy(), max_length=40, **OPTIONS)
    assert report.ok and report.max_error < 5e-2, report


def test_quantised_weights_stay_small(tmp_path):
    x = torch.ones(1, 9, 512)
    path = export(nn.Linear(512, 512), x, tmp_path / "model.onnx", "legacy", 1)
    quantize_dynamic(path, path)
    assert tw.compile(path, x.numpy(), time_dim=1).weight_bytes < 1.1 * 512 * 512
