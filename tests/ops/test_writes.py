"""Reading and writing at indices that a model computes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_streams


def test_writes_within_each_frame(backend):
    def writes(x):
        best, at = x.topk(2, dim=-1)
        rows, twice = torch.tensor([2, 0]), torch.tensor([1, 3, 1])
        y, z = x.clone(), x.clone()
        y[:, rows, twice[:2]] = best[:, 0]
        z[x > 1] = torch.tensor(7.0)
        parts = [
            torch.zeros_like(x).scatter(-1, at, best.softmax(-1)),
            x.scatter(-1, at[:, :2], 0.5),
            x.scatter_add(-1, at // 2, x),
            x.index_add(-1, twice, x[..., :3], alpha=2),
            x.index_fill(1, -rows, 3.0),
            x[:, rows[:, None], twice].sum((1, 2))[:, None, None] + y + z,
        ]
        return torch.cat(parts, 1)

    assert_streams(writes, torch.randn(9, 3, 4), backend, time_dim=0)


class Cached(nn.Module):
    """Attends to a ring of keys, which it writes at a position that it keeps."""

    def __init__(self, size=4):
        super().__init__()
        self.size = size
        self.register_buffer("keys", torch.zeros(1, 2, 4, 3))
        self.register_buffer("values", torch.zeros(1, 2, 4, 3))
        self.register_buffer("at", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.keys[:, :, self.at % self.size] = x
        self.values.index_copy_(2, self.at % self.size, x.tanh())
        mask = torch.ones(4, 4).tril().bool()[self.at.clamp(max=3)]
        self.at += 1
        return F.scaled_dot_product_attention(x, self.keys, self.values, mask)


def test_a_step_writes_its_cache_at_a_position(backend):
    x = torch.randn(1, 2, 1, 3)
    assert tw.check(Cached(), x, time_dim=2, hop=1, backend=backend, frames=11).ok


def test_a_write_beyond_a_cache_gives_nan():
    program = tw.compile(Cached(9), torch.randn(1, 2, 1, 3), time_dim=2, hop=1, backend="torch")
    y = program(torch.randn(1, 2, 6, 3))
    assert y[:4].isfinite().all() and y[4:].isnan().all()


def test_a_write_along_time_is_refused():
    model = Apply(lambda x: x.index_copy(1, torch.tensor([2]), torch.ones(2, 1)))
    with pytest.raises(tw.Unsupported, match="along time"):
        tw.compile(model, torch.randn(2, 9), backend="torch")


@pytest.mark.parametrize("corners", [False, True])
def test_a_spatial_transformer_warps_each_frame(corners):
    def warp(x):
        grid = F.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=corners)
        return F.grid_sample(x, grid, align_corners=corners)

    assert_streams(warp, torch.randn(6, 2, 4, 5), "torch", time_dim=0)
