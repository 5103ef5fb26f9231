"""The contract: what a stream returns, joined on time, is what the offline model returns."""

import dataclasses
import itertools
import random

import torch
from torch import nn

import tickwise as tw
from tickwise.importers.torch.rehearsal import rehearsal
from tickwise.targets.torch.engine import TorchEngine


class Apply(nn.Module):
    """`function(*inputs, *parts)` as a module that owns its parts."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = parts
        for index, part in enumerate(parts):
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, f"part{index}", part)

    def forward(self, *inputs):
        parts = (getattr(self, f"part{index}", part) for index, part in enumerate(self.parts))
        return self.function(*inputs, *parts)


def offline(model, *inputs):
    with torch.no_grad(), rehearsal(model):
        return model(*(x.clone() for x in inputs))


def assert_equal(found, expected, tolerance=1e-4):
    scale = expected.double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    exact = not expected.is_floating_point()
    torch.testing.assert_close(
        torch.as_tensor(found),
        expected,
        rtol=0,
        atol=0 if exact else tolerance * scale,
        equal_nan=True,
    )


def random_cuts(choices, frames):
    """Chunk lengths that add up to `frames`: empty, single-frame, short and long ones."""
    cuts = []
    while sum(cuts) < frames:
        size = choices.choice([0, 1, 1, 2, 3, choices.randint(1, 9), choices.randint(1, frames)])
        cuts.append(min(size, frames - sum(cuts)))
    return cuts


def pieces(stream, x, cuts, time_dim=-1):
    edges = itertools.pairwise([0, *itertools.accumulate(cuts)])
    return [stream.push(x.narrow(time_dim, a, b - a)) for a, b in edges] + [stream.flush()]


def streamed(stream, x, cuts, time_dim=-1, out_dim=None):
    return torch.cat(pieces(stream, x, cuts, time_dim), time_dim if out_dim is None else out_dim)


def assert_streams(model, x, backend="native", time_dim=-1, out_dim=None, lengths=(), **options):
    """Checks the law on `x` and on its prefixes of these lengths, and returns the program."""
    model = model.eval() if isinstance(model, nn.Module) else Apply(model)
    program = tw.compile(model, x, time_dim=time_dim, backend=backend, **options)
    stream, choices = program.stream(), random.Random(0)
    for frames in (x.shape[time_dim], *lengths):
        part = x.narrow(time_dim, 0, frames)
        for cuts in ([frames], [1] * frames, random_cuts(choices, frames)):
            assert_equal(streamed(stream, part, cuts, time_dim, out_dim), offline(model, part))
    return program


def on_torch(program):
    """The same program on the other back end. Capturing again would double the test's time."""
    engine = TorchEngine(program._interface.machine, "cpu")
    return tw.Program(dataclasses.replace(program._interface, engine=engine), None)
