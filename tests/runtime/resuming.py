"""Checks one random network that is resumed from a snapshot after every push."""

import random

import torch

import tickwise as tw
from tests.support.law import assert_equal, offline, on_torch, random_cuts
from tests.support.networks import MAX_LENGTH, Network, some_input


def check_network(seed):
    """After every push, the stream moves to another back end or into a pool."""
    model, choices = Network(seed), random.Random(seed)
    x = some_input(model, choices)
    native = tw.compile(model, x, chunk=choices.choice([None, 1, 5]), max_length=MAX_LENGTH)
    pools = [native.pool(), on_torch(native).pool()]
    snapshot, parts, done = native.stream().snapshot(), [], 0
    for frames in [1, 1, 1, *random_cuts(choices, x.shape[-1] - 3)]:
        pool = choices.choice(pools)
        stream = pool.resume(snapshot)
        parts += pool.push([stream], [x[..., done : done + frames]])
        snapshot, done = pool.snapshot(stream), done + frames
        pool._discard(stream)
    assert_equal(torch.cat([*parts, native.resume(snapshot).flush()], -1), offline(model, x))
