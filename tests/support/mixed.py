"""A model for the tests of both pools and compilers."""

import torch
import torch.nn.functional as F
from torch import nn


class Mixed(nn.Module):
    """Every kind of state: a queue, padded histories, a carry, keys and a fixed input."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(3, 20, 4, 2, 1)
        self.depthwise = nn.Conv1d(20, 20, 3, 1, 2, 2, groups=20, padding_mode="replicate")
        self.rnn, self.up = nn.LSTM(20, 8, batch_first=True), nn.ConvTranspose1d(8, 2, 5, 3)

    def forward(self, x, gain):
        x = self.rnn(self.depthwise(self.down(x).relu() * gain).mT)[0]
        age = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        return self.up(F.scaled_dot_product_attention(x, x, x, (age >= -1) & (age < 5)).mT)
