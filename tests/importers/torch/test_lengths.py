"""Lengths as people compute them."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_streams


class Padded(nn.Module):
    """Pads on the right up to its stride, by an amount that `rule` gives."""

    def __init__(self, rule):
        super().__init__()
        self.rule = rule
        self.stride = nn.Buffer(torch.tensor(4))
        self.kernel = torch.tensor(8)
        self.down, self.up = nn.Conv1d(2, 3, 8, 4), nn.ConvTranspose1d(3, 2, 4, 4)

    def forward(self, x):
        n = x.shape[-1]
        extra = self.rule(self, x, n)
        padded = F.pad(x, (self.kernel - self.stride, 0))
        if extra > 0:
            padded = F.pad(padded, (0, extra))
        return self.up(self.down(padded))[..., :n]


RULES = {
    "math.ceil": lambda m, x, n: math.ceil(n / 4) * 4 - n,
    "int": lambda m, x, n: int(math.ceil(float(n) / 4)) * 4 - n,  # noqa: RUF046
    "numpy": lambda m, x, n: int(np.ceil(n / 4)) * 4 - n,
    "len": lambda m, x, n: -len(x[0, 0]) % 4,
    "buffers": lambda m, x, n: torch.ceil(n / m.stride).long() * m.stride - n,
    "tensor": lambda m, x, n: (torch.tensor(n) + 3).div(4, rounding_mode="floor") * 4 - n,
    "item": lambda m, x, n: (-n % m.stride).item(),
    "int of a tensor": lambda m, x, n: int(torch.as_tensor(-n) % m.stride),
}


@pytest.mark.parametrize("frames", [20, 22])
@pytest.mark.parametrize("name", RULES)
def test_padding_up_to_a_stride(name, frames):
    assert_streams(Padded(RULES[name]), torch.randn(1, 2, frames), "torch", lengths=[3, 13, 16])
    assert not {"int", "float", "len"} & globals().keys()


def test_a_size_that_was_changed_out_of_sight_is_not_trusted():
    def rule(m, x, n):
        extra = -n % m.stride
        extra.view(1).add_(4)
        return extra

    with pytest.raises(tw.CaptureError, match=r"test_lengths.py:\d+ `if extra > 0:`"):
        tw.compile(Padded(rule), torch.randn(1, 2, 22))


@pytest.mark.parametrize("number", [lambda n: n, torch.tensor])
def test_a_branch_that_pads_otherwise_shows_the_line_and_the_rewrite(number):
    def pad(x):
        rest = number(x.shape[-1]) % 4
        return F.pad(x, (0, 4 - rest)) if rest else x

    with pytest.raises(tw.CaptureError, match=r"if rest else x`.*-n % stride"):
        tw.compile(Apply(pad), torch.randn(1, 2, 22))


def test_a_mask_that_hides_the_end_is_no_padding_mask():
    def fade(x):
        n = x.shape[-1]
        return x * (torch.arange(n) < torch.tensor(n).clamp(max=3000))

    with pytest.raises(tw.Error):
        tw.compile(Apply(fade), torch.randn(1, 20))


def test_pre_emphasis_with_an_assertion():
    def emphasise(x):
        assert x.isfinite().all()
        assert not x.isnan().any(), "NaN"
        return torch.cat([x[:, 0].unsqueeze(1), x[:, 1:] - 0.97 * x[:, :-1]], 1)

    assert_streams(emphasise, torch.randn(2, 20), lengths=[1, 2])


def test_max_length_rules_out_a_path_for_longer_inputs():
    model, x = Apply(lambda x: x.cos() if x.shape[-1] > 500 else x.sin()), torch.randn(1, 20)
    with pytest.raises(tw.CaptureError, match="501 frames"):
        tw.compile(model, x)
    with pytest.raises(tw.BadInput, match="another path"):
        assert_streams(model, x, max_length=100)(torch.zeros(1, 501))
