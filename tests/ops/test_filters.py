"""`tw.lfilter` and `tw.sosfilt`, offline and streamed, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import signal
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, assert_streams, streamed

FILTERS = {
    "one pole": ([0.1], [1, -0.9]),
    "not normalised": ([1, 2, 1], [4.0, -1, 0.5]),
    "sixth order": signal.butter(6, 0.1),
    "no feedback": (signal.firwin(21, 0.3), 2.0),
    "comb": ([1, 0.5], [1, *[0] * 29, -0.7]),
}
RUMBLE = signal.butter(8, 20, "highpass", fs=48_000, output="sos")  # float32 cannot hold its poles


def by_scipy(function, *coefficients, x, dim=-1):
    return torch.from_numpy(function(*coefficients, x.double().numpy(), dim)).float()


@pytest.mark.parametrize("dim", [1, 2], ids=["across channels", "along time"])
@pytest.mark.parametrize("name", FILTERS)
def test_lfilter(name, dim, backend):
    x = torch.randn(2, 5, 70)
    program = assert_streams(lambda x: tw.lfilter(x, *FILTERS[name], dim), x, backend)
    assert_equal(program(x), by_scipy(signal.lfilter, *FILTERS[name], x=x, dim=dim), 1e-6)


def test_a_cascade_keeps_its_precision_through_saving_and_snapshots(tmp_path):
    x = 1 + torch.randn(1, 30_000)
    model = Apply(tw.sosfilt, nn.Parameter(torch.tensor(RUMBLE))).eval()
    tw.compile(model, x[:, :9], chunk=64).save(tmp_path / "filter.tick")
    stream = (program := tw.load(tmp_path / "filter.tick")).stream()
    first = stream.push(x[:, :100])
    rest = streamed(program.resume(stream.snapshot()), x[:, 100:], [1, 29_899])
    assert_equal(torch.cat([first, rest], 1), by_scipy(signal.sosfilt, RUMBLE, x=x), 1e-6)


def test_the_gradient_of_the_signal():
    x = torch.randn(2, 12, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: tw.sosfilt(tw.lfilter(x, 1, [2, 1], 0), RUMBLE), x)
    with pytest.raises(tw.Unsupported, match="no gradient"):
        tw.lfilter(x, x[0], [1, 0.5]).sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.lfilter([1], [1, 0.5], x), "signal comes first"),
        (lambda x: tw.lfilter(x, [1], [0, 1]), "must not be zero"),
        (lambda x: tw.lfilter(x, [1], [0]), "must not be zero"),
        (lambda x: tw.lfilter(x, [], [1]), "not empty"),
        (lambda x: tw.lfilter(x, np.eye(2), [1]), "one sequence"),
        (lambda x: tw.lfilter(x, [1j], [1]), "real"),
        (lambda x: tw.sosfilt(x, np.ones((2, 5))), "sections, 6"),
        (lambda x: tw.sosfilt(x, RUMBLE, 1), "no axis 1"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(tw.BadInput, match=message):
        call(torch.ones(4))


def test_the_op_behind_torchaudios_lfilter_streams():
    """A stand-in with that op's name and meaning, since torchaudio is no dependency."""

    def loop(x, flipped, padded):
        for channel, row in enumerate(flipped.numpy()):
            y = signal.lfilter([1], row[::-1], x[:, channel].numpy())
            padded[:, channel, len(row) - 1 :] = torch.from_numpy(y)

    def lfilter(x, a):
        padded = torch.zeros(2, 2, x.shape[2] + 2)
        torch.ops.torchaudio._lfilter_core_loop(x, a.flip(1), padded)
        return padded[:, :, 2:].clamp(-1, 1)

    library = torch.library.Library("torchaudio", "FRAGMENT")
    library.define("_lfilter_core_loop(Tensor x, Tensor a, Tensor(a!) padded) -> ()")
    library.impl("_lfilter_core_loop", loop, "CPU")
    a = torch.tensor([[1, -0.5, 0.2], [1, 0.3, 0]])
    assert_streams(Apply(lfilter, a), torch.randn(2, 2, 50) / 4, lengths=[1])
