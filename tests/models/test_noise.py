"""Models that draw noise. Its distribution is checked by SciPy, and the rest with noise frozen."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import tickwise as tw
from tests.importers.onnx.cases import case
from tests.importers.onnx.files import run_on
from tests.support.law import Apply, assert_equal, on_torch, streamed
from tests.targets.test_export_c import STRICT, assert_frames, run, time_first

X = torch.zeros(1, 2, 4000)


def every_kind(x):
    drawn = [
        torch.randn(x.shape),
        torch.rand_like(x),
        torch.empty_like(x).normal_(1, 2),
        torch.normal(x + 3, 0.5),
        torch.empty_like(x).uniform_(-1, 3),
        torch.bernoulli(x + 0.3),
        x + torch.rand(1, 2, 1),
    ]
    return torch.cat(drawn)


@pytest.fixture(scope="module")
def program():
    return tw.compile(Apply(every_kind), X[..., :20])


def test_the_numbers_have_their_distributions_and_are_independent(program):
    y = program(X, seed=1).numpy()
    laws = [
        ("norm", ()),
        ("uniform", ()),
        ("norm", (1, 2)),
        ("norm", (3, 0.5)),
        ("uniform", (-1, 4)),
    ]
    for row, (name, parameters) in zip(y, laws, strict=False):
        assert scipy.stats.kstest(row.ravel(), name, parameters).pvalue > 1e-3
    assert y[5].mean() == pytest.approx(0.3, abs=0.02)
    assert np.ptp(y[6], axis=1).max() == 0 < np.ptp(y[6])
    rows = y[:6].reshape(12, -1)
    series = np.vstack([rows[:, 1:], rows[:, :-1], program(X, seed=2)[0, :, 1:]])
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.08


def test_they_depend_on_the_seed_and_the_position_alone(program, tmp_path):
    x, pool = X[..., :50], program.pool()
    expected = program(x, seed=2**64 - 1)
    program.save(tmp_path / "noisy.tick")
    for each in (program, on_torch(program), tw.load(tmp_path / "noisy.tick")):
        assert_equal(streamed(each.stream(seed=2**64 - 1), x, [1, 0, 7, 42]), expected)
    ids = [pool.open(seed=2**64 - 1), pool.open(), pool.open()]
    first, second, third = pool.push(ids, [x[..., :20]] * 3)
    assert_equal(
        torch.cat([first, program.resume(pool.snapshot(ids[0])).push(x[..., 20:])], 2), expected
    )
    assert not torch.equal(second, third)
    program.export_c(tmp_path, "noisy")
    (tmp_path / "x").write_bytes(time_first(x))
    (tmp_path / "seed").write_bytes(b"\xff" * 8)
    run("cc", *STRICT, "noisy.c", "noisy_main.c", "-lm", "-o", "example", cwd=tmp_path)
    run("./example", "x", "seed", "y", cwd=tmp_path)
    assert_frames((tmp_path / "y").read_bytes(), expected)


def test_what_cannot_be_done_with_noise_says_so(program, tmp_path):
    with pytest.raises(tw.BadInput, match="seed: expected"):
        program.stream(seed=-1)
    with pytest.raises(tw.Unsupported, match="draws noise"):
        program.export_onnx(tmp_path / "noisy.onnx")

    def reseeds(x):
        torch.manual_seed(0)
        return x * torch.randn(2, 1)

    with pytest.raises(tw.Unsupported, match="sets torch's seed"):
        tw.compile(Apply(reseeds), X)


def in_a_loop(x):
    kept, out = None, []
    for frame in x.unbind(2):
        kept = torch.randn(1, 2) if kept is None else kept
        fresh = 0.6 * torch.randn_like(frame) + 0.8 * torch.randn(1, 2)
        out.append(torch.cat([frame + fresh, kept]))
    return torch.stack(out, 2)


@pytest.mark.parametrize("kind", ["loop", "blocks", "chained"])
def test_each_round_block_and_part_draws_anew(kind, program):
    model, options = {
        "loop": (in_a_loop, {}),
        "blocks": (lambda x: x + torch.randn(1, 2, 8), {"hop": 8, "out_time_dim": 2}),
        "chained": (lambda x, part: (part(x) - part(x))[:1] / 2**0.5, {}),
    }[kind]
    model = Apply(model, *[program.as_module()] * (kind == "chained"))
    y = tw.compile(model, X[..., :8], **options)(X, seed=0).numpy()
    assert scipy.stats.kstest(y[0].ravel(), "norm").pvalue > 1e-3
    assert all(np.ptp(kept, axis=1).max() == 0 for kept in y[1:])
    assert tw.check(model, X[..., :8], backend="torch", **options).ok


def test_check_freezes_the_noise_on_both_sides(tmp_path):
    model = Apply(lambda x, conv: conv(every_kind(x.sigmoid() / 2)), nn.Conv1d(2, 2, 3))
    onnx_file = case(
        "a = RandomNormalLike<mean = 1.0, scale = 0.5>(x) b = RandomUniform<shape = [4, 1]>() "
        "c = Mul(a, x) y = Add(c, b)"
    )
    for report in tw.check(model, torch.randn(1, 2, 20)), run_on(tw.check, onnx_file, tmp_path):
        assert report.ok and "draws noise" in report.warnings[-1]
