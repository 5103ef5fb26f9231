"""What capture decides follows from graphs, never from agreement on some data."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, assert_streams, offline

X = torch.randn(1, 3, 40)


def compiled(function, x=X, **options):
    return tw.compile(Apply(function), x, backend="torch", **options)


def longest(program):
    limit = program._interface.model.limit
    return limit and limit.total


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(-8, 8) if x.shape[-1] > 100 else x + 0,
        lambda x: x.nan_to_num() if x.shape[-1] ** 2 > 100**2 else x + 0,
        lambda x: x.clamp(max=50) if x.shape[-1] / 16 > 6.3 else x + 0,
        lambda x: (x.clamp(max=50) if x.shape[-1] > 100 else x + 0) if x.shape[-1] > 60 else x + 0,
    ],
)
def test_a_path_that_only_seems_the_same_ends_the_stream(function):
    program = compiled(function)
    assert longest(program) == 100
    with pytest.raises(tw.BadInput, match="another path"):
        program(100 * torch.randn(1, 3, 101))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(-8, 8) if x.shape[-1] % 7 == 3 else x + 0,
        lambda x: x * 2 if x.shape[-1] == 777 else x + 0,
        lambda x: (x * 2 if x.shape[-1] % 64 == 5 else x + 0) if x.shape[-1] > 500 else x + 0,
    ],
)
def test_a_path_for_some_lengths_is_refused(function):
    with pytest.raises(tw.CaptureError, match=r"another path for \d+ frames.*test_proofs"):
        compiled(function)


@pytest.mark.parametrize("short", [1, 2, 7])
def test_a_path_for_one_short_length_is_an_error_at_the_end(short):
    program = compiled(lambda x: x.clamp(-8, 8) if x.shape[-1] == short else x + 0)
    with pytest.raises(tw.BadInput, match=f"at least {short + 1} frames"):
        program(100 * X[..., :short])


def cropped_if_padded(x):
    n, extra = x.shape[-1], -x.shape[-1] % 4
    if extra:
        x = torch.cat([x, x.new_zeros(1, 3, extra)], -1)
    y = F.avg_pool1d(x, 4).repeat_interleave(4, -1)
    return y[..., :n] if extra else y


@pytest.mark.parametrize(
    "function",
    [
        cropped_if_padded,
        lambda x: (x.contiguous().clone() if x.shape[-1] > 100 else x).sin(),
        lambda x: (
            F.scaled_dot_product_attention(x.mT, x.mT, x.mT, is_causal=bool(x.shape[-1] > 1)).mT
        ),
    ],
)
def test_paths_that_compute_the_same_need_no_bound(function):
    program = assert_streams(function, X, "torch", lengths=[1, 2, 13], max_length=500)
    assert longest(program) in (None, 500)


@pytest.mark.parametrize("frames", [30, 64])
def test_a_threshold_at_or_above_the_example_needs_max_length(frames):
    def scaled(x):
        return x * (2 if x.shape[-1] > 64 else 1)

    x = torch.randn(1, 3, frames)
    assert longest(assert_streams(scaled, x, "torch", max_length=64)) == 64
    with pytest.raises(tw.CaptureError, match="another path for 65 frames"):
        compiled(scaled, x, max_length=256)


def in_blocks(gain):
    def forward(x, rnn):
        parts, state, count = [], None, 0
        for start in range(0, x.shape[0], 20):
            y, state = rnn(x[start : start + 20].tanh(), state)
            parts.append(y * gain(start, count, parts))
            count += gain is GAINS["a counter"]
        return torch.cat(parts)

    return Apply(forward, nn.LSTM(2, 3)).eval()


GAINS = {
    "the start": lambda start, count, parts: 2 if start == 14_000 else 1,
    "a counter": lambda start, count, parts: 2 if count == 700 else 1,
    "a list": lambda start, count, parts: 2 if len(parts) == 700 else 1,
}


def test_a_loop_over_blocks_takes_an_example_of_many():
    def forward(x, rnn):
        parts, state = [], None
        for start in range(0, x.shape[0], 20):
            y, state = rnn(x[start : start + 20].tanh(), state)
            parts.append(3 * y)
        return torch.cat(parts, dim=0)

    model, x = Apply(forward, nn.LSTM(2, 3)).eval(), torch.randn(130, 1, 2)
    assert longest(assert_streams(model, x, "torch", time_dim=0)) is None


@pytest.mark.parametrize("name", GAINS)
def test_a_loop_that_can_count_its_rounds_ends_where_it_was_traced(name):
    program = tw.compile(in_blocks(GAINS[name]), torch.randn(9, 1, 2), time_dim=0, backend="torch")
    assert 40 < longest(program) <= 60


def blocks(x):
    return [x[..., at : at + 100].tanh() for at in range(0, x.shape[-1], 100)]


def drops_old_blocks(x):
    parts = []
    for at in range(0, x.shape[-1], 100):
        parts.append(x[..., at : at + 100].tanh())
    return torch.cat(parts[-8:], -1)


def counts_its_blocks(x):
    parts = [x[..., at : at + 100].tanh() for at in range(0, x.shape[-1], 100)]
    return torch.cat(parts, -1) * (2 if len(parts) > 5 else 1)


def numbers_its_blocks(x):
    starts = enumerate(range(0, x.shape[-1], 100))
    return torch.cat([x[..., at : at + 100] * (2 if k > 700 else 1) for k, at in starts], -1)


@pytest.mark.parametrize(
    "function",
    [
        drops_old_blocks,
        counts_its_blocks,
        numbers_its_blocks,
        lambda x: torch.cat(blocks(x)[:9], -1),
    ],
)
def test_blocks_that_are_not_just_joined_end_the_stream(function):
    assert longest(compiled(function)) == 300


def test_blocks_that_a_comprehension_joins_need_no_bound():
    def forward(x):
        return torch.cat([x[..., at : at + 100].tanh() for at in range(0, x.shape[-1], 100)], -1)

    assert longest(compiled(forward)) is None


@pytest.mark.parametrize(
    "alias",
    [
        lambda y: F.dropout(y, 0.1, training=False),
        lambda y: torch.dropout(y, 0.0, True),
        lambda y: torch.einsum("...ct->...tc", y),
        lambda y: y.unsafe_chunk(3, 1)[1],
        lambda y: y.data,
    ],
)
def test_a_write_to_an_alias_counts(alias):
    def forward(x):
        alias(y := 2 * x).clamp_(-10, 10)
        return y

    assert_equal(compiled(forward)(20 * X), forward(20 * X))


def test_a_write_through_a_mask_streams():
    def forward(x):
        y = 2 * x
        y[y < 0] = 0
        y[y.sum(1, keepdim=True).expand_as(y) > 3] = 1.5
        return y

    assert_streams(forward, X, "torch")


def test_the_path_that_is_traced_is_the_one_that_runs():
    def clipped(x):
        return x + 0 if torch.compiler.is_exporting() else x.clamp(-10, 10)

    def normalised(x):
        is_loud = not torch.compiler.is_compiling() and x.abs().max() > 10
        return x / x.abs().max() if is_loud else x + 0

    assert_equal(compiled(clipped)(20 * X), clipped(20 * X))
    with pytest.warns(match=r"path for exporting at test_proofs.*tensor's values"):
        compiled(normalised)


def test_a_path_for_exporting_serves_where_the_other_cannot_be_traced():
    def forward(x):
        return x.tanh() if torch.compiler.is_exporting() else torch.from_numpy(x.numpy()).tanh()

    with pytest.warns(match="path for exporting"):
        assert_streams(forward, X, "torch")


def test_a_bare_squeeze_needs_two_frames_if_axes_are_named_later():
    program = compiled(lambda x: x.mT.squeeze().cumsum(0).reshape(1, -1, 3).mT)
    with pytest.raises(tw.BadInput, match="drops the time axis"):
        program(X[..., :1])


def rescales_on_failure(x):
    try:
        assert x.abs().max() < 10
    except AssertionError:
        x = x / 32768
    return 2 * x


def changes_on_two_flags(x):
    is_loud, is_offset = bool(x.max() > 9), bool(x.mean().item() > 9)
    return x * (2 if is_loud and is_offset else 1)


@pytest.mark.parametrize("function", [rescales_on_failure, changes_on_two_flags])
def test_a_branch_on_values_is_refused_however_it_is_spelled(function):
    with pytest.raises(tw.CaptureError, match=r"tensor's values at test_proofs"):
        compiled(function)


def test_checks_and_reports_that_change_no_result_stream(capsys):
    def checked(x):
        for _ in range(6):
            if x.isnan().any():
                raise ValueError(f"NaN beside {x.max():.2f}")
            x = x.tanh()
        if x.min() < -2:
            print("too low")
        F.mse_loss(x, x.detach())
        return x

    assert_streams(checked, X, "torch")
    assert not capsys.readouterr().out


def test_a_buffer_that_is_only_written_blocks_nothing():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x.sin()

    model = Counting()
    assert_equal(tw.compile(model, X, backend="torch")(X), X.sin())
    assert model.calls == 0


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(
    "block", [lambda: torch.autocast("cpu", enabled=False), torch.enable_grad, torch.no_grad]
)
def test_writes_within_blocks_count(block, is_exported):
    def forward(x):
        y = x * 2
        with block():
            y[:, 0] = 0
            with torch.autocast("cpu", enabled=False):
                y += 1
        return y

    model = Apply(forward)
    if is_exported:
        model = torch.export.export(model, (X,), dynamic_shapes=[({2: torch.export.Dim.AUTO},)])
    assert_equal(tw.compile(model, X, backend="torch")(X), forward(X))


def test_autocast_that_rounds_is_refused():
    def forward(x):
        with torch.autocast("cpu"):
            return (torch.ones(3, 3) @ x).float()

    with pytest.raises(tw.Unsupported, match="bfloat16"):
        compiled(forward)


def test_a_float64_example_stays_float64_if_the_model_takes_it():
    stamps = 1.7e9 + torch.rand(1, 1, 24, dtype=torch.float64).cumsum(-1)
    assert_streams(lambda x: x.diff(), stamps)
    assert_streams(Apply(lambda x, f: f(x.diff().float()), nn.Conv1d(1, 2, 2)), stamps, "torch")
    conv = nn.Conv1d(3, 2, 2)
    assert_equal(tw.compile(conv, X.double().numpy(), backend="torch")(X), offline(conv, X))


def test_a_size_that_floats_round_is_right_or_refused():
    def frames(count):
        return lambda x: F.avg_pool1d(F.pad(x, (0, 160)), 160)[..., : count(x.shape[-1])]

    x = torch.randn(1, 1, 1600)
    with pytest.raises(tw.Unsupported, match=r"size in floats.*integers"):
        compiled(frames(lambda n: int(n / 16000 * 100)), x)
    assert longest(compiled(frames(lambda n: int(n / 320 * 2)), x)) is None


@pytest.mark.parametrize(
    "function", [lambda x: x * (5000 // x.shape[-1]), lambda x: x + 100 % x.shape[-1]]
)
def test_a_number_that_only_settles_for_long_inputs_is_refused(function):
    with pytest.raises(tw.CaptureError, match="divide by the length"):
        compiled(function)


def test_a_number_that_has_settled_by_the_example_needs_that_length():
    program = assert_streams(lambda x: F.pad(x, (0, 20 // x.shape[-1])), X, "torch", lengths=[21])
    with pytest.raises(tw.BadInput, match="at least 21 frames"):
        program(X[..., :20])


def test_a_branch_on_a_quotient_of_the_length_is_found_exactly():
    def scaled(x):
        return x * 2 if 100_000 // x.shape[-1] > 3 else x + 0

    with pytest.raises(tw.CaptureError, match="another path for 25001 frames"):
        compiled(scaled, max_length=30_000)
