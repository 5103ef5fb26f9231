"""Weights whose values fit a narrow format, and a model that needs every tuned kernel."""

import torch
import torch.nn.functional as F
from torch import nn


def fitting(layer, form):
    """The layer, with weights that this format holds exactly."""
    weight = layer.weight.data
    if form == "int8":
        rows = weight.flatten(1)
        scales = rows.abs().amax(1, keepdim=True) / 127
        codes = (rows / scales).round().to(torch.int8)
        weight.copy_((codes * scales).view_as(weight))
    else:
        weight.copy_(weight.to(getattr(torch, form)))
    return layer


class Tuned(nn.Module):
    """Thin layers, a long filter, images, large and tied matrices, and attention."""

    def __init__(self):
        super().__init__()
        thin = nn.Conv1d(4, 4, 3, dilation=2), nn.Conv1d(4, 2, 1), nn.Conv1d(2, 2, 700)
        self.thin = nn.ModuleList(thin)
        self.paint = fitting(nn.Linear(2, 32 * 6 * 7), "bfloat16")
        self.image = fitting(nn.Conv2d(32, 64, 3, padding=1), "float16")
        self.blur = nn.Conv2d(64, 64, 3, padding=1, groups=64)
        self.large = fitting(nn.Linear(64 * 6 * 7, 70), "bfloat16")
        self.words = fitting(nn.Embedding(45, 70), "int8")
        self.places = fitting(nn.Embedding(45, 70), "float16")

    def forward(self, x):
        near, narrow, long = self.thin
        y = narrow(x + near(F.pad(x, (4, 0))).tanh())
        y = long(F.pad(y, (699, 0)))[0].T
        y = self.blur(self.image(self.paint(y).unflatten(1, (32, 6, 7))).relu())
        y = self.large(y.flatten(1))
        ids = (x[0, 0].abs() * 30).clamp(max=44).long()
        y = (y + 0.1 * self.words(ids) * self.places(ids)).unflatten(1, (2, -1)).transpose(0, 1)
        age = torch.arange(x.shape[2])[:, None] - torch.arange(x.shape[2])
        y = F.scaled_dot_product_attention(y, y, y, (age >= 0) & (age < 40))
        return F.linear(y.transpose(0, 1).flatten(1), self.words.weight).T[None]


def tuned():
    torch.manual_seed(0)
    return Tuned().eval().requires_grad_(False), torch.randn(1, 4, 400)
