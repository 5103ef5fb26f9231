"""Results that PyTorch gives exactly, and on which a comparison may therefore turn."""

import math

import pytest
import torch
import torch.nn.functional as F

import tickwise as tw
from tests.support.law import Apply, on_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_same_values(functions, x):
    model = Apply(lambda x: {name: function(x) for name, function in functions.items()})
    program = tw.compile(model, x)
    for found in (program(x), on_torch(program)(x)):
        torch.testing.assert_close(found, model(x), rtol=0, atol=0, equal_nan=True)


def test_means_divide():
    """For these counts, `n * (1 / n)` is not 1 in float32."""
    functions = {
        "mean": lambda x: torch.stack([x[:, :n].mean(1) for n in (41, 47, 55)]),
        "variance": lambda x: torch.cat([x[:, :41], -x[:, :41]], 1).var(1, unbiased=False),
        "pool": lambda x: F.avg_pool1d(x, 41, 1),
        "pool with edges": lambda x: F.avg_pool2d(x, (5, 11), 1, (0, 5), count_include_pad=False),
        "pool by a divisor": lambda x: F.avg_pool2d(x, (41, 1), divisor_override=41),
        "adaptive pool": lambda x: F.adaptive_avg_pool1d(x.mT[..., :41], 1),
        "uneven adaptive pool": lambda x: F.adaptive_avg_pool1d(x.mT, 2),
        "layer norm": lambda x: F.layer_norm(x.mT[..., :41], [41]),
        "rms norm": lambda x: F.rms_norm(x.mT[..., :41], [41], eps=0),
    }
    assert_same_values(functions, torch.ones(1, 81, 50))


def test_formulas_hit_their_exact_values():
    whole = torch.tensor([[5.0, 8, 20, 0, 3, math.inf], [12, 15, 21, 0, -4, math.nan]])
    x = torch.cat([whole, whole * 2.0**100, whole * 2.0**-100, torch.tensor([[1e8], [0.0]])], 1)
    functions = {
        "hypot": lambda x: torch.hypot(x[0], x[1]),
        "lerp": lambda x: x[0].lerp(x[1] + 1, 1.0),
        "lerp by a tensor": lambda x: x[0].lerp(x[1] + 1, torch.ones_like(x[0])),
        "decimals": lambda x: (x / 7).round(decimals=1),
        "tens": lambda x: (x * 5).round(decimals=-1),
    }
    assert_same_values(functions, x)


def test_narrow_integers_are_promoted_before_any_arithmetic():
    functions = {
        "add": lambda x: torch.add(x.float(), x, alpha=3),
        "sub": lambda x: torch.sub(x.long(), x, alpha=3),
        "rsub": lambda x: torch.rsub(x, x.int(), alpha=3),
        "addcmul": lambda x: torch.addcmul(x.double(), x, x),
        "addcmul of integers": lambda x: torch.addcmul(x.long(), x, x, value=5),
        "isinf": lambda x: x.isinf(),
    }
    assert_same_values(functions, torch.randint(-32768, 32767, (2, 24), dtype=torch.int16))


def test_large_integers_never_pass_through_a_float():
    odd = 2**62 + 1
    functions = {
        "roundings": lambda x: torch.stack([x.floor(), x.ceil(), x.trunc(), x.round()]),
        "power of a number": lambda x: 3 ** (x % 39),
        "power of tensors": lambda x: (x % 9 - 4) ** (x.flip(0) % 40 - 5),
        "large power": lambda x: x**65 + x**0,
        "threshold": lambda x: F.threshold(x, 0.5, 2.0),
        "hardtanh": lambda x: F.hardtanh(x, -(2.0**61), 2.0**61),
        "running extremes": lambda x: x.cummax(1)[0] - x.cummin(0)[0],
        "joined on time": lambda x: torch.cat([x.new_full([2, 1], odd), x], 1),
        "padded on both axes": lambda x: torch.constant_pad_nd(x, [1, 2, 1, 0], -odd),
        "padded by the least": lambda x: torch.constant_pad_nd(x, [1, 0], -(2**63)),
    }
    assert_same_values(functions, torch.randint(-(2**62), 2**62, (2, 24)))
