"""Random networks on [batch, channels, time], drawn from everything that streams."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.law import Apply, offline

WIDTHS = (1, 1, 1, 2, 3, 4, 6, 8, 12, 17, 24, 33)
MAX_LENGTH = 400


class Network(nn.Sequential):
    """Also knows its input's shape, and whether its latency can be told from its outputs."""

    def __init__(self, seed, maker=None):
        super().__init__()
        torch.manual_seed(seed)
        maker = (maker or Maker)(random.Random(seed))
        self.batch, self.channels = maker.pick(1, 1, 1, 2), maker.pick(*WIDTHS)
        channels = self.channels
        for _ in range(maker.pick(1, 2, 3, 4, 5)):
            block, channels = maker.block(channels)
            self.append(block)
        self.names, self.waits_longer = maker.names, maker.waits_longer
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm1d):
                layer.running_mean.normal_()
                layer.running_var.uniform_(0.5, 2)
            if isinstance(layer, nn.BatchNorm1d | nn.LayerNorm | nn.GroupNorm):
                nn.init.uniform_(layer.weight, 0.5, 1.5)
                nn.init.normal_(layer.bias)
        self.eval().requires_grad_(False)

    def signal(self, frames):
        return torch.randn(self.batch, self.channels, frames)


def on_frames(layer):
    """Applies a layer for [batch, time, channels]."""
    return Apply(lambda x, layer: layer(x.transpose(1, 2)).transpose(1, 2), layer)


