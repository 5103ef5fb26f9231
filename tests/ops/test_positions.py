"""Masks are read as formulas, which prove their pattern for every length."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, offline
from tickwise.ir import TIME
from tickwise.ops.positions import algebra
from tickwise.ops.positions.facts import bounds, drift
from tickwise.ops.positions.terms import NoFormula, Sum, Variable, evaluate


def attending(mask):
    def forward(x):
        at = torch.arange(x.shape[1])
        return F.scaled_dot_product_attention(x, x, x, mask(at[:, None], at, x.shape[1]))

    return Apply(forward)


def limit_after_checking(model, frames=60, **options):
    program = tw.compile(model, torch.randn(1, 20, 2), time_dim=1, backend="torch", **options)
    limit = program._interface.model.limit
    for length in (1, 7, frames if limit is None else min(frames, limit.total)):
        assert_equal(program(x := torch.randn(1, length, 2)), offline(model, x))
    return limit and limit.total


def buckets(distance):
    far = (distance.clamp(min=4).float() / 4).log() / math.log(8) * 4 + 4
    return torch.where(distance < 4, distance.clamp(min=0), far.long().clamp(max=7))


TABLE = torch.randn(8, 1)
PROVED = {
    "clamped chunks": lambda i, j, n: (
        (j >= (i // 4 - 2).clamp(min=0) * 4) & (j < ((i // 4 + 1) * 4).clamp(max=n))
    ),
    "triangles": lambda i, j, n: torch.ones(n, n, dtype=torch.bool).tril(1).triu(-5),
    "flipped": lambda i, j, n: ((j >= i) & (j < i + 5)).flip(0, 1),
    "float chunks": lambda i, j, n: (i / 3).floor() == torch.div(j, 3, rounding_mode="trunc"),
    "buckets": lambda i, j, n: F.embedding(buckets(i - j), TABLE)[..., 0].masked_fill(
        (j > i) | (i - j > 40), -math.inf
    ),
    "padding": lambda i, j, n: (j < torch.ones(1, n).sum(1)) & ((i - j).abs() < 3),
}


@pytest.mark.parametrize("name", PROVED)
def test_a_mask_with_a_formula_streams_without_end(name):
    assert limit_after_checking(attending(PROVED[name])) is None


def test_a_band_far_from_every_number_in_the_code_is_found():
    def mask(i, j, n):
        root = (i - j).float().sqrt()
        return (j <= i) & ((i - j < 8) | (root >= 34) & (root < 36))

    assert limit_after_checking(attending(mask), 1400) is None


@pytest.mark.parametrize(
    "mask",
    [
        lambda i, j, n: (j <= i) & ((i - j < 8) | (i * i == 9000**2)),
        lambda i, j, n: (j <= i) & (i - j < 8 + torch.tensor(n) // 50_000),
        lambda i, j, n: ((i - j).float().sin() > -2) & (j <= i) & ((j - i).erf() > -0.999),
    ],
)
def test_a_mask_that_was_only_sampled_bounds_the_stream(mask):
    assert limit_after_checking(attending(mask), max_length=90) == 90


def test_relative_positions_stream_without_end():
    def forward(x):
        n = x.shape[1]
        table = (torch.arange(n - 1, -n, -1) * torch.tensor([[0.3], [0.7]])).sin()
        scores = F.pad(x @ table, (1, 0)).view(1, -1, n)[:, 1:].reshape(1, n, -1)[..., :n]
        age = torch.arange(n)[:, None] - torch.arange(n)
        return (x @ x.mT + scores).masked_fill((age < -1) | (age > 5), -math.inf).softmax(-1) @ x

    assert limit_after_checking(Apply(forward)) is None


@pytest.mark.parametrize("window", [30, math.inf])
def test_a_hint_that_a_mask_is_causal_must_be_true(window):
    def forward(x, stack):
        age = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        return stack(x, mask=(age < 0) | (age > window), is_causal=True)

    layer = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True, norm_first=True)
    model = Apply(forward, nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)).eval()
    if window == math.inf:
        assert limit_after_checking(model, max_length=64) == 64
    else:
        with pytest.raises(tw.Unsupported, match="leave `is_causal` out"):
            limit_after_checking(model, max_length=64)


@pytest.mark.parametrize(
    "weights",
    [lambda s: s.to(torch.int32).float().softmax(-1), lambda s: s.softmax(-1, torch.bfloat16)],
)
def test_rounding_the_scores_is_refused(weights):
    def forward(x):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return weights((x @ x.mT).masked_fill(future, -1e4)).float() @ x

    with pytest.raises(tw.Unsupported, match=r"rounds (attention scores )?to torch"):
        limit_after_checking(Apply(forward), max_length=64)


def random_term(choices, leaves, depth):
    """A term, and its value by NumPy."""
    if not depth:
        constant = choices.randint(-9, 9)
        return choices.choice([*leaves, *leaves, (Sum.of(constant), np.array(constant))])
    (a, x), (b, y) = (random_term(choices, leaves, choices.randrange(depth)) for _ in "ab")
    by = choices.randint(1, 5)
    name, terms, value = choices.choice(
        [
            ("add", [a, b], x + y),
            ("sub", [a, b], x - y),
            ("mul", [a, Sum.of(by - 3)], x * (by - 3)),
            ("floor_divide", [a, Sum.of(by)], x // by),
            ("remainder", [a, Sum.of(by)], x % by),
            ("max", [a, b], np.maximum(x, y)),
            ("min", [a, b], np.minimum(x, y)),
            ("abs", [a], abs(x)),
            ("lt", [a, b], (x < y) * 1),
            ("eq", [a, b], (x == y) * 1),
        ]
    )
    return algebra.exact(name, terms), value


def test_simplifying_bounds_and_drift_hold_for_random_terms():
    drifts = 0
    for seed in range(400):
        choices = random.Random(seed)
        gap, early = choices.choice([None, 0, 6]), Variable("early", TIME)
        late = Variable("late", TIME, None if gap is None else early, gap or 0)
        i, j = np.nonzero(np.tri(70, k=70 if gap is None else -gap))
        term, expected = random_term(choices, [(Sum.of(late), i), (Sum.of(early), j)], 5)
        found = evaluate(term, {late: i, early: j})
        assert (found == expected).all(), seed
        assert bounds(term)[0] <= np.min(expected) <= np.max(expected) <= bounds(term)[1], seed
        try:
            pace, period = drift(term).pace, drift(term).period
        except NoFormula:
            continue
        later = evaluate(term, {late: i + period, early: j + period})
        assert np.all(later.astype(int) - found.astype(int) == pace * period), seed
        drifts += 1
    assert drifts > 100
