"""Each op against the offline model. The cases take [1, 6, time]."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, assert_streams, offline
from tests.support.pointwise import BINARY, SPECIAL, UNARY
from tickwise.ir import Role
from tickwise.ops.primitives.base import PRIMITIVES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
ACTIVATIONS = """relu6 elu selu celu gelu silu mish softplus softsign hardswish hardsigmoid hardtanh
leaky_relu logsigmoid tanhshrink hardshrink softshrink rrelu"""


def test_every_pointwise_primitive_has_a_case():
    table = {name for name, op in PRIMITIVES.items() if op.role is Role.POINTWISE}
    others = {"at_least", "at_most", "cast", "where", "round_to_half"}
    assert table - {*UNARY.split(), *BINARY.split()} == others


def test_pointwise_functions_are_accurate_value_by_value(backend):
    magnitudes = torch.logspace(-6, 2, 2000)
    x = torch.cat(
        [torch.tensor([*SPECIAL, math.nan]), magnitudes, -magnitudes, 3000 * torch.randn(500)]
    )
    functions = [getattr(torch, name) for name in UNARY.split()]
    model = Apply(lambda x: [function(x) for function in functions])
    for name, found, expected in zip(
        UNARY.split(), tw.compile(model, x, backend=backend)(x), model(x), strict=True
    ):
        floor = 2e-7 if name in ("sin", "cos") else 1e-37
        torch.testing.assert_close(
            found,
            expected,
            rtol=1e-6,
            atol=floor,
            equal_nan=True,
            msg=lambda m, name=name: f"{name}: {m}",
        )


def test_saturating_functions_reach_their_limits_exactly(backend):
    x = torch.tensor([-math.inf, -1e30, -120.0, 120.0, 1e30, math.inf])
    model = Apply(lambda x: (x.tanh(), x.erf(), x.sigmoid()))
    assert all(map(torch.equal, tw.compile(model, x, backend=backend)(x), model(x)))


def test_activations(backend):
    x = torch.cat([torch.linspace(-30, 30, 1001), torch.tensor([math.nan])])
    functions = [getattr(F, name) for name in ACTIVATIONS.split()]
    functions += [lambda x: F.gelu(x, approximate="tanh"), lambda x: F.threshold(x, 0.3, -2.0)]
    model = Apply(lambda x: [function(x) for function in functions])
    for found, expected in zip(tw.compile(model, x, backend=backend)(x), model(x), strict=True):
        torch.testing.assert_close(found, expected, rtol=2e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_binary_functions(backend, dtype):
    values = [-7, -2, -1, 1, 2, 3, 9] + [
        0.0,
        0.3,
        -2.5,
        math.inf,
        math.nan,
    ] * dtype.is_floating_point
    a, b = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T
    names = [name for name in BINARY.split() if dtype.is_floating_point or name != "pow"]
    model = Apply(
        lambda a, b, _: [getattr(torch, name)(a, b) for name in names],
        nn.Parameter(torch.zeros(1).double()),
    )
    for name, found, expected in zip(
        names, tw.compile(model, (a, b), backend=backend)(a, b), model(a, b), strict=True
    ):
        torch.testing.assert_close(
            found, expected, equal_nan=True, msg=lambda m, name=name: f"{name}: {m}"
        )


def assign(x):
    y = x * 2
    alias = y[:, 1:3]
    y[:, :2] += 1
    y[:, 3] = x[:, 0]
    y[..., 2:] -= x[..., :-2]
    return y + alias.sum(1, keepdim=True)


def without_grad(x):
    with torch.no_grad():
        scale = x.abs().amax(1, keepdim=True)
    return x / scale


def sinusoids(x):
    angles = torch.arange(x.shape[-1]) * torch.logspace(0, -3, 3)[:, None]
    return x + torch.cat([angles.sin(), angles.cos()])


def causal_encoder(x, layer):
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[-1])
    return layer(x.mT, mask, is_causal=True).mT


def windowed_heads(x, heads):
    t, ones = x.permute(2, 0, 1), torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool)
    return heads(t, t, t, attn_mask=ones.triu(2) | ones.tril(-5))[0].permute(1, 2, 0)


def mask_from_buffer(x, mask):
    t, frames = x.mT, x.shape[-1]
    scores = torch.einsum("btc,bsc->bts", t, t).masked_fill(mask[:frames, :frames] == 0, -1e9)
    return torch.einsum("bts,bsc->bct", scores.softmax(-1), t)


def shared_heads(x):
    q = x.mT.unflatten(2, (6, 1)).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:4], is_causal=True, enable_gqa=True)
    return y[..., 0]


def shift_in_place(x):
    y = torch.zeros_like(x)
    y[:, :2, :-1], y[:, 2:, 1:] = x[:, :2, 1:], x[:, 2:, :-1]
    return y


def conformer_attention(x):
    t, frames = x.mT.unflatten(2, (2, 3)).transpose(1, 2)[0], x.shape[-1]
    hidden = torch.ones(frames, frames, dtype=torch.bool).triu(1)
    scores = torch.bmm(t, t.mT).view(1, 2, frames, frames).masked_fill(hidden, -math.inf)
    return torch.bmm(scores.softmax(-1).masked_fill(hidden, 0.0).view(2, frames, frames), t).mT


def rnn_from_sliced_zeros(x, rnn):
    rows = x.repeat(2, 1, 1).mT.reshape(-1, 3, 2)
    return (
        rnn(rows, x.new_zeros(1, len(x) * 2 * x.shape[-1], 8).chunk(2, -1)[0])[0]
        .reshape(2, -1, 12)
        .mT
    )


def two_by_three(x):
    return x.unflatten(1, (2, 3))


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


CASES = {
    "identity": nn.Identity,
    "glu": lambda: nn.GLU(1),
    "old weight norm": lambda: nn.utils.weight_norm(nn.Conv1d(6, 3, 3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv1d(6, 3, 3)),
    "unbatched conv": lambda: Apply(lambda x, conv: conv(x[0]), nn.Conv1d(6, 2, 3, 2, 4)),
    "max pool": lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True),
    "lp pool": lambda: nn.LPPool1d(2, 3),
    "adaptive pool": lambda: Apply(lambda x: F.adaptive_avg_pool1d(x.mT, 4).mT),
    "adaptive 3d": lambda: Apply(
        lambda x: F.adaptive_avg_pool3d(two_by_three(x)[None], (1, 2, None))
    ),
    "instance norm in eval": lambda: nn.InstanceNorm1d(6, track_running_stats=True),
    "instance norm per frame": lambda: Apply(
        lambda x: F.instance_norm(x.mT[0, :, None]).permute(1, 2, 0)
    ),
    "local response norm": lambda: nn.LocalResponseNorm(3),
    "statistics": lambda: Apply(
        lambda x: torch.stack(
            [x.var(1), x.std(1, unbiased=False), x.norm(dim=1), x.logsumexp(1), x.min(1)[0]]
        )
    ),
    "normalise": lambda: Apply(lambda x: F.normalize(x) + F.normalize(x, 1) + x.log_softmax(1)),
    "argmax": lambda: Apply(lambda x: x.argmax(1)),
    "masks": lambda: Apply(lambda x: ((x > 0) & ~(x > 1) | (x < -1)).any(1)),
    "casts": lambda: Apply(lambda x: ((x * 9).int() // 2).double().cumsum(-1).float() + (x > 0)),
    "clamp and lerp": lambda: Apply(
        lambda x: x.clamp(x[:, :1], x[:, 1:2].abs() + 4).lerp(x**3, 0.3)
    ),
    "running extremes": lambda: Apply(
        lambda x: x.cummax(-1)[0] + x.cummin(1)[0] + x.tanh().cumprod(-1)
    ),
    "dtype argument": lambda: Apply(lambda x: (x * 3).cumsum(-1, dtype=torch.int64)),
    "in place after a crop": lambda: Apply(
        lambda x, conv: conv(x)[..., :-2].relu_().add_(x), nn.Conv1d(6, 6, 3, padding=2)
    ),
    "shift in place": lambda: Apply(shift_in_place),
    "pre-emphasis": lambda: Apply(
        lambda x: torch.cat([x[..., :1], x[..., 1:] - 0.9 * x[..., :-1]], -1)
    ),
    "first frame repeated": lambda: Apply(
        lambda x: torch.cat([x[..., :1].repeat(1, 1, 3), -x], -1)
    ),
    "zeros like a frame": lambda: Apply(
        lambda x: torch.cat([torch.zeros_like(x[..., :1]), x[..., :-1]], -1)
    ),
    "split on time": lambda: Apply(lambda x: x.split([2, x.shape[-1] - 2], -1)[1]),
    "empty parts": lambda: Apply(
        lambda x: torch.cat([x.new_zeros(1, 6, 0), torch.cat([x, x[:, 6:]], 1)], -1)
    ),
    "float count": lambda: Apply(lambda x: x.cumsum(-1) / torch.arange(1.0, x.shape[-1] + 1)),
    "float64 for precision": lambda: Apply(
        lambda x, m: ((m.double().softmax(1) @ (x.double() + 1e6)).mean(1) - 1e6).float(),
        parameter(2, 6),
    ),
    "integer sum": lambda: Apply(
        lambda x: ((x * 99).long() + 2**40).sum(1) - (x * 9).int().amax(1)
    ),
    "variance and mean": lambda: Apply(
        lambda x: torch.stack([*torch.var_mean(x, 1), *torch.std_mean(x, 1, False)])
    ),
    "denormal epsilon": lambda: Apply(
        lambda x: x.relu() / (x.relu() + 1e-38) + (x.relu() + 1e-40).log()
    ),
    "nearest by a third": lambda: Apply(lambda x: F.interpolate(x, scale_factor=1 / 3)),
    "linear by a half": lambda: Apply(lambda x: F.interpolate(x, scale_factor=0.5, mode="linear")),
    "nearest-exact": lambda: Apply(
        lambda x: F.interpolate(x, scale_factor=3, mode="nearest-exact")
    ),
    "pixel unshuffle": lambda: Apply(
        lambda x: F.pixel_unshuffle(F.pad(x, (0, -x.shape[-1] % 2))[None], 2)
    ),
    "conformer attention": lambda: Apply(conformer_attention),
    "rnn from sliced zeros": lambda: Apply(rnn_from_sliced_zeros, nn.GRU(2, 4, batch_first=True)),
    "difference": lambda: Apply(lambda x: x.diff(2)),
    "assignment": lambda: Apply(assign),
    "input changed in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(6, 2, 2)),
    "no_grad block": lambda: Apply(without_grad),
    "split and shuffle": lambda: Apply(
        lambda x: torch.cat(F.channel_shuffle(x, 2).split([1, 3, 2], 1)[::-1], 1)
    ),
    "flip roll index": lambda: Apply(lambda x: x.flip(1).roll(2, 1)[:, [0, -1, 3]]),
    "static pads": lambda: Apply(
        lambda x: F.pad(F.pad(x.mT, (2, 3), "reflect"), (1, 1), "circular").mT
    ),
    "repeat": lambda: Apply(lambda x: x.repeat(2, 2, 1).repeat_interleave(2, 1)),
    "straddling reshape": lambda: Apply(
        lambda x: two_by_three(x).transpose(1, 2).reshape(1, 2, 3, -1) * 2
    ),
    "interleave": lambda: Apply(lambda x: torch.stack([x, -x], -1).view(1, 6, -1)[..., 1::3]),
    "taps as grouped channels": lambda: Apply(
        lambda x, conv: conv(x[:, 0].unfold(1, 4, 2).mT), nn.Conv1d(4, 8, 1, groups=2)
    ),
    "pixel shuffle": lambda: Apply(lambda x: F.pixel_shuffle(x[:, :4, None], 2)),
    "im2col": lambda: Apply(lambda x: F.unfold(x.mT[None], (2, 3), padding=(0, 1))),
    "frame by frame matmul": lambda: Apply(
        lambda x: (two_by_three(x).movedim(-1, 1) @ x.mT.unflatten(2, (3, 2))).movedim(1, -1)
    ),
    "crop from the end": lambda: Apply(
        lambda x, conv: (y := conv(x)) + x[..., -y.shape[-1] :], nn.Conv1d(6, 6, 3)
    ),
    "centre crop": lambda: Apply(
        lambda x, conv: (y := conv(x)) + x.narrow(2, 1, y.shape[-1]), nn.Conv1d(6, 6, 3)
    ),
    "pad up to a stride": lambda: Apply(
        lambda x: F.avg_pool1d(F.pad(x, (0, math.ceil(x.shape[-1] / 4) * 4 - x.shape[-1])), 4)
    ),
    "gather": lambda: Apply(lambda x: x.gather(1, (x[:, :4].abs() * 9).long() % 6)),
    "gather the best": lambda: Apply(
        lambda x: x.unflatten(1, (2, 3)).gather(2, x.unflatten(1, (2, 3)).argmin(2, True))[:, :, 0]
    ),
    "triangles": lambda: Apply(
        lambda x: (x.mT.unflatten(2, (2, 3)).tril() + x.mT[..., None, :3].triu(1)).flatten(2).mT
    ),
    "distances": lambda: Apply(
        lambda x, book: torch.cdist(x.mT, book).mT[:, :3] + torch.cdist(x.mT, book[:, :3], 1).mT,
        parameter(1, 30, 6),
    ),
    "learned prefix": lambda: Apply(
        lambda x, start: torch.cat([start, x], -1).cumsum(-1), parameter(1, 6, 2)
    ),
    "position table": lambda: Apply(lambda x, table: x + table[:, : x.shape[-1]], parameter(6, 40)),
    "learned positions": lambda: Apply(
        lambda x, table: x + table(torch.arange(x.shape[-1])).T, nn.Embedding(40, 6)
    ),
    "sinusoids": lambda: Apply(sinusoids),
    "resize to a size": lambda: Apply(
        lambda x: F.interpolate(x, size=3 * x.shape[-1], mode="linear")
    ),
    "nearest by 1.5": lambda: Apply(lambda x: F.interpolate(x, scale_factor=1.5)),
    "resize frequency": lambda: Apply(
        lambda x: F.interpolate(x.mT, size=11, mode="linear", align_corners=True).mT
    ),
    "encoder layer": lambda: Apply(
        causal_encoder, nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    ),
    "multi-head attention": lambda: Apply(windowed_heads, nn.MultiheadAttention(6, 3)),
    "mask from a buffer": lambda: Apply(mask_from_buffer, nn.Parameter(torch.ones(32, 32).tril())),
    "grouped queries": lambda: Apply(shared_heads),
    "attention to a memory": lambda: Apply(
        lambda x, m: F.scaled_dot_product_attention(x.mT, m, m).mT, parameter(1, 5, 6)
    ),
    "learned initial state": lambda: Apply(
        lambda x, rnn, h: rnn(x.mT, (h, -h))[0].mT,
        nn.LSTM(6, 4, 2, batch_first=True),
        parameter(2, 1, 4),
    ),
    "final state over frequency": lambda: Apply(
        lambda x, rnn: rnn(x.permute(1, 2, 0))[1][1].mT, nn.LSTM(1, 3, 2, bidirectional=True)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_op_streams_like_offline(name, backend):
    assert_streams(CASES[name](), torch.randn(1, 6, 23), backend, lengths=[5, 12], max_length=30)


@pytest.mark.parametrize("window", [3, 70, 1500])
def test_a_window_wider_than_the_example_is_found(window):
    def attend(x):
        at = torch.arange(x.shape[1])
        return F.scaled_dot_product_attention(
            x, x, x, (at[:, None] >= at) & (at[:, None] - window < at)
        )

    program = tw.compile(Apply(attend), torch.randn(1, 9, 4), time_dim=1)
    x = torch.randn(1, window + 50, 4)
    assert_equal(program(x), offline(Apply(attend), x))
    assert program.receptive_field == window


def test_a_stored_mask_is_read_in_full():
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask[: x.shape[1], : x.shape[1]] > 0)

    model = Apply(attend, nn.Parameter(torch.ones(2048, 2048).tril().triu(-1500)))
    assert tw.compile(model, torch.randn(1, 9, 4), time_dim=1).receptive_field == 1501


@pytest.mark.parametrize("spoiled", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(5, 2, 1), (1, 3, 1), (3, 4, 6), (4, 2, 3)]
)
def test_a_transposed_convolution_spreads_nan_no_further(size, stride, dilation, spoiled):
    x = torch.randn(1, 4, 6, 12)
    x[0, 1, 2, 5] = spoiled
    assert_streams(nn.ConvTranspose2d(4, 6, size, stride, dilation=dilation, groups=2), x)
