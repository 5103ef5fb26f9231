"""Makes a random nested network, and compares all the ways to run it."""

import random

import torch
from torch import nn

import tickwise.continual as co
from tests.support.law import assert_equal, offline, random_cuts

WIDTH = 3  # channels, everywhere


class Maker:
    def __init__(self, choices):
        self.choices, self.rank = choices, choices.choice([1, 1, 2, 3])

    def pick(self, *options):
        return self.choices.choice(options)

    def layer(self, kind, *args, **options):
        return getattr(co, f"{kind}{self.rank}d")(*args, **options)

    def geometry(self, stride, same):
        """Kernel, stride, padding and dilation that keep the size in space."""
        size, gap = self.pick(1, 3, 5) if same else self.pick(1, 2, 3, 4), self.pick(1, 1, 2)
        padding = size // 2 * gap if same else self.choices.randint(0, size)
        space = self.pick(1, 3)
        rest = self.rank - 1
        return (
            (size, *[space] * rest),
            (stride, *[1] * rest),
            (padding, *[space // 2] * rest),
            (gap, *[1] * rest),
        )

    def conv(self, stride=1, same=True):
        options = {
            "groups": self.pick(1, WIDTH),
            "padding_mode": self.pick("zeros", "zeros", "replicate"),
        }
        return self.layer("Conv", WIDTH, WIDTH, *self.geometry(stride, same), **options)

    def pool(self, stride=1, same=True):
        size, steps, padding, _ = self.geometry(stride, same)
        padding, ceil = (
            (min(padding[0], size[0] // 2), *padding[1:]),
            not same and self.pick(True, False),
        )
        if self.pick(True, False):
            return self.layer("MaxPool", size, steps, padding, ceil_mode=ceil)
        return self.layer("AvgPool", size, steps, padding, ceil, self.pick(True, False))

    def framewise(self):
        options = [nn.Tanh(), nn.SiLU(), co.Add(0.5), co.Delay(self.pick(0, 1, 3)), co.Identity()]
        options += [co.Linear(WIDTH, WIDTH, channel_dim=1), co.Lambda(lambda x: x.flip(1) * 0.7)]
        options += [getattr(nn, f"BatchNorm{self.rank}d")(WIDTH)]
        if self.rank == 1:
            options += [self.pick(co.RNN, co.GRU, co.LSTM)(WIDTH, WIDTH, self.pick(1, 2))]
        return self.pick(*options)

    def branch(self, depth, stride=1):
        """Gives `ceil(T / stride)` frames."""
        if stride > 1:
            parts = [self.pick(self.conv, self.pool)(stride), self.branch(depth)]
            return co.Sequential(*self.choices.sample(parts, 2))
        kinds = [self.conv, self.conv, self.pool, self.framewise]
        nested = [
            self.residual,
            self.branches,
            self.dispatch,
            self.chain,
            self.conditional,
            self.down_up,
        ]
        return self.pick(
            *kinds, *[lambda kind=kind: kind(depth - 1) for kind in nested * (depth > 0)]
        )()

    def chain(self, depth):
        return co.Sequential(*(self.branch(depth) for _ in range(self.pick(1, 2, 3))))

    def residual(self, depth):
        return co.Residual(self.branch(depth), reduce=self.pick("sum", "mul", "max"))

    def branches(self, depth, stride=1):
        parts = [self.branch(depth, stride) for _ in range(self.pick(2, 3))]
        if self.pick(True, False):
            return co.BroadcastReduce(*parts)
        return co.Sequential(
            co.BroadcastReduce(*parts, reduce="concat"),
            self.layer("Conv", len(parts) * WIDTH, WIDTH, 1),
        )

    def dispatch(self, depth):
        first = co.Parallel(self.branch(depth), self.branch(depth))
        mapping = self.pick([1, 0], [0, 0, 1], [[0, 1], 1], [-1, [1, 0, 0]])
        second = [
            co.Sequential(co.Reduce("sum"), self.conv())
            if isinstance(i, list)
            else self.branch(depth)
            for i in mapping
        ]
        return co.Sequential(
            co.Broadcast(),
            first,
            co.ParallelDispatch(mapping),
            co.Parallel(*second),
            co.Reduce("max"),
        )

    def conditional(self, depth):
        choice = self.pick(True, False)
        return co.Conditional(lambda module, x: choice, self.branch(depth), self.branch(depth))

    def transposed(self, size, stride, padding):
        rest = self.rank - 1
        return self.layer(
            "ConvTranspose",
            WIDTH,
            WIDTH,
            (size, *[1] * rest),
            (stride, *[1] * rest),
            (padding, *[0] * rest),
        )

    def down_up(self, depth):
        """Up and down again, which keeps the length."""
        up = self.transposed(*self.pick((4, 2, 1), (2, 2, 0), (6, 2, 2)))
        return co.Sequential(up, self.conv(), self.conv(2))

    def shrinking(self):
        size = (self.pick(3, 5), *[1] * (self.rank - 1))
        shrink = self.pick(True, "centered", "lagging", "leading")
        return co.Residual(self.layer("Conv", WIDTH, WIDTH, size), residual_shrink=shrink)

    def network(self):
        kinds = [
            *[lambda: self.branch(2)] * 3,
            lambda: self.pick(self.conv, self.pool)(self.pick(1, 2, 3), same=False),
            lambda: self.branches(0, stride=2),
            lambda: self.transposed(self.pick(1, 2, 3), 1, self.pick(0, 1)),
            lambda: self.pick(co.Skip(2), co.Delay(1, auto_shrink=True), self.shrinking()),
        ]
        return co.Sequential(*(self.pick(*kinds)() for _ in range(self.pick(1, 2, 3)))).eval()


def joined(parts):
    return torch.cat([part for part in parts if part is not None], 2)


@torch.no_grad()
def check_network(seed):
    torch.manual_seed(seed)
    maker = Maker(choices := random.Random(seed))
    net = maker.network()
    first, stride = net._first_step, net.stride[0]
    x = torch.randn(
        maker.pick(1, 2),
        WIDTH,
        first + 4 * stride + choices.randint(8, 20),
        *[4] * (maker.rank - 1),
    )
    expected = offline(net, x)
    for module in (net, co.compile(net, x[:, :, 0])):
        assert_equal(module.forward_steps(x, pad_end=True, update_state=False), expected)
        outputs = [module.forward_step(frame) for frame in x.unbind(2)]
        assert [t for t, y in enumerate(outputs) if y is not None] == list(
            range(first, x.shape[2], stride)
        )
        found = [y[:, :, None] for y in outputs if y is not None]
        assert_equal(joined([*found, module.forward_steps(x[:, :, :0], pad_end=True)]), expected)
        module.clean_state()
        parts = []
        for chunk in x.split(random_cuts(choices, x.shape[2]), 2):
            module.forward_steps(chunk + 1, choices.random() < 0.5, update_state=False)
            ending = choices.random() < 0.3  # must leave the same state as a plain call
            parts.append(module.forward_steps(chunk, update_state=not ending))
            if ending:
                peeked = module.forward_steps(chunk, pad_end=True, update_state=False)
                torch.testing.assert_close(module.forward_steps(chunk, pad_end=True), peeked)
        assert_equal(joined([*parts, module.forward_steps(x[:, :, :0], pad_end=True)]), expected)
