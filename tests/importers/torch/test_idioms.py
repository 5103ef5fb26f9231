"""Ways in which the authors of published models write things."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, assert_streams


def sub_bands(x):
    *_, bins, frames = x.shape
    patches = F.unfold(F.pad(x[:, None], (0, 0, 1, 1), mode="reflect"), (3, frames))
    return patches.reshape(1, 3, frames, bins).transpose(2, 3)


def sub_bands_with_time_first(x):
    patches = F.unfold(x.mT[None], (x.shape[-1], 2), padding=(0, 1), stride=(1, 2))
    return patches.reshape(1, x.shape[-1], -1).mT


def framed_by_strides(x):
    x = x[0] * 2
    count = (x.shape[-1] - 6) // 4 + 1
    return x.as_strided((4, count, 6), (x.stride(0), 4, 1)).mT


def added_by_index(x):
    total = (x.shape[-1] - 1) * 2 + 4
    index = torch.arange(total).unfold(0, 4, 2).reshape(-1)
    return x.new_ones(1, total + 3).index_add_(1, index + 1, x.mT.reshape(1, -1), alpha=2)


def alternating_signs(x):
    signs = torch.ones_like(x)
    signs[..., 1::2, ::2] = -1
    return x * signs


def interleaved(x):
    y = x.new_zeros(1, 4, 3 * x.shape[-1])
    y[..., ::3], y[..., 2::3] = x, x.tanh()
    return y


def every_third_doubled(x):
    y = x.clone()
    y[..., 1:-2:3] = 2 * x[..., 1:-2:3]
    return y


def silent_start(x):
    y = x.clone()
    y[..., 1:6:2] = 0
    return y


def cut_to_a_fraction(x):
    count = torch.ceil(torch.as_tensor(2 * x.shape[-1] / 3)).long()
    return F.pad(x, (0, 3)).unfold(-1, 2, 3).flatten(-2)[..., :count]


def two_dimensional_spectra(x):
    x = x.unflatten(1, (2, 2)).repeat(1, 2, 3, 1).cumsum(1).cumsum(2)
    z = torch.fft.rfft2(x, (5, -1), (1, 2), "ortho") * (1 + 2j)
    z = torch.fft.ifftn(torch.fft.fft2(z, dim=(2, 1)) * 1j, dim=(1,))
    return torch.fft.irfft2(z, dim=(1, 2)) + torch.fft.irfft2(z, dim=2)


def moving_average(x):
    edges = x[..., :1].repeat(1, 1, 2), x[..., -1:].repeat(1, 1, 2)
    return F.avg_pool1d(torch.cat([edges[0], x, edges[1]], -1), 5, 1)


def filled_up_with_the_last_frame(x):
    n = x.shape[-1]
    x = torch.cat([x, x[..., n - 1 :].expand(1, 4, -n % 4)], -1)
    return x.unflatten(-1, (-1, 4)).mean(-1)


@pytest.mark.parametrize(
    ("model", "lookahead"),
    [
        (moving_average, 2),
        (filled_up_with_the_last_frame, 3),
        (sub_bands, 0),
        (sub_bands_with_time_first, 0),
        (framed_by_strides, 5),
        (added_by_index, 0),
        (alternating_signs, 0),
        (interleaved, 0),
        (every_third_doubled, None),
        (silent_start, 0),
        (cut_to_a_fraction, None),
        (two_dimensional_spectra, 0),
    ],
)
def test_idiom(model, lookahead):
    program = assert_streams(model, torch.randn(1, 4, 25), lengths=(12, 13, 14))
    assert lookahead in (None, program.lookahead)


@pytest.mark.parametrize(("mode", "lookahead"), [("replicate", 3), ("reflect", 4)])
def test_padding_that_is_cropped_again_adds_no_latency(mode, lookahead, backend):
    def upsample(x, layer):
        return (2 * layer(F.pad(x, (5, 5), mode=mode)))[..., 15:-15]

    model, x = Apply(upsample, nn.ConvTranspose1d(2, 2, 12, 2)), torch.randn(1, 2, 20)
    assert assert_streams(model, x, backend, lengths=(6, 7)).lookahead == lookahead


def in_blocks(carries_state):
    def forward(x, rnn):
        parts, state = [], None
        for start in range(0, x.shape[0], 50):
            y, state = rnn(x[start : start + 50], state if carries_state else None)
            parts.append(y)
        return torch.cat(parts)

    return Apply(forward, nn.GRU(2, 3)).eval()


def test_a_loop_over_blocks_ends_anywhere_if_it_only_bounds_memory():
    model, x = in_blocks(carries_state=True), torch.randn(170, 1, 2)
    stream = tw.compile(model, x[:30], time_dim=0).stream()
    torch.testing.assert_close(stream.push(x), model(x))
    stream.flush()
    model = in_blocks(carries_state=False)
    stream = tw.compile(model, x[:30], time_dim=0).stream()
    torch.testing.assert_close(stream.push(x), model(x)[:150])
    with pytest.raises(tw.BadInput, match="whole blocks of 50 frames"):
        stream.flush()


def test_unbinding_time_and_stacking_it_again_is_no_loop():
    x = torch.randn(2, 100_000)
    assert_equal(tw.compile(Apply(lambda x: torch.stack(x.unbind(1))), x)(x), x.T)


def test_the_last_frame_of_another_sequence_is_no_padding():
    with pytest.raises(tw.NotStreamable, match="keeps the last frames"):
        tw.compile(Apply(lambda x: torch.cat([x, (2 * x)[..., -1:]], -1)), torch.zeros(2, 9))


def test_ranks_with_ties_and_numbers_that_are_not_finite(backend):
    def ranks(x):
        middle = F.pad(x, (2, 1)).unfold(-1, 4, 1).median(-1)[0]
        ends = x.topk(2, 1)[0], x.topk(3, 1, largest=False)[0]
        return torch.cat([middle, *ends, x.sort(1)[0], x.logaddexp(x.flip(1))], 1)

    values = torch.tensor([-torch.inf, -1, 0, 1, 1, 2, 3, torch.inf, torch.nan])
    assert_streams(ranks, values[torch.randint(9, (1, 5, 60))], backend)


def test_small_composites():
    def composites(x):
        pointwise = x.relu().sinc(), x.logit(0.1), torch.special.expit(x), x.logcumsumexp(-1)
        alike = F.cosine_similarity(x.relu(), x[:, :1] + 1)[:, None]
        return torch.cat([*pointwise, x.prod(1, keepdim=True), alike], 1)

    assert_streams(composites, torch.randn(1, 3, 30))


def test_a_mask_that_leaves_a_weight_says_so():
    def attend(x):
        future = torch.ones(x.shape[0], x.shape[0], dtype=torch.bool).triu(1)
        return (x @ x.T).masked_fill(future, -20).softmax(-1) @ x

    with pytest.raises(tw.NotStreamable, match="mask with `-inf`"):
        tw.compile(Apply(attend), torch.zeros(9, 2), time_dim=0, max_length=20)


def test_nested_inputs_count_tensor_by_tensor():
    example = torch.randn(2, 1, 3), (torch.randn(1, 1, 4), torch.randn(1, 1, 4))
    lstm = nn.LSTM(3, 4)
    assert tw.check(lstm, example, time_dim=0, state={1: 1, 2: 2}, backend="torch").ok
