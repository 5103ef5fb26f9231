"""The kernels for long filters, thin layers and images, against the offline model."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, offline, random_cuts, streamed


def check(model, x, kernel, **options):
    """As a stream, again after a flush, across a snapshot, and in a pool."""
    model, choices, frames = model.eval(), random.Random(0), x.shape[2]
    program, expected = tw.compile(model, x, time_dim=2, **options), offline(model, x)
    assert kernel in program.explain()
    stream = program.stream()
    stream.push(1e9 * x.flip(2)), stream.flush()  # which must leave nothing behind
    assert_equal(streamed(stream, x, random_cuts(choices, frames), 2), expected)
    early, late = x.split([frames - frames // 3, frames // 3], 2)
    parts = [
        stream.push(early),
        streamed(program.resume(stream.snapshot()), late, [frames // 3], 2),
    ]
    assert_equal(torch.cat(parts, 2), expected)
    pool = program.pool()
    ids = [pool.open() for _ in range(3)]
    pool.push(ids[:1], [late])
    parts = [pool.push(ids, [-part, part, 2 * part])[1] for part in x.split(37, 2)]
    assert_equal(torch.cat([*parts, pool.close(ids[1])], 2), expected)
    return program


def causal(conv):
    return nn.Sequential(nn.ConstantPad1d((conv.kernel_size[0] - 1, 0), 0.0), conv, nn.Tanh())


FILTERS = {
    "mono": lambda: (causal(nn.Conv1d(1, 1, 3000)), 1, 1),
    "short": lambda: (causal(nn.Conv1d(1, 1, 101)), 1, 1),
    "unpadded": lambda: (nn.Sequential(nn.Conv1d(2, 1, 3), nn.Conv1d(1, 1, 1025)), 1, 2),
    "centred": lambda: (nn.Conv1d(1, 2, 2048, padding=1024), 1, 1),
    "true stereo": lambda: (causal(nn.Conv1d(2, 2, 1500)), 1, 2),
    "per channel": lambda: (causal(nn.Conv1d(3, 3, 2000, groups=3)), 2, 3),
    "after upsampling": lambda: (
        nn.Sequential(nn.ConvTranspose1d(2, 1, 3, 3), causal(nn.Conv1d(1, 1, 900))),
        1,
        2,
    ),
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_long_filter(name):
    model, batch, channels = FILTERS[name]()
    check(model, torch.randn(batch, channels, 5000), "filter of", chunk=64)


def test_a_long_filter_adds_no_latency():
    program = tw.compile(causal(nn.Conv1d(1, 1, 5000)), torch.zeros(1, 1, 9), chunk=64)
    assert program.lookahead == 0 and program.stream().push(torch.ones(1, 1, 1)).shape[2] == 1


def test_a_long_filter_passes_nan_and_infinity_on_for_exactly_its_length():
    conv, x = nn.Conv1d(1, 1, 700, bias=False), torch.randn(1, 1, 4000)
    x[..., 900], x[..., 2000], x[..., 2300] = torch.nan, torch.inf, -torch.inf
    windows = x.double().unfold(2, 700, 1)
    expected = (windows * conv.weight.detach().double()).sum(-1).float()
    assert_equal(streamed(tw.compile(conv, x).stream(), x, [1000, 3, 2997]), expected)


def test_a_long_filter_after_reflection_is_right():
    model, x = nn.Conv1d(1, 1, 601, padding=300, padding_mode="reflect"), torch.randn(1, 1, 1500)
    assert_equal(streamed(tw.compile(model, x).stream(), x, [100] * 15), offline(model, x))


@pytest.mark.parametrize(("wide", "narrow", "chunk"), [(4, 2, 64), (3, 1, 13), (2, 4, 35)])
def test_thin_layers(wide, narrow, chunk):
    def forward(audio, enter, first, mix, second):
        x = enter(audio)
        x = x + (first(F.pad(x, (10, 0))) + mix(audio)).tanh()
        return second(x) * audio

    convs = nn.Conv1d(1, wide, 1), nn.Conv1d(wide, wide, 3, dilation=5), nn.Conv1d(1, wide, 1)
    model = Apply(forward, *convs, nn.Conv1d(wide, narrow, 5, padding=2))
    check(model, torch.randn(1, 1, 500), "along rows", chunk=chunk)


@pytest.mark.parametrize("taps", [1, 3])
def test_three_by_three_on_video(taps):
    model = nn.Sequential(nn.Conv3d(24, 70, (taps, 3, 3), padding=(taps // 2, 1, 1)), nn.ReLU())
    check(model, torch.randn(1, 24, 9, 13, 18), "winograd", chunk=1)


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "size"),
    [(20, (3, 3, 3), 1, 11), (7, (1, 5, 5), 2, 15), (33, (2, 1, 7), 3, 20), (72, (3, 3, 3), 2, 45)],
)
def test_depthwise_on_video(channels, kernel, stride, size):
    padding = [taps // 2 for taps in kernel]
    conv = nn.Conv3d(channels, channels, kernel, (1, stride, stride), padding, groups=channels)
    x = torch.randn(1, channels, 7, size, size + 1)
    check(nn.Sequential(conv, nn.SiLU()), x, "depthwise", chunk=1)


def test_a_nan_in_an_image_reaches_only_its_neighbours():
    model, x = nn.Conv2d(32, 64, 3, padding=1), torch.randn(3, 32, 12, 12)
    x[1, 5, 4, 7] = x[2, 0, 11, 0] = torch.nan
    program = tw.compile(model, x, time_dim=0, chunk=1)
    assert "winograd" in program.explain()
    assert_equal(program(x), offline(model, x))
