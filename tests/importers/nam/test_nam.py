"""A `.nam` file equals the PyTorch model that wrote it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.importers.nam.amplifiers import ACTIVATIONS, Causal, WaveNet, array, content, written
from tests.support.law import assert_equal, offline, streamed


def assert_reads(folder, file, model, channels=1, backend="torch", **options):
    program = tw.compile(written(folder, file), backend=backend, **options)
    x = torch.randn(1, channels, 100)
    with torch.no_grad():
        assert_equal(streamed(program.stream(), x, [1, 30, 69]), model(x))
    return program


def standard():
    return WaveNet(
        array(1, 6, 3, head_bias=False), array(6, 3, 1, gated=True, secondary_activation="ReLU")
    )


def test_the_oldest_form(tmp_path, backend):
    model = standard()
    program = assert_reads(tmp_path, model.content(), model, backend=backend)
    assert (program._sample_rate, program.lookahead, program.receptive_field) == (48000, 0, 49)


def test_every_option_of_a_wavenet(tmp_path):
    names = "conv_pre conv_post input_mixin_pre input_mixin_post activation_pre activation_post"
    names = [*names.split(), "layer1x1_post", "head1x1_post"]
    config = array(
        *(1, 4, None),
        condition_size=3,
        bottleneck=2,
        groups_input=2,
        kernel_size=None,
        kernel_sizes=[2, 1, 5],
        gating_mode=["none", "blended", "gated"],
        head1x1={"active": True, "out_channels": 5, "groups": 1},
        head={"out_channels": 2, "kernel_size": 4, "bias": True},
        **{f"{name}_film": {"shift": at % 3 > 0} for at, name in enumerate(names)},
    )
    head = {"channels": 3, "out_channels": 2, "kernel_sizes": [3, 2], "activation": "ReLU"}
    model = WaveNet(config, head=head, condition=WaveNet(array(1, 2, 3)))
    assert_reads(tmp_path, model.content(), model)


@pytest.mark.parametrize(
    ("given", "function", "tolerance"),
    [
        *((name, function, 1e-6) for name, function in ACTIVATIONS.items()),
        ("Fasttanh", torch.tanh, 1e-3),
        ({"type": "LeakyReLU", "negative_slope": 0.3}, nn.LeakyReLU(0.3), 1e-6),
        ({"type": "PReLU", "negative_slopes": [0.25]}, nn.PReLU(), 1e-6),
        ({"type": "LeakyHardtanh", "max_val": 2}, lambda x: 0.01 * x + 0.99 * x.clamp(-1, 2), 1e-6),
    ],
)
def test_activations(tmp_path, given, function, tolerance):
    config = {"channels": 1, "dilations": [1], "batchnorm": False, "activation": given}
    path = written(tmp_path, content("ConvNet", config, torch.tensor([0.0, 1, 0, 1, 0])))
    x = torch.linspace(-5, 5, 101)[None, None]
    assert_equal(tw.compile(path, backend="torch")(x), function(x).detach(), tolerance)


def test_an_lstm_starts_from_its_stored_state(tmp_path):
    lstm, head, (h, c) = nn.LSTM(2, 5, 2), nn.Linear(5, 3), torch.randn(2, 2, 1, 5)
    weights = []
    for at, (inputs, hidden, *biases) in enumerate(lstm.all_weights):
        weights += [torch.cat([inputs, hidden], 1), sum(biases), h[at], c[at]]
    config = {"num_layers": 2, "input_size": 2, "hidden_size": 5, "in_channels": 2}
    file = content("LSTM", config | {"out_channels": 3}, *weights, *head.parameters())
    model = lambda x: head(lstm(x.permute(2, 0, 1), (h, c))[0]).permute(1, 2, 0)  # noqa: E731
    assert_reads(tmp_path, file, model, channels=2)


def test_a_convnet_with_batch_norm(tmp_path):
    model, weights = nn.Sequential(), []
    for inputs, dilation in ((1, 1), (4, 7)):
        conv, norm = Causal(inputs, 4, 2, dilation=dilation, bias=False), nn.BatchNorm1d(4, 0.1)
        stored = [norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data]
        weights += [conv.weight, *(x.uniform_(0.5, 2) for x in stored), torch.tensor(0.1)]
        model.extend([conv, norm, nn.Tanh()])
    config = {"channels": 4, "dilations": [1, 7], "batchnorm": True, "activation": "Tanh"}
    weights += model.append(nn.Conv1d(4, 1, 1))[-1].parameters()
    assert_reads(tmp_path, content("ConvNet", config, *weights), model.eval())


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (2, 3), (2, 1)])
def test_an_impulse_response(tmp_path, inputs, outputs):
    conv = Causal(1, 1, 9)
    config = {"receptive_field": 9, "bias": True, "in_channels": inputs, "out_channels": outputs}

    def model(x):
        return F.pad(conv(x.transpose(0, 1)).transpose(0, 1), (0, 0, 0, outputs - inputs))

    assert_reads(tmp_path, content("Linear", config, conv.weight.flip(2), conv.bias), model, inputs)


def test_a_container_gives_its_largest_model_unless_asked(tmp_path):
    small, large = WaveNet(array(1, 2, 1)), standard()
    entries = [{"max_value": n, "model": x.content()} for n, x in ((0.5, small), (1.0, large))]
    file = content("SlimmableContainer", {"submodels": entries})
    for slim, model in ((None, large), (0.5, large), (0.49, small)):
        assert_reads(tmp_path, file, model, slim=slim)


def test_a_slimmed_wavenet_keeps_its_first_channels(tmp_path):
    slimmable = {"method": "slice_channels_uniform", "kwargs": {"allowed_channels": [2, 4]}}
    full = WaveNet(array(1, 4, 4, slimmable=slimmable), array(4, 4, 1, slimmable=slimmable))
    slim = WaveNet(array(1, 2, 2), array(2, 2, 1))
    for part, whole in zip(slim.parameters(), full.parameters(), strict=True):
        part.data = whole.data[tuple(map(slice, part.shape))]
    assert_reads(tmp_path, full.content(), full)
    assert_reads(tmp_path, full.content(), slim, slim=0.2)
    entries = [{"max_value": 1, "model": full.content()}]
    assert_reads(tmp_path, content("SlimmableContainer", {"submodels": entries}), full, slim=0.2)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["version"], "0.8.0", "version: expected a file version from 0.5.0"),
        (["architecture"], "Transformer", "architecture: expected one of LSTM"),
        (["sample_rate"], "fast", "sample_rate: expected a finite number"),
        (["weights"], [0.5] * 9, "weights: there are 9, but the config needs more"),
        (["weights"], [0.5] * 9999, "weights: there are 9,999, but the config needs"),
        (["weights", 7], float("nan"), r"weights\[7\]: expected a finite number"),
        (["config", "layers"], [], "config.layers: expected a list"),
        (["config", "layers", 1, "channels"], None, r"config.layers\[1\].channels: it is missing"),
        (["config", "layers", 1, "input_size"], 5, r"layers\[1\].input_size: expected 6"),
        (["config", "layers", 0, "dilations", 2], 10**12, r"dilations\[2\]: expected a whole"),
        (["config", "layers", 0, "activation"], "Cube", "activation: expected one of Tanh"),
        (["config", "layers", 0, "activation"], ["Tanh"], "one value for each of 3"),
        (["config", "layers", 0, "groups_input"], 4, "groups_input: expected a number that div"),
    ],
)
def test_a_wrong_field_is_named(tmp_path, path, value, message):
    holder = file = json.loads(json.dumps(standard().content()))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    with pytest.raises(tw.BadInput, match=f"amp.nam: .*{message}"):
        tw.compile(written(tmp_path, file))


def test_files_and_options_that_do_not_fit(tmp_path):
    path = written(tmp_path, standard().content(), "AMP.NAM")
    for options in ({"sample_rate": 44100}, {"slim": 2}, {"hop": 4}, {"example": np.zeros((2, 9))}):
        with pytest.raises(tw.BadInput, match=next(iter(options))):
            tw.compile(path, **options)
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig")
    assert tw.check(path, backend="torch").ok
    path.write_text(text[:-50])
    with pytest.raises(tw.BadInput, match="not whole JSON"):
        tw.compile(path)
    with pytest.raises(tw.BadInput, match="No such file"):
        tw.compile(tmp_path / "other.nam")


def test_the_commands_need_no_torch_and_run_starts_without_a_click(tmp_path):
    model, x = standard(), torch.rand(1, 1, 500) - 0.5
    written(tmp_path, model.content())
    soundfile.write(tmp_path / "guitar.wav", x[0, 0].numpy(), 48000, "FLOAT")
    script = """
import shlex, sys
sys.modules["torch"] = None
from tickwise.cli import main
for line in sys.argv[1:]:
    sys.argv = ["tickwise", *shlex.split(line)]
    try:
        main()
    except SystemExit as end:
        assert not end.code, line
"""
    lines = ["run amp.nam guitar.wav -o out.wav", "explain amp.nam", "check amp.nam"]
    lines += ["compile amp.nam -o amp.tick", "export amp.nam -o c"]
    done = subprocess.run([sys.executable, "-c", script, *lines], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    found, rate = soundfile.read(tmp_path / "out.wav", dtype="float32")
    assert rate == 48000 and (tmp_path / "c" / "amp.c").exists()
    assert_equal(found, offline(model, F.pad(x, (99, 0)))[0, 0, 99:])
    assert_equal(tw.load(tmp_path / "amp.tick")(x), offline(model, x))
