"""Moving sums of small numbers, whose steps can be worked out by hand."""

import torch
from torch import nn

import tickwise.continual as co


def X(*values):
    return torch.tensor([[values]], dtype=torch.float)


def six():
    return X(1, 2, 3, 4, 5, 6)


def ones(module):
    for name, weight in module.named_parameters():
        nn.init.constant_(weight, 0.0 if "bias" in name else 1.0)
    return module


def K(size, **options):
    """A moving sum."""
    return ones(co.Conv1d(1, 1, size, bias=False, **options))


def values(y):
    return None if y is None else [round(value, 3) for value in y.flatten().tolist()]


def step(net, x):
    return [y if y is None else round(y.item(), 3) for y in map(net.forward_step, x.unbind(2))]


def steps(net, x, **options):
    return values(net.forward_steps(x, **options))


def pad(net, x, **options):
    return steps(net, x, pad_end=True, **options)


def dispatching(first, mapping, second):
    parts = co.Parallel(*first), co.ParallelDispatch(mapping), co.Parallel(*second)
    return co.Sequential(co.Broadcast(2), *parts, co.Reduce("max"))
