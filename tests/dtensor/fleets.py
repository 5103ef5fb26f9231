"""The model and the input of the fleets, in the tests and in the fixture."""

import functools

import torch
from torch import nn

import tickwise as tw
from tests.support.law import Apply

STREAMS, FRAMES = 8, 61
X = torch.randn(STREAMS, 2, FRAMES, generator=torch.Generator().manual_seed(0))


def network(seed=0):
    """Has look-ahead, a stride, histories and a recurrence."""
    torch.manual_seed(seed)
    layers = nn.Conv1d(2, 4, 5, 2, 2), nn.GRU(4, 3, batch_first=True), nn.Conv1d(3, 2, 3, 1, 2, 2)
    return Apply(lambda x, a, rnn, b: b(rnn(a(x).mT)[0].mT), *layers).eval()


@functools.cache
def compiled(backend="native", seed=0):
    return tw.compile(network(seed), X[:1], backend=backend)
