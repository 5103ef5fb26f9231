"""Attention as people write it: each mask with each spelling, against the offline model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.importers.onnx.files import export
from tests.support.law import Apply, assert_equal, assert_streams, offline, pieces

SLOPES = torch.tensor([0.5, 0.125])[:, None, None]


def hidden_unless(visible, bias=0.0):
    return torch.where(visible, bias, -torch.inf)


# Each takes the positions of the queries, as a column, and of the keys.
MASKS = {
    "chunks with left context": lambda i, j: (j // 4 <= i // 4) & (j // 4 >= i // 4 - 2),
    "chunks with all the past": lambda i, j: j < (i // 5 + 1) * 5,
    "chunks with right context": lambda i, j: (j < i // 3 * 3 + 5) & (j >= i // 3 * 3 - 4),
    "chunks with a sliding past": lambda i, j: (j // 4 <= i // 4) & (j > i - 6),
    "causal within chunks": lambda i, j: (j <= i) & (j // 4 >= i // 4 - 1),
    "dilated": lambda i, j: ((i - j) % 3 == 0) & (j <= i + 3) & (j > i - 10),
    "dilated without end": lambda i, j: ((i - j) % 2 == 0) & (j <= i),
    "a window for each head": lambda i, j: (j <= i) & (i - j < 1 / SLOPES),
    "linear bias": lambda i, j: hidden_unless(j <= i, SLOPES * j),
    "bias in chunks": lambda i, j: hidden_unless(j // 4 == i // 4, -SLOPES * (i - j).abs()),
    "bias, causal in chunks": lambda i, j: hidden_unless((j <= i) & (j >= i // 4 * 4), i - j + 0.0),
}


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def by_hand(q, k, v, mask):
    scores = q @ k.mT
    if mask.dtype == torch.bool:
        return scores.masked_fill(~mask, -1e9).softmax(-1).masked_fill(~mask, 0) @ v
    return ((scores + mask) / 2).softmax(-1) @ v


def attention(mask, spelling=fused, layers=1):
    def forward(x, project):
        at = torch.arange(x.shape[1])
        for _ in range(layers):
            q, k, v = project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            x = x + spelling(q, k, v, mask(at[:, None], at)).transpose(1, 2).flatten(2)
        return x

    return Apply(forward, nn.Linear(8, 24))


@pytest.mark.parametrize(("spelling", "backend"), [(fused, "native"), (by_hand, "torch")])
@pytest.mark.parametrize("name", MASKS)
def test_mask(name, spelling, backend):
    model, x = attention(MASKS[name], spelling), torch.randn(2, 27, 8)
    assert_streams(model, x, backend, 1, lengths=[1, 4, 14], max_length=40)


def test_layers_of_chunks_wait_for_one_chunk_in_all():
    model = attention(MASKS["chunks with left context"], layers=3)
    program = assert_streams(model, torch.randn(1, 18, 8), time_dim=1, chunk=4)
    returned = pieces(program.stream(), torch.randn(1, 10, 8), [4, 3, 1, 2], 1)
    assert [y.shape[1] for y in returned] == [4, 0, 4, 0, 2]
    assert program.lookahead == 3


def test_a_causal_mask_in_chunks_waits_for_nothing():
    model = attention(MASKS["causal within chunks"])
    assert tw.compile(model, torch.randn(1, 9, 8), time_dim=1).lookahead == 0


@pytest.mark.parametrize(
    "mask",
    [
        lambda i, j: i // 600 == j // 600,
        lambda i, j: (j <= i) & (j > i - 8) & (i // 48 // 48 == j // 48 // 48),
    ],
)
def test_a_mask_that_repeats_late(mask):
    assert_streams(attention(mask), torch.randn(1, 2400, 8), time_dim=1)


@pytest.mark.parametrize(
    "mask",
    [
        lambda i, j: (j <= i) & ((i - j) * 0.001 < 1.3),
        lambda i, j: (j <= i) & ((i - j).abs().sqrt() < 36),
    ],
)
def test_a_window_that_is_no_number_in_the_code(mask):
    model, x = attention(mask), torch.randn(1, 1400, 8)
    program = tw.compile(model, x[:, :9], time_dim=1, max_length=1400)
    assert_equal(program(x), offline(model, x))
    assert program.receptive_field in (1296, 1300)


def test_a_bias_of_keys_alone_and_scores_of_positions():
    def spelling(q, k, v, mask):
        at = torch.arange(q.shape[2])
        scores = torch.baddbmm(SLOPES * at, q[0], k[0].mT, beta=2, alpha=0.5)
        scores = scores + (q[0] + 1) @ (at[:, None] * torch.arange(4.0)).sin().T
        return torch.max(scores + hidden_unless(mask), torch.tensor(-1e30)).softmax(-1) @ v

    model = attention(MASKS["chunks with left context"], spelling)
    assert_streams(model, torch.randn(1, 30, 8), time_dim=1)


def test_an_encoder_stack_with_masks_of_chunks_and_of_padding():
    def forward(x, encoder):
        at = torch.arange(x.shape[1])
        padding = at >= torch.tensor([x.shape[1]])[:, None]
        x = x.masked_fill(padding[..., None], 0)
        return encoder(x, ~MASKS["chunks with left context"](at[:, None], at), padding)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    program = assert_streams(Apply(forward, encoder), torch.randn(1, 19, 8), time_dim=1)
    assert program.lookahead == 3
    assert not encoder._forward_pre_hooks


def relative(shift, fused_call=False):
    def spelling(q, k, v, mask):
        n = q.shape[2]
        table = (torch.arange(n - 1, -n, -1) * torch.arange(1.0, 9).view(2, 4, 1) / 7).sin()
        by_position = shift((q + 1) @ table, n)[..., :n]
        if fused_call:
            return fused(q, k, v, (by_position * 0.3).masked_fill(~mask, -torch.inf))
        return ((q @ k.mT + by_position) / 2).masked_fill(~mask, -1000).softmax(-1) @ v

    return spelling


def skewed(scores, n):
    return F.pad(scores, (1, 0)).view(*scores.shape[:2], -1, n)[:, :, 1:].view_as(scores)


@pytest.mark.parametrize(
    ("name", "fused_call"),
    [
        ("chunks with left context", True),
        ("causal within chunks", False),
        ("dilated without end", False),
    ],
)
def test_relative_positions(name, fused_call):
    model, x = attention(MASKS[name], relative(skewed, fused_call)), torch.randn(2, 27, 8)
    assert_streams(model, x, time_dim=1, lengths=[1, 4, 14], max_length=40)


@pytest.mark.parametrize(
    "shift",
    [
        lambda s, n: s,
        lambda s, n: skewed(s, n)[..., :n].transpose(2, 3),
        lambda s, n: skewed(s, n).square(),
    ],
)
def test_positions_that_are_not_by_distance_are_refused(shift):
    with pytest.raises(tw.Error):
        model = attention(MASKS["chunks with left context"], relative(shift))
        tw.compile(model, torch.randn(1, 9, 8), time_dim=1)


def test_rotary_positions():
    def rotated(x):
        angles = torch.arange(x.shape[-2])[:, None] * torch.tensor([1.0, 0.01])
        pairs = torch.view_as_complex(x.unflatten(-1, (2, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    model = attention(
        MASKS["chunks with left context"], lambda q, k, *rest: fused(rotated(q), rotated(k), *rest)
    )
    assert_streams(model, torch.randn(1, 30, 8), time_dim=1)


@pytest.mark.parametrize(
    ("mask", "kind", "words"),
    [
        (lambda i, j: (j <= i) & ((j < 2) | (j > i - 4)), tw.Unsupported, "does not repeat"),
        (lambda i, j: j < i, tw.Unsupported, "hides a frame from itself"),
        (lambda i, j: (i - j) % 2 == 0, tw.NotStreamable, "all future frames"),
        (MASKS["dilated without end"], tw.NotStreamable, "max_length"),
    ],
)
def test_refusals(mask, kind, words):
    with pytest.raises(kind, match=words):
        tw.compile(attention(mask), torch.randn(1, 9, 8), time_dim=1)


def repeated_heads(keys, values, queries=6):
    def forward(x):
        q, k, v = x.unflatten(-1, (-1, 4)).transpose(1, 2).split([6, 2, 2], 1)
        return F.scaled_dot_product_attention(q[:, :queries], keys(k), values(v), is_causal=True)

    options = {"time_dim": 1, "out_dim": 2, "max_length": 200}
    return assert_streams(forward, torch.randn(2, 9, 40), **options).state_bytes


def each_in_turn(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def all_in_turn(x):
    return x.repeat(1, 3, 1, 1)


def test_heads_that_the_model_repeats_are_kept_once():
    assert repeated_heads(each_in_turn, each_in_turn) < repeated_heads(all_in_turn, all_in_turn) / 2


@pytest.mark.parametrize(
    ("keys", "values", "queries"),
    [
        (each_in_turn, all_in_turn, 6),
        (each_in_turn, each_in_turn, 1),
        (lambda k: k[:, :1].expand(-1, 6, -1, -1), each_in_turn, 6),
        (lambda k: k[:, :1].expand(-1, 6, -1, -1), lambda v: v[:, 1:], 1),
    ],
)
def test_heads_that_are_repeated_in_different_ways(keys, values, queries):
    repeated_heads(keys, values, queries)


def capped(q, k, v, mask):
    scores = (q @ k.transpose(-1, -2) / 0.7).tanh() * 3
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (scores / 2).softmax(-1) @ v


@pytest.mark.parametrize("name", ["chunks with right context", "dilated", "linear bias"])
def test_scores_that_a_tanh_caps(name):
    assert_streams(attention(MASKS[name], capped), torch.randn(1, 23, 8), time_dim=1, max_length=40)


def test_capped_scores_in_an_onnx_file(tmp_path):
    model, x = attention(MASKS["chunks with left context"], capped), torch.randn(1, 23, 8)
    assert tw.check(export(model, x, tmp_path / "capped.onnx", "legacy", 1), x, time_dim=1).ok
