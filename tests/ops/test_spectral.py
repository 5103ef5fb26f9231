"""Waveform in, waveform out: Fourier transforms, complex arithmetic and overlap-add."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, assert_streams, offline

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def spectrum(x, n=16, hop=4, **options):
    options.setdefault("window", torch.hamming_window(options.get("win_length", n)))
    return torch.stft(x, n, hop, return_complex=True, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"center": False},
        {"pad_mode": "constant", "hop": 5, "win_length": 11},
        {"n": 15, "hop": 15, "normalized": True, "onesided": False, "window": None},
        {"n": 96, "hop": 40},
    ],
    ids=str,
)
def test_stft(options, backend):
    model = Apply(lambda x: torch.view_as_real(spectrum(x, **options)))
    assert_streams(model, torch.randn(2, 131), backend, out_dim=2, lengths=[96, 120])


@pytest.mark.parametrize(
    ("n", "hop", "center", "extra"),
    [
        (16, 4, True, 0),
        (16, 8, True, None),
        (15, 4, False, None),
        (16, 12, True, 9),
        (80, 32, True, 0),
    ],
)
def test_istft_is_exact_at_both_edges(n, hop, center, extra, backend):
    def filtered(x, gains):
        options = {"window": torch.hamming_window(n), "center": center, "normalized": hop == 8}
        length = None if extra is None else x.shape[-1] + extra
        return torch.istft(spectrum(x, n, hop, **options) * gains, n, hop, length=length, **options)

    model = Apply(filtered, nn.Parameter(torch.randn(n // 2 + 1, 1, dtype=torch.cfloat)))
    assert_streams(model, torch.randn(1, 101), backend, lengths=[48, 63, 64, 65])


@pytest.mark.parametrize("size", [1, 7, 64, 67, 134, 400, 512])
def test_transforms_within_a_frame(size):
    def transforms(x):
        z = torch.complex(x[0], x[1])
        spectra = [
            torch.fft.rfft(x, dim=1),
            torch.fft.rfft(x, size + 3, 1, "forward"),
            torch.fft.fft(z, max(size - 2, 1), 0, "ortho"),
            torch.fft.ifft(z, dim=0),
        ]
        signals = [torch.fft.irfft(z, n, 0) for n in (size, 2 * size + 1)]
        return [*map(torch.view_as_real, spectra), *signals]

    x = torch.randn(2, size, 5)
    for found, expected in zip(tw.compile(Apply(transforms), x)(x), transforms(x), strict=True):
        assert_equal(found, expected, 1e-5)


MIXING = torch.randn(9, 9, dtype=torch.cfloat, generator=torch.Generator().manual_seed(0))
ARITHMETIC = {
    "polar": lambda z: torch.polar(z.abs() ** 0.3, z.angle()),
    "products": lambda z: z * z.conj().flip(1) * (2 - 1j) + z**2 - 1j * z.real,
    "quotients": lambda z: 1 / (z + 9) + z / (z.abs() + 1) - z / (z.roll(1, 1) + 9j) + z / 2j,
    "functions": lambda z: (z / 9).exp() + (z + 20).log() + (z + 20).sqrt() + z.sgn() - (1 - z),
    "matrices": lambda z: MIXING @ z + torch.einsum("of,bft->bot", MIXING, z),
    "filter over frames": lambda z: (F.pad(z, (2, 0)).unfold(2, 3, 1) * MIXING[:, None, :3]).sum(
        -1
    ),
    "pieces": lambda z: torch.cat([z[:, 4:], torch.zeros_like(z[:, :1]), z[:, :3].abs()], 1),
    "choices": lambda z: torch.where(z.real > 0, z, 2).masked_fill(z.imag > 1, 1j).cumsum(-1),
    "pairs": lambda z: torch.view_as_complex(torch.view_as_real(z).tanh().contiguous()),
    "from real": lambda z: z.imag.to(torch.complex64) + torch.exp(1j * z.real),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_complex_arithmetic(name):
    model = Apply(lambda x: torch.view_as_real(ARITHMETIC[name](spectrum(x, center=False))))
    assert_streams(model, torch.randn(1, 61), out_dim=2)


def test_magnitudes_neither_overflow_nor_vanish():
    x = torch.tensor([[0, 3e-30, 3e30, torch.inf, torch.nan], [0, 4e-30, -4e30, 1, 1]])
    model = Apply(lambda x: torch.complex(x[0], x[1]).abs())
    torch.testing.assert_close(tw.compile(model, x)(x), model(x), atol=0, rtol=1e-6, equal_nan=True)


def test_the_angle_of_a_real_bin_keeps_its_sign():
    model = Apply(lambda x: spectrum(x, 128, 32, center=False).angle()[:, ::64])
    assert_streams(model, torch.randn(1, 500))


def test_log_mel_features():
    def features(x, bank):
        return (bank @ spectrum(x, 400, 160)[..., :-1].abs() ** 2).clamp(min=1e-10).log10()

    assert_streams(Apply(features, nn.Parameter(torch.rand(20, 201))), torch.randn(1, 1000))


@pytest.mark.parametrize("time_last", [True, False])
def test_fold(time_last, backend):
    options = {"kernel_size": (3, 4), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 3)}

    def refolded(x):
        x = x if time_last else x.mT
        y = F.fold(F.unfold(x, **options).tanh(), x.shape[-2:], **options)
        return y if time_last else y.mT

    assert_streams(Apply(refolded), torch.randn(1, 2, 7, 23), backend, lengths=[9, 10, 11])


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (spectrum, tw.Unsupported, "view_as_real"),
        (lambda x: torch.fft.rfft(x).abs(), tw.NotStreamable, "Fourier transform over all time"),
        (lambda x: spectrum(x).tanh().real, tw.Unsupported, "`tanh` on complex numbers"),
    ],
)
def test_refusals(function, kind, words):
    with pytest.raises(kind, match=words):
        tw.compile(Apply(function), torch.randn(1, 64))


def test_float64_keeps_its_precision():
    def round_trip(x):
        window = torch.hann_window(96, dtype=x.dtype)
        return torch.istft(spectrum(x, 96, 24, window=window), 96, 24, window=window) * scale

    scale = nn.Parameter(torch.ones((), dtype=torch.float64))
    model, x = Apply(lambda x, _: round_trip(x), scale), torch.randn(1, 200, dtype=torch.float64)
    assert_equal(tw.compile(model, x)(x), offline(model, x), 1e-12)
