"""Attention within segments that keep copies of their right context, and a bank of summaries.

This is Emformer's layout: all three kinds of frame lie one after another on one axis.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_streams

SEGMENT, RIGHT, LEFT, BANK = 4, 2, 6, 2


def strip(rows, spans):
    """`spans` has, for each kind of key, where it is seen from and up to, and its length."""
    makers = [torch.zeros, torch.ones, torch.zeros] * len(spans)
    widths = [n for start, stop, size in spans for n in (start, stop - start, size - stop)]
    return torch.cat([make(rows, n) for make, n in zip(makers, widths, strict=True)], 1)


def visible(frames, count):
    contexts, own, summaries = [], [], []
    for at in range(count):
        memory = max(at - BANK, 0), at, count - 1
        context = at * RIGHT, (at + 1) * RIGHT, count * RIGHT
        near = max(at * SEGMENT - LEFT, 0), min((at + 1) * SEGMENT, frames), frames
        contexts.append(strip(RIGHT, [memory, context, near]))
        own.append(strip(min(SEGMENT, frames - at * SEGMENT), [memory, context, near]))
        summaries.append(strip(1, [(0, 0, count - 1), context, near]))
    return torch.cat([torch.cat(rows) for rows in (contexts, own, summaries)]) > 0


def segmented(x, layers):
    frames = x.shape[0] - RIGHT
    count = math.ceil(frames / SEGMENT)
    copies = [x[at * SEGMENT : at * SEGMENT + RIGHT] for at in range(1, count)]
    copies.append(x[frames:])
    context, y, mask = torch.cat(copies), x[:frames], visible(frames, count)
    bank = None
    for layer in layers:
        means = F.avg_pool1d(y.T, SEGMENT, ceil_mode=True).T
        bank = means[:-1] if bank is None else bank
        query = layer(torch.cat([context, y, means])).chunk(3, 1)[0]
        _, key, value = layer(torch.cat([bank, context, y])).chunk(3, 1)
        z = (query @ key.T).masked_fill(~mask, -1e8).softmax(-1) @ value
        both = (z[:-count] + torch.cat([context, y])).tanh()
        context, y, bank = both[: len(context)], both[len(context) :], z[-count:][:-1]
    return y


def test_it_streams_at_any_length_and_layers_add_no_delay():
    model = Apply(segmented, nn.ModuleList(nn.Linear(3, 9) for _ in range(2)))
    program = assert_streams(model, torch.randn(45, 3), time_dim=0, lengths=[3, 6, 7, 8])
    assert program.lookahead == SEGMENT - 1 + RIGHT


def test_queries_attend_to_keys_of_another_rate():
    def model(x):
        keys = F.avg_pool1d(x.T, 3, ceil_mode=True).T
        age = torch.arange(len(x))[:, None] // 3 - torch.arange(len(keys))
        return F.scaled_dot_product_attention(x, keys, keys, (age >= 0) & (age < 4))

    assert assert_streams(model, torch.randn(40, 3), time_dim=0, lengths=[1, 5]).lookahead == 2


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.cat([x, x.sin()]),
        lambda x: torch.cat([x.sin(), x]).cumsum(0)[len(x) :],
        lambda x: torch.cat([x.sin(), x])[len(x) - 1 : -1],
    ],
)
def test_the_parts_of_a_joined_sequence_must_not_mix(model):
    with pytest.raises(tw.NotStreamable, match="one sequence after another"):
        tw.compile(Apply(model), torch.randn(20, 3), time_dim=0)
