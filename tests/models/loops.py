"""Loops over time as people write them. Each takes `x[1, time, 4]`, and keeps time on axis 1."""

import collections
import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan

from tests.support.law import Apply

STREAMING = {}


def streams(*parts):
    """Each part makes a layer, which the function gets after `x`."""

    def register(function):
        STREAMING[function.__name__] = lambda: Apply(function, *(make() for make in parts)).eval()
        return function

    return register


def linear(inputs=4, outputs=4):
    return lambda: nn.Linear(inputs, outputs)


@streams(linear())
def gated_into_a_tensor(x, gate):
    keep, state, y = gate(x).sigmoid(), torch.zeros(1, 4), torch.zeros_like(x)
    for t in range(x.shape[1]):
        state = keep[:, t] * state + x[:, t]
        y[:, t] = state
    return y


@streams(lambda: nn.LSTMCell(4, 6), linear(6))
def lstm_from_none(x, cell, head):
    state, out = None, []
    for frame in x.unbind(1):
        state = cell(frame, state)
        out.append(head(state[0]))
    return torch.stack(out, 1)


@streams(lambda: nn.ModuleList([nn.GRUCell(4, 4), nn.GRUCell(4, 4)]))
def layers_within(x, cells):
    states, out = [None] * len(cells), []
    for t, frame in enumerate(x.transpose(0, 1)):
        for at, cell in enumerate(cells):
            frame = states[at] = cell(frame, states[at])
        out += [(frame + x[:, t]).unsqueeze(1)]
    return torch.cat(out, dim=1)


@streams(lambda: nn.ModuleList([nn.RNNCell(4, 4), nn.RNNCell(4, 4)]))
def layers_around(x, cells):
    frames = [x[:, t] for t in range(x.size(1))]
    for cell in cells:
        h, later = x.new_zeros(1, 4), []
        for frame in frames:
            later.append(h := cell(frame, h))
        frames = later
    return torch.stack(frames).permute(1, 0, 2)


@streams(lambda: nn.Conv2d(3, 8, 3, padding=1))
def conv_lstm(x, conv):
    h = c = x.new_zeros(1, 2, 2, 2)
    out = []
    for frame in x.unflatten(2, (1, 2, 2)).unbind(dim=1):
        admit, keep, new, show = conv(torch.cat([frame, h], 1)).chunk(4, 1)
        c = keep.sigmoid() * c + admit.sigmoid() * new.tanh()
        h = show.sigmoid() * c.tanh()
        out.append(h)
    return torch.stack(out, 1)


@streams()
def from_the_first_frame(x):
    level = x[:, 0]
    out = [level]
    for t in range(1, x.shape[1]):
        level = 0.9 * level + 0.1 * x[:, t]
        out.append(level)
    return torch.stack(out, 1)


@streams(linear())
def first_frame_within(x, start):
    out, level = [], None
    for frame in x.unbind(1):
        level = start(frame) if level is None else 0.8 * level + frame
        out.append(level - x[:, 0])
    return torch.stack(out, 1)


@streams()
def reads_its_tensor(x):
    y = torch.empty_like(x)
    y[:, 0] = x[:, 0].tanh()
    for t in range(1, x.shape[1]):
        y[:, t] = 0.5 * y[:, t - 1] + x[:, t] - x[:, t - 1]
    return y


@streams()
def direct_form_biquad(x):
    y = torch.zeros_like(x)
    for n in range(x.shape[1]):
        y[:, n] = 0.3 * x[:, n]
        for k, (b, a) in enumerate([(0.2, 0.5), (0.1, -0.25)], 1):
            if n - k >= 0:
                y[:, n] += b * x[:, n - k] + a * y[:, n - k]
    return y


@streams()
def wraps_to_a_zero(x):
    y = torch.zeros_like(x)
    for t in range(x.shape[1]):
        y[:, t] = (y[:, t - 1] + x[:, t]).tanh()
    return y


@streams()
def comb_filter_in_place(x):
    y = x.clone()
    for t in range(7, x.shape[1]):
        y[:, t].add_(y[:, t - 7], alpha=0.7)
    return y


@streams(linear(12))
def window_of_its_outputs(x, mix):
    y = torch.zeros(1, x.shape[1] + 3, 4)
    for t in range(x.shape[1]):
        y[:, t + 3] = mix(y[:, t : t + 3].flatten(1)).tanh() + x[:, t]
    return y[:, 3:]


@streams()
def reads_its_list(x):
    out = []
    for frame in x.unbind(1):
        before = out[-1] if out else 0
        older = out[-3] if len(out) >= 3 else frame
        out.append(frame + 0.5 * before - 0.2 * older)
    return torch.stack(out, 1)


@streams()
def list_with_a_start(x):
    states = [torch.ones(1, 4)]
    for t in range(x.shape[1]):
        states.append(states[t].sin() + x[:, t])
    return torch.stack(states[1:], 1)


