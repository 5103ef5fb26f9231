"""Convolutions that are written with Fourier transforms over all of time."""

import pytest
import torch
from torch import nn
from torch.fft import irfft, rfft

import tickwise as tw
from tests.support.law import Apply, assert_streams

X = torch.randn(2, 3, 40, generator=torch.Generator().manual_seed(0))


def full(x, kernel):
    n = x.shape[-1] + kernel.shape[-1] - 1
    return irfft(rfft(x, n=n) * rfft(kernel, n=n), n=n)


def doubled(x, kernel):
    n = x.shape[-1]
    return irfft(rfft(kernel, 2 * n).unsqueeze(0) * rfft(x, 2 * n))[..., :n]


def cut_to_the_length(x, kernel):
    n = 2 * x.shape[-1]
    spectrum = rfft(kernel[..., : n // 2], n=n) / n
    return irfft(rfft(x, n=n) * spectrum, n=n, norm="forward")[..., : n // 2]


def from_positions(x, rates):
    n = x.shape[-1]
    kernel = torch.exp(-rates[:, :1].abs() * torch.arange(n))
    return irfft(rfft(x, 2 * n) * rfft(kernel, 2 * n), 2 * n)[..., :n]


@pytest.mark.parametrize(
    ("function", "taps", "options"),
    [
        (full, 9, {}),
        (doubled, 9, {}),
        (cut_to_the_length, 50, {}),
        (from_positions, 1, {"max_length": 40}),
    ],
)
def test_it_streams_without_look_ahead(function, taps, options):
    model = Apply(function, nn.Parameter(torch.randn(3, taps)))
    assert assert_streams(model, X, lengths=[8, 17], **options).lookahead == 0


def test_an_input_so_short_that_it_wraps_round_is_an_error():
    program = tw.compile(Apply(doubled, nn.Parameter(torch.randn(3, 9))), X)
    with pytest.raises(tw.BadInput, match="wrap round"):
        program(X[..., :7])


def circular(x, kernel):
    return irfft(rfft(x) * rfft(kernel, x.shape[-1]), x.shape[-1])


def decaying_attention(x, _):
    at = torch.arange(x.shape[-1])
    return x @ ((x.mT @ x) * 0.9 ** (at - at[:, None]).clamp(min=0)).triu()


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (circular, tw.NotStreamable, "Fourier transform over all time"),
        (from_positions, tw.Unsupported, "max_length"),
        (decaying_attention, tw.Unsupported, r"seems causal.*test_fft_convolution.py.*Python loop"),
    ],
)
def test_a_refusal_tells_whether_the_model_could_stream(function, kind, message):
    with pytest.raises(kind, match=message):
        tw.compile(Apply(function, nn.Parameter(torch.randn(3, 9))), X)
