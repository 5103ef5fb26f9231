"""The defects of continual-inference 1.2.4, each with the right value. N stands for None."""

import copy
import io
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import tickwise as tw
import tickwise.continual as co
from tests.continual.sums import K, X, dispatching, ones, pad, six, step, steps, values

N = None


def after_a_delay():
    return dispatching([K(3, padding=1), co.Identity()], [1, 0], [co.Identity(), co.Add(2)])


def strided(*sizes):
    return co.BroadcastReduce(*(K(size, padding=size // 2, stride=2) for size in sizes))


def always(branch):
    return co.Conditional(lambda module, x: True, branch)


ROWS = [
    ("F1", after_a_delay, step, six(), [N, 5, 8, 11, 14, 17]),
    ("F1 chunk", after_a_delay, steps, X(1), None),
    ("F2", lambda: co.continual(nn.MaxPool1d(3, 1, 1)), pad, -six(), [-1, -1, -2, -3, -4, -5]),
    (
        "F2 2d",
        lambda: co.MaxPool2d((3, 1), 1, (1, 0)),
        pad,
        -six()[..., None],
        [-1, -1, -2, -3, -4, -5],
    ),
    (
        "F3 max",
        lambda: co.MaxPool1d(2, 1, dilation=2),
        step,
        X(9, 1, 2, 3, 4, 5, 0, 0),
        [N, N, 9, 3, 4, 5, 4, 5],
    ),
    ("F3 average", lambda: co.AvgPool1d(2, 1, dilation=2), steps, six(), [2, 3, 4, 5]),
    (
        "F3 forward",
        lambda: co.AvgPool1d(2, 1, dilation=2),
        lambda m, x: values(m(x)),
        six(),
        [2, 3, 4, 5],
    ),
    (
        "F4 count",
        lambda: co.AvgPool1d(3, 1, 1, count_include_pad=False),
        pad,
        six(),
        [1.5, 2, 3, 4, 5, 5.5],
    ),
    ("F4 ceil", lambda: co.MaxPool1d(4, ceil_mode=True), pad, six(), [4, 6]),
    (
        "F4 divisor",
        lambda: co.AvgPool2d((2, 1), 1, divisor_override=1),
        steps,
        six()[..., None],
        [3, 5, 7, 9, 11],
    ),
    (
        "F4 replicate",
        lambda: K(3, padding=1, padding_mode="replicate"),
        pad,
        six(),
        [4, 6, 9, 12, 15, 17],
    ),
    ("F5 stride", lambda: K(1, stride=2), step, six(), [1, N, 3, N, 5, N]),
    (
        "F5 chunks",
        lambda: K(1, stride=2),
        lambda m, x: [steps(m, c) for c in x.split(3, 2)],
        six(),
        [[1, 3], [5]],
    ),
    ("F5 padding", lambda: K(2, padding=2), pad, six(), [0, 1, 3, 5, 7, 9, 11, 6, 0]),
    ("F6", lambda: strided(5, 3), step, six(), [N, N, 9, N, 24, N]),
    (
        "F6 resnet",
        lambda: strided(3, 1),
        lambda m, x: (steps(m, x), m.delay),
        six(),
        ([4, 12, 20], 1),
    ),
    (
        "F7 centered",
        lambda: co.Residual(K(3), residual_shrink="centered"),
        steps,
        six(),
        [8, 12, 16, 20],
    ),
    ("F7 true", lambda: co.Residual(K(3), residual_shrink=True), pad, six(), [8, 12, 16, 20]),
    (
        "F7 lagging",
        lambda: co.Residual(K(3), residual_shrink="lagging"),
        pad,
        six(),
        [7, 11, 15, 19],
    ),
    ("F7 delay", lambda: co.Delay(1, auto_shrink="centered"), steps, six(), [2, 3, 4, 5]),
    ("F11 pad_end", lambda: always(K(3, padding=1)), pad, six(), [3, 6, 9, 12, 15, 11]),
    ("F11 stride", lambda: always(K(3, stride=2)), lambda m, x: m.stride[0], six(), 2),
    ("F12 used twice", lambda: co.Sequential(*[K(2)] * 2), steps, six(), [8, 12, 16, 20]),
    (
        "F13 in place",
        lambda: co.Residual(co.Sequential(nn.ReLU(inplace=True), K(3, padding=1))),
        steps,
        X(-1, 2, -3, 4),
        [2, 4, 6],
    ),
    ("F14 parameter", lambda: co.Sequential(K(1)), steps, nn.Parameter(six()), [1, 2, 3, 4, 5, 6]),
    (
        "F14 tuple",
        lambda: co.Sequential(co.Reduce("max")),
        steps,
        (six(), six()),
        [1, 2, 3, 4, 5, 6],
    ),
    ("F17 dilation", lambda: K(3, dilation=2), steps, six(), [9, 12]),
    (
        "F17 same",
        lambda: co.continual(ones(nn.Conv1d(1, 1, 3, padding="same"))),
        pad,
        six(),
        [3, 6, 9, 12, 15, 11],
    ),
    (
        "F20",
        lambda: co.Residual(co.continual(nn.ReLU())),
        lambda m, x: values(m(x)),
        six(),
        [2, 4, 6, 8, 10, 12],
    ),
    ("F20 bare", lambda: co.Residual(nn.ReLU()), step, six(), [2, 4, 6, 8, 10, 12]),
]


@pytest.mark.parametrize(
    ("make", "run", "x", "right"), [pytest.param(*row[1:], id=row[0]) for row in ROWS]
)
def test_right_value(make, run, x, right):
    assert run(make(), x) == right


def test_f8_peeking_pads_from_the_frames_that_it_was_given():
    net = K(3, padding=1)
    steps(net, X(1, 2, 3))
    assert pad(net, X(4, 5, 6), update_state=False) == [9, 12, 15, 11]
    assert steps(net, X(4)) == [9]


def test_f9_end_padding_stays_out_of_later_layers():
    net = co.Sequential(K(3, padding=1), K(3, padding=1))
    pad(net, X(1, 2, 3, 4))
    assert steps(net, X(5, 6)) == [27, 36]


def test_f10_the_tail_comes_even_without_new_frames():
    net = co.Sequential(K(2, stride=2), K(3, padding=1))
    assert (steps(net, X(1, 2, 3, 4)), pad(net, X(5))) == ([10], [10])
    layer = K(3, padding=1)
    assert pad(layer, X()) is None
    steps(layer, six())
    assert pad(layer, X()) == [11]


def test_f11_conditional_forgets_and_peeks():
    net = always(K(3))
    assert steps(net, six(), update_state=False) == steps(net, six()) == [6, 9, 12, 15]
    net.clean_state()
    assert steps(net, six()) == [6, 9, 12, 15]


@pytest.mark.parametrize("net", [K(3).eval(), co.Sequential(K(3), nn.ReLU())])
def test_f12_saved_state_stays_as_it_was(net):
    steps(net, X(1, 2, 3))
    state = net.get_state()
    steps(net, X(4, 5, 6))
    net.set_state(state)
    assert steps(net, X(4, 5, 6)) == [9, 12, 15]


def test_f13_layers_that_mix_time_are_refused_or_warn():
    with pytest.raises(tw.NotStreamable, match="Softmax works along time"):
        step(co.Sequential(nn.Softmax(-1)), X(1, 2, 3))
    for layer in (nn.GroupNorm(1, 1), nn.BatchNorm1d(1)):
        with pytest.warns(UserWarning, match="averages over time"):
            steps(co.Sequential(layer), six())


@pytest.mark.parametrize(
    "make", [lambda: K(3), lambda: co.MaxPool1d(2), lambda: co.Delay(1), lambda: co.GRU(1, 1)]
)
@pytest.mark.parametrize("batch", [1, 3])
def test_f14_another_batch_size_is_an_error(make, batch):
    net = make()
    steps(net, torch.cat([six(), 10 * six()]))
    with pytest.raises(tw.BadInput, match="clean_state"):
        net.forward_step(torch.full((batch, 1), 7.0))


def test_f14_a_delay_does_not_round_to_its_first_dtype():
    net = co.Delay(1)
    outputs = [net.forward_step(torch.tensor([[value]])) for value in (1, 2.7, 0)]
    assert values(outputs[2]) == [2.7]


@pytest.mark.parametrize(("frames", "right"), [((10, 10), [10, 10]), ((9, 3, 0.5), [2.999, 2.443])])
def test_f15_retroactive_attention_is_stable(frames, right):
    net = co.RetroactiveMultiheadAttention.build_from(
        ones(nn.MultiheadAttention(1, 1, bias=False)), 2
    )
    assert values([net.forward_step(frame) for frame in X(*frames).unbind(2)][-1]) == right


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (1, {}),
        (2, {}),
        (3, {}),
        (2, {"activation": "gelu"}),
        (1, {"norm_first": True}),
        (3, {"norm_first": True}),
    ],
)
def test_f16_an_encoder_step_is_torchs_on_the_last_window(layers, options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True, **options)
    encoder, x = (
        nn.TransformerEncoder(layer, layers, nn.LayerNorm(4)).eval(),
        3 * torch.randn(2, 4, 12),
    )
    for weight in encoder.parameters():
        nn.init.normal_(weight, 0, 0.5)
    net = co.TransformerEncoder.build_from(encoder, 4)
    expected = torch.stack([encoder(x[:, :, t : t + 4].mT)[:, -1] for t in range(9)], 2)
    assert net.forward_step(x[:, :, 0], update_state=False) is None
    torch.testing.assert_close(net.forward_steps(x, update_state=False), expected)
    torch.testing.assert_close(torch.stack([*map(net.forward_step, x.unbind(2))][3:], 2), expected)
    torch.testing.assert_close(net(x[:, :, :4])[:, :, -1], expected[:, :, 0])


def test_f16_the_factory_keeps_its_activation_and_any_query_index_works():
    gelu = co.TransformerEncoderLayerFactory(4, 2, 8, 0.0, "gelu", sequence_len=4)("single_output")
    relu = co.SingleOutputTransformerEncoderLayer(4, 2, 8, 0.0, sequence_len=4, query_index=1)
    relu.load_state_dict(gelu.state_dict())
    x = torch.randn(1, 4, 4)
    assert (gelu(x) - relu(x)).abs().max() > 1e-3
    torch.testing.assert_close(relu.forward_steps(x), relu(x)[:, :, 1:2])


def test_f17_conversion_keeps_mode_and_dtype_and_refuses_a_backward_pass():
    assert not co.continual(nn.GRU(1, 2, 2, dropout=0.5).eval()).training
    assert co.continual(nn.Conv1d(1, 1, 3).double()).weight.dtype == torch.float64
    with pytest.raises(tw.NotStreamable, match="backwards"):
        co.continual(nn.GRU(1, 2, bidirectional=True))
    with pytest.raises(tw.NotStreamable, match="pools over all time"):
        co.continual(nn.AdaptiveAvgPool1d(1))


@pytest.mark.parametrize(
    "module",
    [
        nn.Identity(),
        nn.Mish(),
        nn.Dropout1d(),
        nn.Flatten(2),
        nn.ConstantPad1d((2, 1), 0.5),
        nn.ConvTranspose1d(2, 3, 5, 2, 1),
        nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"),
    ],
    ids=lambda module: type(module).__name__,
)
def test_f17_whatever_can_stream_converts(module):
    net, x = co.continual(module.eval()), torch.randn(2, 2, 9)
    parts = net.forward_steps(x[:, :, :5]), net.forward_steps(x[:, :, 5:], pad_end=True)
    torch.testing.assert_close(torch.cat(parts, 2), module(x))


def test_f18_an_exported_step_keeps_its_stride():
    net, state, file = K(3, stride=2), None, io.BytesIO()
    for frame in X(1, 2, 3, 4).unbind(2):
        _, state = net._forward_step(frame, state)
    co.onnx.export(
        net, (frame, *co.utils.flatten(state)), file, input_names=["x"], output_names=["y"]
    )
    session, state, found = (
        onnxruntime.InferenceSession(file.getvalue()),
        [s.numpy() for s in state],
        [],
    )
    for t in range(5, 11):
        y, *state = session.run(
            None, {"x": np.float32([[t]]), **{f"s{i}": s for i, s in enumerate(state)}}
        )
        found.append(None if np.isnan(y) else y.item())
    assert found == [12, N, 18, N, 24, N]


def test_f19_call_modes_do_not_leak():
    net = co.Sequential(K(3))
    with co.call_mode("forward_step"):
        with co.call_mode("FORWARD_STEPS"):
            assert values(net.forward(six())) == [6, 9, 12, 15]
        assert net(torch.ones(1, 1)) is None
    with pytest.raises(tw.BadInput):
        net.forward_step(torch.ones(2, 1))
    assert values(net[0](six())) == [6, 9, 12, 15]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_f21_copies_go_on_by_themselves(clone):
    original = nn.Sequential(ones(nn.Conv1d(1, 1, 3)), nn.ReLU())
    net = co.Sequential(co.continual(original), co.Residual(co.MaxPool1d(1)), co.Multiply(0.5))
    net.call_mode = "forward_steps"
    net(X(1, 2))
    assert values(clone(net)(X(3, 4))) == values(net(X(3, 4))) == [6, 9]
    assert values(clone(original)(six())) == [6, 9, 12, 15]


@pytest.mark.parametrize("layer", [co.Conv1d(16, 16, 3), co.GRU(16, 16)])
def test_f22_state_keeps_no_graph_in_eval_mode(layer):
    net = co.Sequential(co.Conv1d(16, 16, 1), layer).eval()
    net.forward_steps(torch.randn(1, 16, 5))
    assert not any(tensor.requires_grad for tensor in co.utils.flatten(net.get_state()))


def test_f22_gradients_are_the_offline_ones_across_chunks():
    net = co.Sequential(K(1), co.MaxPool1d(2, 1), co.GRU(1, 2), co.Conv1d(2, 1, 3, padding=1))
    parts = net.forward_steps(six()[:, :, :4]), net.forward_steps(six()[:, :, 4:], pad_end=True)
    gradients = (
        torch.autograd.grad(y.sum(), list(net.parameters()))
        for y in (torch.cat(parts, 2), net(six()))
    )
    torch.testing.assert_close(*gradients)


def test_f22_a_stream_survives_inference_mode_and_a_new_dtype():
    net = co.Sequential(K(2), co.MaxPool1d(2, 1), co.Delay(1), co.GRU(1, 2))
    expected = net(six()).detach()
    with torch.inference_mode():
        net.forward_steps(six()[:, :, :4])
    torch.testing.assert_close(net.forward_step(six()[:, :, 4]), expected[:, :, 1])
    torch.testing.assert_close(
        net.double().forward_step(six()[:, :, 5].double()).float(), expected[:, :, 2]
    )


def test_f23_positions_wrap_and_containers_assign():
    y = co.RecyclingPositionalEncoding(4, 4).forward_steps(torch.zeros(1, 4, 5))
    assert torch.equal(y[:, :, 4], y[:, :, 0])
    (rnn := co.GRU(1, 1)).warm_up((1, 1))
    assert rnn.get_state() is None
    net, weight = co.Sequential(K(1)), torch.full((1, 1, 1), 2.0)
    net.load_state_dict({"0.weight": weight}, assign=True)
    assert net[0].weight.data_ptr() == weight.data_ptr()