@streams()
def complex_state(x):
    state, pole, out = 0, torch.polar(torch.full((4,), 0.9), torch.arange(4.0)), []
    for frame in x.unbind(1):
        state = pole * state + frame
        out.append(state)
    return torch.stack(out, 1).imag


@streams(linear())
def zipped(x, gate):
    h, out = torch.zeros(4), []
    for t, (frame, keep) in enumerate(zip(x[0], gate(x)[0].sigmoid(), strict=True), 1):
        h = keep * h + frame / t
        out.append((h, frame))
    states, frames = zip(*out, strict=True)
    return (torch.stack(states) * torch.stack(list(frames)))[None]


@streams()
def kalman_in_python_floats(x):
    mean, variance, out = torch.zeros(1, 4), 1.0, []
    for frame in x.unbind(1):
        variance += 0.01
        gain = variance / (variance + 0.5)
        mean, variance = mean + gain * (frame - mean), (1 - gain) * variance
        out.append(mean)
    return torch.stack(out, 1)


@streams()
def counts_by_itself(x):
    total, seen, is_first, y = 0, 0, True, torch.zeros_like(x)
    for frame in x.unbind(1):
        total = frame if is_first else total + frame
        is_first = False
        y[:, seen] = total / (seen + 1) * (1 - 0.9 ** float(seen + 1))
        seen = seen + 1
    return y


@streams()
def differs_late(x):
    h, gain, out = torch.zeros(1, 4), 1.0, []
    for t in range(x.shape[1]):
        if t == 70:
            h, gain = torch.zeros(1, 4), 0.5
        h = h + gain * x[:, t] if t % 3 else 0.5 * h
        out.append(h)
    return torch.stack(out, 1)


@streams()
def envelope_follower(x):
    level, y = torch.tensor(0.0), torch.zeros(x.shape[:2])
    for t in range(x.shape[1]):
        size = x[0, t].abs().max()
        if size > level:
            rise = size - level
            level = level + 0.7 * rise
        else:
            level = 0.95 * level
        y[0, t] = level
    return y


@streams()
def in_plain_numbers(x):
    level, out = 0.0, []
    for t in range(x.shape[1]):
        level = max(abs(x[0, t, 0].item()), 0.9 * level)
        out.append(level)
    return torch.tensor(out)[None]


@streams()
def state_in_place(x):
    potential, spikes = torch.zeros(1, 4), []
    for frame in x.unbind(1):
        potential.mul_(0.9)
        potential += frame
        spikes.append(fired := (potential > 1).float())
        potential[:, :2] -= fired[:, :2]
    return torch.stack(spikes, 1)


@streams()
def circular_buffer(x):
    line, out = torch.zeros(5, 4), []
    for t in range(x.shape[1]):
        out.append(x[0, t] + 0.5 * line[t % 5])
        line[t % 5] = out[-1]
    return torch.stack(out)[None]


@dataclasses.dataclass
class Memory:
    fast: torch.Tensor
    slow: dict


@streams()
def state_in_objects(x):
    memory, out = Memory(torch.zeros(1, 4), {"level": torch.ones(1, 4)}), {"y": []}

    def step(frame):
        nonlocal memory
        memory.slow["level"] = 0.9 * memory.slow["level"] + memory.fast
        memory = Memory(frame.tanh(), memory.slow)
        out["y"].append(memory.slow["level"])

    for frame in x.unbind(1):
        step(frame)
    return torch.stack(out["y"], 1)


@streams()
def short_histories(x):
    recent, history, out = collections.deque(maxlen=3), [], []
    for frame in x.unbind(1):
        recent.append(frame)
        history.append(frame.abs())
        if len(history) > 2:
            history.pop(0)
        out.append(sum(recent) / len(recent) + torch.stack(history).amax(0))
    return torch.stack(out, 1)


@streams()
def growing_window(x):
    return torch.stack([x[:, max(0, t - 2) : t + 1].mean(1) for t in range(x.shape[1])], 1)


@streams()
def looks_ahead(x):
    n, h, out = x.shape[1], torch.zeros(1, 4), []
    for t in range(n):
        h = 0.5 * h + x[:, min(t + 1, n - 1) if t + 1 < n else t]
        out.append(h)
    return torch.stack(out, 1)


@streams()
def keeps_every_third(x):
    h, out = torch.zeros(1, 4), []
    for t, frame in enumerate(x.unbind(1)):
        h = 0.5 * h + frame
        if t % 3 == 0:
            out.append(h)
    return torch.stack(out, 1)


@streams()
def two_for_each(x):
    h, out, y = torch.zeros(1, 4), [], torch.zeros(1, 2 * x.shape[1], 4)
    for t in range(x.shape[1]):
        for half in range(2):
            h = 0.5 * h + x[:, t]
            out.append(h)
            y[:, 2 * t + half] = h.cos()
    return torch.stack(out, 1) + y


