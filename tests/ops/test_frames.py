"""The ops of camera and sensor pipelines, on inputs of `[time, 3, 8, 8]`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_streams

SCALES, ZEROS = torch.tensor([0.1, 0.03, 0.5]), torch.tensor([0, 3, -2], dtype=torch.int32)


def streams(function, x=None, **options):
    x = torch.randn(6, 3, 8, 8) if x is None else x
    assert_streams(
        lambda x: torch.cat([y.flatten(1) for y in function(x)], 1), x, time_dim=0, **options
    )


def test_smooth_resizing():
    sizes = [{"size": (3, 13)}, {"size": (8, 1)}, {"scale_factor": (0.4, 2.3)}]
    kinds = [("bicubic", False), ("bicubic", True), ("bilinear", True)]
    streams(
        lambda x: [
            F.interpolate(x, mode=mode, antialias=smooth, align_corners=corners, **size)
            for (mode, smooth), corners, size in itertools.product(kinds, (False, True), sizes)
        ]
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_warping_by_a_flow_and_by_a_constant_grid(padding):
    still = 2 * torch.randn(1, 4, 5, 2)

    def warped(x):
        grids = 2 * x[:, :2, 1:].permute(0, 2, 3, 1), still.expand(x.shape[0], -1, -1, -1)
        options = itertools.product(grids, ("bilinear", "nearest"), (False, True))
        return [
            F.grid_sample(x[..., 2:], grid, mode, padding, ends) for grid, mode, ends in options
        ]

    streams(warped)


def test_small_linear_algebra(backend):
    def solved(x):
        matrix = (x + 9 * torch.eye(8)).flip(-1)  # so that it has to swap rows
        return [
            torch.linalg.inv(matrix),
            torch.linalg.solve(matrix, x[..., 0]),
            torch.linalg.solve(matrix, x[..., :2, :], left=False),
            0.1 * torch.linalg.cross(x, x.flip(2), dim=1),
        ]

    streams(solved, backend=backend)


def test_indices_of_sorted_entries():
    streams(lambda x: [x.topk(2).indices, x.relu().argsort(dim=1, descending=True, stable=True)])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_shifts_by_every_count(dtype):
    counts, limits = torch.arange(-2, 70).to(dtype), torch.iinfo(dtype)
    x = torch.tensor([limits.min, 0, 1, 77, limits.max], dtype=dtype)[:, None]
    streams(lambda x: [x << counts, x >> counts, x >> 4, x << 3, x >> 1 & 15], x)


def test_fake_quantisation():
    x = 3 * torch.randn(6, 3, 8, 8)
    x[0, :, 0, :4] = torch.tensor([torch.inf, torch.nan, 0.25, 0.75])
    streams(
        lambda x: [
            torch.fake_quantize_per_tensor_affine(x, 0.05, 7, -128, 127),
            torch.fake_quantize_per_tensor_affine(x, SCALES[1], ZEROS[1], 0, 255),
            torch.fake_quantize_per_channel_affine(
                x.nan_to_num().clamp(-9, 9), SCALES, ZEROS, 1, -8, 7
            ),
        ],
        x,
    )


def test_tensor_split():
    streams(
        lambda x: [
            *x.tensor_split(3, 2),
            *x.tensor_split([3, -2], -1),
            x.tensor_split([5, 2], 3)[2],
        ]
    )


def test_diff_that_repeats_an_end():
    streams(lambda x: [x.diff(dim=0, prepend=x[:1]), x.diff(dim=0, append=x[-1:])])


def with_written_weights(write):
    def forward(x, conv):
        write(conv.weight.data, x)
        return conv(x)

    return Apply(forward, nn.Conv1d(2, 2, 3))


def test_weights_that_each_call_masks():
    model = with_written_weights(lambda weight, x: weight.mul_(torch.tensor([1.0, 1, 0])))
    assert_streams(model, torch.randn(1, 2, 20))


@pytest.mark.parametrize(
    "write", [lambda weight, x: weight.mul_(0.5), lambda weight, x: weight.add_(x[0, 0, 0])]
)
def test_weights_that_each_call_changes_are_refused(write):
    with pytest.raises(tw.NotStreamable, match="changes its own state"):
        tw.compile(with_written_weights(write).eval(), torch.randn(1, 2, 20))
