"""`Program.as_module`: programs as layers of another model, against the models they came from."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.importers.onnx.files import export
from tests.support.law import Apply, assert_equal, assert_streams, offline, streamed


def test_a_file_a_saved_program_and_torch_code_make_one_stream(tmp_path, backend):
    front = nn.Sequential(nn.Conv1d(2, 4, 5, 3, 2), nn.Tanh()).eval()
    back = Apply(
        lambda x, gain, rnn: gain * rnn(F.pad(x, (1, 2)).mT)[0], nn.GRU(4, 3, batch_first=True)
    )
    x, gain = torch.randn(1, 2, 50), torch.randn(3)
    first = tw.compile(export(front, x, tmp_path / "front.onnx", "legacy"), x)
    tw.compile(back.eval(), (front(x), gain), time_dim=(2, None)).save(tmp_path / "back.tick")

    def forward(x, front, back):
        return back(front(x[..., 1:]).relu()[..., ::2], gain)

    chain = Apply(forward, first.as_module(), tw.load(tmp_path / "back.tick").as_module())
    program = assert_streams(chain, x, backend, out_dim=1, lengths=[9, 31])
    assert_equal(program(x), offline(Apply(forward, front, back), x))


def test_block_models_follow_one_another():
    first, second = nn.Conv1d(1, 3, 7), nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    embed = tw.compile(first, torch.zeros(1, 1, 7), hop=2, out_time_dim=2)
    score = tw.compile(second, torch.zeros(1, 3, 4), hop=1)
    chain, x = nn.Sequential(embed.as_module(), score.as_module()), torch.randn(1, 1, 40)
    expected = torch.stack([second(each) for each in first(x)[..., ::2].unfold(2, 4, 1).unbind(2)])
    assert_equal(streamed(tw.compile(chain, x).stream(), x, [3, 30, 7], 2, 0), expected.detach())
    assert tw.check(chain, x).ok


def test_limits_and_checks_of_the_inner_program_hold():
    def forward(ids, table):
        return F.scaled_dot_product_attention(*[table(ids)] * 3, is_causal=True)

    ids = torch.zeros(1, 8, dtype=torch.int64)
    inner = tw.compile(Apply(forward, nn.Embedding(5, 4)), ids, max_length=10).as_module()
    program = tw.compile(inner, ids)
    for wrong in (ids + 5, ids.repeat(1, 2)):
        with pytest.raises(tw.BadInput):
            program.stream().push(wrong)


def test_time_on_another_axis_is_refused():
    inner = tw.compile(nn.Conv1d(4, 4, 3), torch.zeros(4, 9)).as_module()
    with pytest.raises(tw.Error, match="time_dim"):
        tw.compile(
            Apply(lambda x, inner: inner(x @ torch.ones(3, 9)), inner), torch.ones(4, 3), time_dim=0
        )


def test_copies_outlive_the_original():
    inner, x = tw.compile(nn.AvgPool1d(2), torch.zeros(1, 8)).as_module(), torch.randn(1, 6)
    copies = copy.deepcopy(inner), pickle.loads(pickle.dumps(inner))
    del inner
    for each in copies:
        assert_equal(each(x), F.avg_pool1d(x, 2))