@streams(lambda: nn.Parameter(torch.randn(200, 4)))
def table_by_step(x, table):
    h, out = torch.zeros(1, 4), []
    for t in range(x.shape[1]):
        out.append(h := (h + x.select(1, t) * table[t]).tanh())
    return torch.stack(out, 1)


@streams(lambda: nn.GRU(4, 4, batch_first=True))
def one_frame_at_a_time(x, gru):
    h, last, out = None, torch.zeros(1, 1, 4), []
    for frame in x.split(1, dim=1):
        last, h = gru(frame + last, h)
        out.append(last)
    return torch.cat(out, 1)


@streams(lambda: nn.MultiheadAttention(4, 2, batch_first=True))
def blocks_with_memory(x, attention):
    n, memory, out = x.shape[1], torch.zeros(1, 1, 4), []
    x = F.pad(x, (0, 0, 0, -n % 4))
    for start in range(0, x.shape[1], 4):
        block = x[:, start : start + 4]
        keys = torch.cat([memory, block], 1)
        out.append(attention(block, keys, keys)[0])
        memory = out[-1].mean(1, keepdim=True)
    return torch.cat(out, 1)[:, :n]


@streams()
def chunk_mask(x):
    n = x.shape[1]
    allowed = torch.zeros(n, n, dtype=torch.bool)
    for row in range(n):
        allowed[row, max((row // 4 - 2) * 4, 0) : min((row // 4 + 1) * 4, n)] = True
    return F.scaled_dot_product_attention(x, x, x, attn_mask=allowed)


@streams()
def mask_by_blocks(x):
    n = x.shape[1]
    bias = torch.full((n, n), -torch.inf)
    for start in range(0, n, 3):
        bias[start : start + 3, max(0, start - 5) : start + 3] = 0
    return (x @ x.mT + bias).softmax(-1) @ x


@streams(linear())
def torchs_scan(x, mix):
    def step(state, frame):
        h = (mix(state["h"]) + frame).tanh()
        return {"h": h}, (h.clone(), frame + 1)

    return sum(scan(step, {"h": torch.zeros(1, 4)}, x, dim=1)[1])


@streams()
def torchs_associative_scan(x):
    def combine(left, right):
        return left[0] * right[0], right[0] * left[1] + right[1]

    return associative_scan(combine, (x.sigmoid(), x), dim=1, combine_mode="generic")[1]


@streams()
def checks_its_state(x):
    h, out = torch.zeros(1, 4), []
    for frame in x.unbind(1):
        h = 0.5 * h + frame
        if not h.isfinite().all():
            raise ValueError("diverged")
        out.append(h)
    return torch.stack(out, 1)


# These differ from the ones above only in how they are traced.
IDIOMS = {}


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


@idiom
def grows_by_cat(x):
    h, first, second = torch.zeros(1, 1, 4), None, torch.tensor([])
    for frame in x.chunk(x.size(1), dim=1):
        h = 0.5 * h + frame
        first = h if first is None else torch.cat([first, h], dim=1)
        second = torch.cat((second, h[0].sin()))
    return first + second


@idiom
def makes_its_lists_within(x):
    out = collections.defaultdict(list)
    for frame in x.unbind(1):
        out["y"].append(frame + 0.5 * out["y"][-1] if out["y"] else frame)
    out["y"].insert(0, torch.ones(1, 4))
    out["y"].pop()
    return torch.vstack(out["y"])[None]


@idiom
def starts_late(x):
    out = [torch.ones(1, 4)]
    for t in range(x.shape[1]):
        if t >= 5:
            out.append(x[:, t])
    return torch.stack(out, 1)


@idiom
def computes_in_python(x):
    gains, gap, out = {"0": 1.0, "1": -2.0}, 1, []
    for t, frame in enumerate(x.unbind(1)):
        print(f"round {t}")
        gap = min(2 * gap, 8)
        wave = math.cos(t / 5) + math.log(t + 1, 3) + round(t / 7) + (t >> 1) + t**11 / 90.0**11
        out.append(frame * gains[str(t % 2)] * [1, 2, 3][t % 3] + wave / gap)
    return torch.stack(out, 1)


@idiom
def catches_errors(x):
    table, out = torch.arange(20.0), []
    for t in range(x.shape[1]):
        try:
            out.append(x[:, t] * table[t] * (1 / (t - 15)))
        except (IndexError, ZeroDivisionError):
            out.append(x[:, t])
    return torch.stack(out, 1)


@idiom
def counts_in_odd_places(x):
    from tests.models import loops

    pinned, loops.rounds, out = torch.zeros(1), 0, []
    pinned.rounds = 0
    for frame in x.unbind(1):
        pinned.rounds += 1
        loops.rounds += 1
        out.append(frame * (pinned.rounds < 70) + (loops.rounds < 50))
    return torch.stack(out, 1)
