"""Random networks with Python loops over time in them, and ones that take a block at each call."""

import random

import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.models import random_networks
from tests.support.law import Apply, assert_equal, offline, on_torch, random_cuts, streamed
from tests.support.networks import WIDTHS, Maker, Network, accepted, some_input

ROUNDS = [
    lambda x: enumerate(x.unbind(2)),
    lambda x: enumerate(x.permute(2, 0, 1)),
    lambda x: zip(range(x.shape[2]), x.movedim(2, 0), strict=True),
    lambda x: enumerate([x[..., t] for t in range(x.shape[2])]),
    lambda x: enumerate([piece.squeeze(2) for piece in x.split(1, 2)]),
]
STARTS = [lambda x: None, lambda x: x[..., 0], lambda x: torch.ones(x.shape[:2])]


def in_place(h, frame, t, earlier, layer):
    h = h.clone()
    h[:, :1] *= 0.5
    return h.add_(layer(frame)).tanh_()


STEPS = [
    lambda h, frame, t, earlier, layer: (layer(h) + frame).tanh(),
    lambda h, frame, t, earlier, layer: torch.lerp(h, frame, layer(frame).sigmoid()),
    lambda h, frame, t, earlier, layer: h + (frame - h) / (t + 1),
    lambda h, frame, t, earlier, layer: frame if t % 5 == 2 else 0.7 * h + layer(frame),
    lambda h, frame, t, earlier, layer: frame - 0.5 * earlier(3) if t >= 3 else h,
    lambda h, frame, t, earlier, layer: layer(frame) + (0.6 * earlier(1) if t else 0),
    lambda h, frame, t, earlier, layer: 0.5 * h + frame if 20 < t <= 40 else layer(frame),
    in_place,
]


class LoopMaker(Maker):
    def block(self, channels, keeping_length=False):
        if self.names and self.pick(True, False):
            return super().block(channels, keeping_length)
        self.names.append("loop")
        return self.pick(self.over_frames, self.over_frames, self.over_blocks)(channels)

    def over_frames(self, channels):
        rounds, start, writes = self.pick(*ROUNDS), self.pick(*STARTS), self.pick(True, False)
        steps = [self.pick(*STEPS) for _ in range(self.pick(1, 1, 2))]
        self.waits_longer = True  # some rounds ignore their frame

        def looped(x, layers):
            states, out, y = [start(x)] * len(steps), [], torch.empty_like(x)
            for t, frame in rounds(x):

                def earlier(lag, t=t):
                    return y[..., t - lag] if writes else out[-lag]

                for at, step in enumerate(steps):
                    h = torch.zeros_like(frame) if states[at] is None else states[at]
                    frame = states[at] = step(h, frame, t, earlier, layers[at])
                if writes:
                    y[..., t] = frame
                else:
                    out.append(frame)
            return y if writes else torch.stack(out, 2)

        return Apply(looped, nn.ModuleList(nn.Linear(channels, channels) for _ in steps)), channels

    def over_blocks(self, channels):
        size, out = self.between(2, 5), self.pick(*WIDTHS)
        self.waits_longer = True

        def looped(x, conv):
            frames, level, parts = x.shape[2], 0, []
            for block in F.pad(x, (0, -frames % size)).split(size, 2):
                parts.append(conv(block - level))
                level = block.mean(2, keepdim=True).tanh()
            return torch.cat(parts, 2)[..., :frames]

        return Apply(looped, nn.Conv1d(channels, out, 3, padding=1)), out


def check_network(seed):
    random_networks.check_network(seed, LoopMaker)


def check_blocks(seed):
    """Any network on a fixed window, with a state that each call hands to the next."""
    network, choices = Network(seed), random.Random(seed)
    block = some_input(network, choices)
    size, state = block.shape[2], torch.randn(accepted(network, block).shape[:2])
    hop = choices.choice([size, choices.randint(1, 8), choices.randint(1, size + 5)])

    def step(x, state, network):
        y = network(x) + state[..., None]
        return y, y[..., -1].tanh()

    model, x = Apply(step, network), network.signal(size + 4 * hop + choices.randrange(hop))
    native = tw.compile(model, (block, state), hop=hop, state={1: 1})
    expected = []
    for window in x.unfold(2, size, hop).unbind(2):
        y, state = offline(model, window, state)
        expected.append(y)
    for program in (native, on_torch(native)):
        found = streamed(program.stream(), x, random_cuts(choices, x.shape[2]), out_dim=0)
        assert_equal(found, torch.stack(expected))
