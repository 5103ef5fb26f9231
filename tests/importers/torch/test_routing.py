"""Mixtures of experts that sort their rows by expert, and attention with sinks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_streams


def experts(between=F.silu, is_undone=True, descending=False):
    def forward(x, weights, biases):
        shares, chosen = x[:, :4].topk(2, sorted=False)
        keys, order = chosen.reshape(-1).sort(descending=descending)
        ends = torch.histc(keys.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        rows = between(F.grouped_mm(x[order // 2], weights, offs=ends) + biases[keys])
        rows = torch.empty_like(rows).index_copy(0, order, rows) if is_undone else rows
        return (rows.view(len(x), 2, 8) * shares[..., None]).sum(1)

    weights, biases = (nn.Parameter(torch.randn(4, *[8] * n).bfloat16()) for n in (2, 1))
    return Apply(forward, weights, biases), torch.randn(9, 8).bfloat16()


def test_rows_that_are_sorted_and_put_back(backend):
    assert tw.check(*experts(), time_dim=0, backend=backend).ok


@pytest.mark.parametrize(
    "change",
    [
        {"is_undone": False},
        {"descending": True},
        {"between": lambda rows: rows.cummax(0).values},
        {"between": lambda rows: rows * torch.ones_like(rows).float().cumsum(0).sin().bfloat16()},
    ],
)
def test_a_sort_that_shows_in_the_result_is_refused(change):
    with pytest.raises(tw.NotStreamable, match="sort"):
        tw.compile(*experts(**change), time_dim=0, backend="torch")


def test_an_open_order_that_no_result_shows():
    def gate(x):
        best, at = x.topk(3, sorted=False)
        shares = x.exp().gather(1, at) / best.abs().sum(-1, keepdim=True)
        return torch.zeros_like(x).scatter(1, at, 1.0) * shares.sum(1)[:, None]

    assert_streams(gate, torch.randn(9, 7), "torch", time_dim=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda best: best,
        lambda best: (best * torch.arange(3)).sum(-1),
        lambda best: best.sum(1),
        lambda best: (best * best.mT).sum(-1),
    ],
)
def test_an_open_order_that_shows_is_refused(use):
    model = Apply(lambda x: use(x.topk(3, sorted=False).values))
    with pytest.raises(tw.Unsupported, match="leaves the order open"):
        tw.compile(model, torch.randn(9, 3, 7), time_dim=0, backend="torch")


def attend(x, sinks, finish):
    at = torch.arange(x.shape[2])
    scores = (x @ x.mT).masked_fill((at > at[:, None]) | (at < at[:, None] - 3), -torch.inf)
    both = torch.cat([scores, sinks.expand(1, 2, x.shape[2], 1)], -1)
    return finish(both - both.amax(-1, keepdim=True).detach()) @ x


def test_attention_with_sinks(backend):
    sinks = torch.randn(2, 1, 1) + 2
    model = Apply(lambda x: attend(x, sinks, lambda s: s.softmax(-1)[..., :-1]))
    assert_streams(model, torch.randn(1, 2, 9, 3), backend, time_dim=2)


@pytest.mark.parametrize(
    "finish", [lambda s: s.softmax(-1)[..., 1:], lambda s: s.tanh().softmax(-1)[..., :-1]]
)
def test_other_uses_of_sinks_are_refused(finish):
    model = Apply(lambda x: attend(x, torch.ones(2, 1, 1), finish))
    with pytest.raises(tw.Unsupported, match="uses attention scores"):
        tw.compile(model, torch.randn(1, 2, 9, 3), time_dim=2, backend="torch")


def test_a_copy_of_all_rows_for_each_expert():
    weights = torch.randn(3, 4, 4)

    def every_expert(x):
        rows = x.repeat(3, 1) * x[:, :3].T.reshape(-1, 1)
        return torch.bmm(rows.view(3, -1, 4), weights).sum(0)

    assert_streams(every_expert, torch.randn(9, 4), "torch", time_dim=0)
    with pytest.raises(tw.NotStreamable, match="whole sequences"):
        tw.compile(Apply(lambda x: x.repeat(3, 1)), torch.randn(9, 4), time_dim=0)