class Maker:
    """Each block method takes its input's channels, and gives a module and its output's."""

    def __init__(self, choices):
        self.choices, self.names = choices, []
        self.rate = 1  # kept near 1, so that short inputs stay long enough
        self.waits_longer = False  # than its data demands, in a way that the docs state

    def pick(self, *options):
        return self.choices.choice(options)

    def between(self, low, high):
        return self.choices.randint(low, high)

    def stride(self):
        step = self.pick(1, 1, 2, 3) if self.rate > 1 / 4 else 1
        self.rate /= step
        return step

    def factor(self):
        up = self.pick(1, 2, 2, 3, 4) if self.rate < 3 else 1
        self.rate *= up
        return up

    def groups(self, channels):
        groups = self.pick(
            1, 1, *(g for g in range(1, channels + 1) if channels % g == 0), channels
        )
        return groups, groups * self.pick(1, 1, 2, 3) if groups > 1 else self.pick(*WIDTHS)

    def block(self, channels, keeping_length=False):
        kinds = [self.causal, self.same, self.pointwise, self.norm, self.recurrent, self.branches]
        kinds += [self.running, self.attention, self.linear, self.over_frequency, self.unet]
        kinds += [self.shifted]
        if not keeping_length:
            kinds += [self.conv, self.conv, self.transposed, self.upsample, self.pool, self.pad]
            kinds += [self.crop, self.unfold, self.fold, self.spatial, self.spatial, self.embed]
        kind = self.pick(*kinds)
        self.names.append(kind.__name__)
        return kind(channels)

    def padding_mode(self, zeros):
        mode = self.pick(zeros, zeros, "reflect", "replicate")
        self.waits_longer |= mode != zeros
        return mode

    def conv(self, channels):
        groups, out = self.groups(channels)
        options = (
            self.between(1, 5),
            self.stride(),
            self.between(0, 3),
            self.pick(1, 1, 2, 3),
            groups,
        )
        layer = nn.Conv1d(channels, out, *options, padding_mode=self.padding_mode("zeros"))
        wrap = self.pick(nn.utils.parametrizations.weight_norm, *[lambda layer: layer] * 4)
        return wrap(layer), out

    def causal(self, channels):
        size, gap, (groups, out) = self.between(2, 4), self.pick(1, 2, 4), self.groups(channels)
        left = (size - 1) * gap
        conv = nn.Conv1d(channels, out, size, dilation=gap, groups=groups)
        idiom = self.pick(
            lambda x, conv: conv(F.pad(x, (left, 0))),
            lambda x, conv: conv(F.pad(x, (left, left)))[..., :-left],
            lambda x, conv: conv(torch.cat([x.new_zeros(*x.shape[:2], left), x], -1)),
            lambda x, conv: conv(F.pad(x, (left, 0), value=0.5).tanh()),
        )
        return Apply(idiom, conv), out

    def same(self, channels):
        groups, out = self.groups(channels)
        return nn.Conv1d(channels, out, self.between(1, 6), 1, "same", self.pick(1, 2), groups), out

    def transposed(self, channels):
        up, size, gap = self.factor(), self.between(1, 7), self.pick(1, 1, 1, 2)
        groups, out = self.groups(channels)
        crop, extra = self.between(0, size // 2 + 1), self.between(0, up - 1)
        self.waits_longer |= size < up or gap > 1  # some outputs are then the bias alone
        return nn.ConvTranspose1d(channels, out, size, up, crop, extra, groups, True, gap), out

    def upsample(self, channels):
        up, mode = self.factor(), self.pick("nearest", "linear", "linear", "repeat")
        if mode == "repeat":
            return Apply(lambda x: x.repeat_interleave(up, -1)), channels
        return nn.Upsample(scale_factor=up, mode=mode), channels

    def pool(self, channels):
        size, step, ceil = self.between(1, 5), self.stride(), self.pick(False, False, True)
        pad = self.between(0, size // 2)
        if self.pick(True, False):
            return nn.AvgPool1d(size, step, pad, ceil, self.pick(True, False)), channels
        self.waits_longer = True  # a maximum hides which inputs it looked at
        return nn.MaxPool1d(
            size, step, pad, 1 if ceil or pad else self.pick(1, 2), False, ceil
        ), channels

    def pad(self, channels):
        sides, mode = (self.between(0, 4), self.between(0, 4)), self.padding_mode("constant")
        value = self.pick(0.0, -1.5) if mode == "constant" else None
        return Apply(lambda x: F.pad(x, sides, mode, value)), channels

    def crop(self, channels):
        kept = slice(self.between(0, 3), self.pick(None, -1, -3), self.stride())
        return Apply(lambda x: x[..., kept]), channels

    def shifted(self, channels):
        """A crop that is padded again, beside the frames that it dropped."""
        start, drop = self.between(0, 2), self.between(1, 2)
        left = self.between(0, start + drop)

        def apply(x):
            x = F.pad(x, (0, start + drop)).tanh()
            moved = F.pad(x[..., start:-drop], (left, start + drop - left), value=0.3)
            return (x * moved)[..., : -start - drop]

        return Apply(apply), channels

    def unfold(self, channels):
        size, step = self.between(1, 4), self.stride()
        return Apply(
            lambda x: x.unfold(2, size, step).transpose(2, 3).flatten(1, 2)
        ), channels * size

    def fold(self, channels):
        if channels % 2 == 0 and self.rate < 3 and self.pick(True, False):
            self.rate *= 2
            self.waits_longer = True  # half a frame may be final before the other half
            return on_frames(Apply(lambda x: x.reshape(len(x), -1, channels // 2))), channels // 2
        size = self.stride()

        def folded(x):
            x = F.pad(x, (0, -x.shape[-1] % size))
            return x.unflatten(2, (-1, size)).transpose(2, 3).flatten(1, 2)

        return Apply(folded), channels * size

    def pointwise(self, channels):
        options = [
            nn.ReLU(),
            nn.GELU(),
            nn.SiLU(),
            nn.ELU(),
            nn.Tanh(),
            nn.Sigmoid(),
            nn.Softplus(),
        ]
        options += [nn.PReLU(channels), nn.LeakyReLU(0.2, inplace=True), nn.Mish(), nn.Softmax(1)]
        options += [
            Apply(lambda x: x + x.sin() ** 2),
            Apply(lambda x: torch.where(x > 0, x, x * x)),
        ]
        options += [Apply(lambda x: x * x.mean(1, keepdim=True).sigmoid()), nn.Dropout()]
        layer = self.pick(*options)
        self.waits_longer |= isinstance(layer, nn.ReLU | nn.Softmax)
        return layer, channels

    def norm(self, channels):
        if channels < 4 or self.pick(True, False):
            return nn.BatchNorm1d(channels), channels
        group_norm = Apply(
            lambda x, norm: norm(x.flatten(0, 1)).view_as(x), nn.GroupNorm(1, channels, 0.01)
        )
        norm = self.pick(nn.LayerNorm(channels, 0.01), nn.RMSNorm(channels, 0.01), group_norm)
        return on_frames(norm), channels

    def linear(self, channels):
        out = self.pick(*WIDTHS)
        matrix = nn.Parameter(torch.randn(out, channels) / math.sqrt(channels))
        as_batch = Apply(
            lambda x, f: f(x.reshape(-1, channels)).view(len(x), -1, out), nn.Linear(channels, out)
        )
        options = (
            on_frames(nn.Linear(channels, out)),
            on_frames(as_batch),
            Apply(lambda x, m: m @ x, matrix),
        )
        return self.pick(
            *options, Apply(lambda x, m: torch.einsum("oc,bct->bot", m, x), matrix)
        ), out

    def embed(self, channels):
        if self.names[:-1]:  # rounding computed values would make small errors large
            return self.linear(channels)
        lookup = Apply(
            lambda x, table: table((x[:, 0].nan_to_num().abs() * 3).long() % 7).mT,
            nn.Embedding(7, 5),
        )
        self.waits_longer = True
        return lookup, 5

    def recurrent(self, channels):
        out, layers = self.pick(*WIDTHS), self.pick(1, 1, 2)
        kind, options = self.pick(
            (nn.RNN, {}),
            (nn.GRU, {}),
            (nn.LSTM, {}),
            (nn.GRU, {"bias": False}),
            (nn.LSTM, {"proj_size": out}),
        )
        rnn = kind(channels, out + 2 * ("proj_size" in options), layers, **options)
        return Apply(lambda x, rnn: rnn(x.permute(2, 0, 1))[0].permute(1, 2, 0), rnn), out

    def running(self, channels):
        def running_mean(x):
            return x.cumsum(-1) / torch.arange(1, x.shape[-1] + 1)

        return Apply(
            self.pick(running_mean, lambda x: x.cumsum(2) * 0.2, lambda x: x.cumsum(1) * 0.5)
        ), channels

    def attention(self, channels):
        heads, size = self.pick(1, 2, 3), self.pick(2, 5, 16, 20)
        back, ahead = self.pick(None, 0, 3, 20), self.pick(0, 0, 2)
        by_hand = self.pick(False, False, True)

        def attend(x, project):
            q, k, v = project(x).unflatten(2, (3, heads, size)).permute(2, 0, 3, 1, 4)
            at = torch.arange(x.shape[1])
            age = at[:, None] - at[None, :]
            mask = age >= -ahead if back is None else (age >= -ahead) & (age <= back)
            if by_hand:
                y = (q @ k.mT / math.sqrt(size)).masked_fill(~mask, -math.inf).softmax(-1) @ v
            elif back is None and not ahead:
                y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            else:
                y = F.scaled_dot_product_attention(q, k, v, mask)
            return y.transpose(1, 2).flatten(2)

        return on_frames(Apply(attend, nn.Linear(channels, 3 * heads * size))), heads * size

    def over_frequency(self, channels):
        """Time folded into the batch, and a bidirectional GRU or attention along the other axis."""
        bins, width = self.pick(1, 3, 5), self.pick(2, 4)
        gru = Apply(
            lambda x, gru: gru(x)[0], nn.GRU(2 * width, width, batch_first=True, bidirectional=True)
        )
        mix = self.pick(gru, Apply(lambda x: F.scaled_dot_product_attention(x, x, x)))

        def apply(x, project, mix):
            return mix(project(x).reshape(-1, bins, 2 * width)).reshape(len(x), x.shape[1], -1)

        return on_frames(Apply(apply, nn.Linear(channels, 2 * bins * width), mix)), 2 * bins * width

    def branches(self, channels):
        (a, first), (b, second) = (self.block(channels, keeping_length=True) for _ in range(2))
        if self.pick(True, False):
            return Apply(
                lambda x, a, b: torch.cat([a(x + 0), x, b(x + 0)], 1), a, b
            ), first + channels + second
        gate = nn.Conv1d(second, first, 1)
        return Apply(lambda x, a, b, gate: a(x + 0) * gate(b(x + 0)).sigmoid(), a, b, gate), first

    def unet(self, channels):
        step, width = self.pick(2, 3), self.pick(*WIDTHS)
        down = nn.Conv1d(channels, width, 2 * step - 1, step, step - 1)
        self.rate /= step
        middle, inner = (
            self.block(width, keeping_length=True) if self.rate > 0.1 else (nn.Tanh(), width)
        )
        self.rate *= step
        up = nn.ConvTranspose1d(inner, channels, 2 * step, step)
        start = self.between(0, step)
        path = nn.Sequential(down, middle, up)
        return Apply(lambda x, path: x + path(x)[..., start : start + x.shape[-1]], path), channels

    def spatial(self, channels):
        """A 2-D or 3-D layer, with time on any of its axes."""
        rank, width = self.pick(2, 2, 3), self.pick(1, 2, 4, 17)
        space, at = [self.between(3, 6) for _ in range(rank - 1)], self.between(0, rank - 1)
        kind = self.pick("Conv", "Conv", "Conv", "ConvTranspose", "AvgPool", "MaxPool", "Upsample")
        steps = [self.pick(1, 1, 2) for _ in range(rank)]
        steps[at] = self.factor() if kind in ("ConvTranspose", "Upsample") else self.stride()
        sizes = [self.between(1, 3) for _ in range(rank)]
        pads = [self.between(0, size // 2) for size in sizes]
        if kind == "Upsample":
            mode = self.pick("nearest", "bilinear" if rank == 2 else "trilinear")
            layer = nn.Upsample(scale_factor=tuple(steps), mode=mode)
        elif kind.endswith("Pool"):
            layer = getattr(nn, f"{kind}{rank}d")(sizes, steps, pads)
        else:
            groups, out = self.groups(width)
            layer = getattr(nn, f"{kind}{rank}d")(width, out, sizes, steps, pads, groups=groups)
        self.waits_longer |= kind == "MaxPool" or (
            kind == "ConvTranspose" and sizes[at] < steps[at]
        )
        left = [0] * 2 * rank
        left[2 * (rank - 1 - at)] = self.pick(0, 0, 2)

        def apply(x, project, layer):
            x = F.pad(project(x).unflatten(1, (width, *space)).movedim(-1, 2 + at), left)
            return layer(x).movedim(2 + at, -1).flatten(1, -2)

        block = Apply(apply, nn.Conv1d(channels, width * math.prod(space), 1), layer)
        produced, out = block(torch.zeros(1, channels, 8)).shape[1], self.pick(*WIDTHS)
        return nn.Sequential(block, nn.Conv1d(produced, out, 1)), out


def accepted(model, x):
    """The offline result, or None for a length that the model rejects or crops to nothing."""
    try:
        for block in model:
            if not x.numel():
                return None
            x = offline(block, x)
    except (RuntimeError, ValueError):
        return None
    return x


def some_input(model, choices):
    signals = (model.signal(n) for n in (choices.randint(20, 60), 120, 360))
    return next(x for x in signals if (y := accepted(model, x)) is not None and y.numel())
