"""An LSTM written as a Python loop, beside the stream of the same `nn.LSTM`, on one thread."""

import numpy as np
import torch
from published import best_seconds
from torch import nn

import tickwise as tw
from tickwise.runtime.explain import table

FRAMES = 2048
SIZES = [(1, 16), (40, 64), (128, 256)]  # of the input and of the state


class Layer(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x)[0]


class Cell(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state, out = None, []
        for frame in x:
            state = self.cell(frame, state)
            out.append(state[0])
        return torch.stack(out)


class ByHand(nn.Module):
    """One product of the input and the state side by side."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.gates, self.width = nn.Linear(inputs + width, 4 * width), width

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = c = x.new_zeros(1, self.width)
        y = x.new_zeros(len(x), 1, self.width)
        for t in range(len(x)):
            admit, keep, new, show = self.gates(torch.cat([x[t], h], 1)).chunk(4, 1)
            c = keep.sigmoid() * c + admit.sigmoid() * new.tanh()
            y[t] = h = show.sigmoid() * c.tanh()
        return y


def measure(inputs: int, width: int, chunk: int) -> list[str]:
    x = np.random.default_rng(0).normal(size=(chunk, 1, inputs)).astype(np.float32)
    example = torch.zeros(20, 1, inputs)
    streams = [
        tw.compile(kind(inputs, width), example, time_dim=0, chunk=chunk).stream()
        for kind in (Layer, Cell, ByHand)
    ]
    runs = [lambda s=s: [s.push(x) for _ in range(FRAMES // chunk)] for s in streams]
    layer, *loops = best_seconds(runs)
    ratios = [f"{seconds / layer:.2f}" for seconds in loops]
    return [str(inputs), str(width), str(chunk), f"{1e6 * layer / FRAMES:.2f}", *ratios]


if __name__ == "__main__":
    rows = [measure(*sizes, chunk) for sizes in SIZES for chunk in (1, 64)]
    header = ["inputs", "state", "chunk", "nn.LSTM, us per frame", "LSTMCell loop", "by hand"]
    print(table(header, rows, right=range(6)))
