"""Random networks that also branch on the length, write in place and compare."""

import contextlib
import random

import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, random_cuts, streamed
from tests.support.networks import MAX_LENGTH, Maker, Network, accepted

BLOCKS = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.enable_grad,
    lambda: torch.autocast("cpu", enabled=False),
]


class MakerWithLogic(Maker):
    may_refuse = False

    def block(self, channels, keeping_length=False):
        if self.pick(True, False):
            return super().block(channels, keeping_length)
        kind = self.pick(self.branch, self.write, self.compare)
        function = kind(channels)
        self.names.append(kind.__name__)
        return Apply(function), channels

    def branch(self, _channels):
        size, edge = self.between(2, 5), self.pick(1, 2, 3, 9, 40, 100)

        def padded_if_needed(x):
            n, extra = x.shape[-1], -x.shape[-1] % size
            if extra > 0:
                x = F.pad(x, (0, extra))
            return F.avg_pool1d(x, size).repeat_interleave(size, -1)[..., :n]

        def checked(x):
            assert x.shape[-1] > 0 and x.isfinite().all()
            return x + 1

        # Each changes only loud values, so that no run on sample data tells it from the other.
        other_paths = [
            lambda x: x.clamp(-20, 20) if x.shape[-1] > 8 * edge else x + 0,
            lambda x: x.clamp(-20, 20) if x.shape[-1] < min(edge, 4) else x + 0,
            lambda x: x.clamp(-20, 20) if x.shape[-1] == edge else x + 0,
        ]
        same_paths = [padded_if_needed, checked, lambda x: x.clone() if x.shape[-1] > edge else x]
        function = self.pick(*other_paths, *same_paths, *same_paths)
        self.may_refuse = self.may_refuse or function in other_paths
        return function

    def write(self, channels):
        block, row, start = self.pick(*BLOCKS), self.between(0, channels - 1), self.between(1, 3)

        def to_row(y, x):
            y[:, row] = 0.5

        def through_a_view(y, x):
            y.mT[..., row].mul_(3).add_(x[:, 0])

        def to_later_frames(y, x):
            y[..., start:] += x[..., :-start]

        def to_all(y, x):
            y += x.sin()
            y.relu_()

        def by_a_mask(y, x):
            y.masked_fill_(y < 0, 0)

        writes = [
            self.pick(to_row, through_a_view, to_later_frames, to_all, by_a_mask) for _ in "ab"
        ]

        def written(x):
            y = x * 2
            with block():
                writes[0](y, x)
            writes[1](y, x)
            return y

        return written

    def compare(self, _channels):
        """A step is only safe on the input itself, which tickwise must round as torch does."""
        continuous = [
            lambda x: x * (x > 0),
            lambda x: torch.where(x >= x.flip(1), x, x.flip(1)),
            lambda x: torch.where((x > -1) & (x != 1) & ~(x > 1), x, x.sign()),
        ]
        steps = [
            lambda x: (x * x - x.square() == 0) + x,
            lambda x: (x * 0.1 * 10 - x > 0).float() + (x * 3 + 0.5).floor(),
            lambda x: ((x > -1e9).float().mean(1, keepdim=True) >= 1) * x,
            lambda x: (2 ** (x.clamp(-9, 9) * 4).round()).log2().floor(),
        ]
        return self.pick(*continuous, *steps * (not self.names))


def check_network(seed):
    """Every fourth runs natively. Only one that has another path may refuse."""
    makers, choices = [], random.Random(seed)
    model = Network(seed, lambda choices: makers.append(MakerWithLogic(choices)) or makers[0])
    signals = (model.signal(n) for n in (choices.randint(4, 60), 120, 360))
    example = next(x for x in signals if (y := accepted(model, x)) is not None and y.numel())
    backend, chunk = "torch" if seed % 4 else "native", choices.choice([None, 1, 7])
    try:
        program = tw.compile(model, example, backend=backend, chunk=chunk, max_length=MAX_LENGTH)
    except tw.CaptureError:
        if not makers[0].may_refuse:
            raise
        return "refused for another path"
    has_other_path = makers[0].may_refuse
    lengths = [choices.randint(1, 6), choices.randint(7, 30), choices.randint(31, 130)]
    for frames in [*lengths, *[1, 2, 3, 9, 40, 100] * has_other_path]:
        x = model.signal(frames)
        is_loud = has_other_path and not any(isinstance(m, nn.RNNBase) for m in model.modules())
        x[..., -1] *= 30 if is_loud and "attention" not in model.names else 1
        if (expected := accepted(model, x)) is None or not expected.numel():
            continue
        with contextlib.suppress(tw.BadInput) if has_other_path else contextlib.nullcontext():
            assert_equal(streamed(program.stream(), x, random_cuts(choices, frames)), expected)
    return "passed"
