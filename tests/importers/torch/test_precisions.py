"""Half-precision and dynamically quantised modules."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import tickwise as tw
from tickwise import checking
from tickwise.importers.torch import oracle

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
OPTIONS = {"time_dim": 1, "backend": "torch"}


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mixed():
    return Net(
        lambda x, conv, norm, rnn, head: head(rnn(norm(conv(x.mT).mT))[0]),
        *(nn.Conv1d(4, 8, 3), nn.LayerNorm(8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 3)),
    ).eval()


def error(found, expected):
    return checking.relative_error(np.asarray(found), expected.detach().float().numpy())


@HALVES
@pytest.mark.parametrize("form", ["half example", "float32 example", "exported"])
def test_a_half_model_is_computed_in_float32(dtype, form):
    model, x = mixed().to(dtype), torch.randn(1, 20, 4).to(dtype)
    if form == "exported":
        model.layers[2] = Net(lambda x: (x.tanh(),))
    expected, given = copy.deepcopy(model).float()(x.float()), model
    if form == "exported":
        given = torch.export.export(model, (x,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    example = x if form == "half example" else x.float()
    y = tw.compile(given, example, **OPTIONS)(x)
    assert y.dtype == torch.float32 and error(y, expected) < 1e-5
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert tw.check(given, example, **OPTIONS)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_half_chunks_can_be_pushed(backend):
    model, x = nn.Linear(4, 3), torch.randint(-9, 9, (1, 8, 4)) / 4
    program = tw.compile(model, x.half().numpy(), time_dim=1, backend=backend)
    for chunk in (x.half(), x.bfloat16(), x.half().numpy()):
        assert error(program.stream().push(chunk), model(x)) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "attention"), [(torch.bfloat16, "sdpa"), (torch.float16, "eager")]
)
def test_a_half_llama_streams(dtype, attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40, num_hidden_layers=1, attn_implementation=attention, **sizes
    )
    llama = transformers.LlamaForCausalLM(config).to(dtype)
    model = Net(lambda ids, lm: lm(ids, use_cache=False).logits, llama).eval()
    ids = torch.randint(40, (1, 12))
    program = tw.compile(model, ids, max_length=32, **OPTIONS)
    assert error(program(ids), copy.deepcopy(model).float()(ids)) < 1e-5
    assert checking.compare(program, *oracle.offline(model, ids, OPTIONS))


@HALVES
def test_constants_and_epsilons_are_those_of_the_half_model(dtype):
    def forward(x, layer, norm):
        large = torch.arange(4097, 4101).to(x.dtype).float() - 4096
        return norm(layer(x) / 64) + large.to(x.dtype) / 4 + 99 * torch.finfo(x.dtype).eps

    model = Net(forward, nn.Linear(4, 4), nn.RMSNorm(4)).to(dtype)
    report = tw.check(model, torch.randn(1, 9, 4), **OPTIONS)
    assert report.max_error < 2 * torch.finfo(dtype).eps, report


def positions(x, **options):
    return torch.arange(x.shape[1], **options)[:, None]


@HALVES
@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x + positions(x, dtype=x.dtype).sin(), "cannot count far"),
        (lambda x: x + (positions(x) * 0.1).to(x.dtype).sin(), "cannot count far"),
        (lambda x: x.cumsum(1), "cannot count far"),
        (lambda x: (x > 0).cumsum(1).to(x.dtype), "cannot count far"),
        (lambda x: x.float().exp().to(x.dtype).float(), "rounds to"),
        (lambda x: x.half().bfloat16().half() * 2, "rounds to"),
        (lambda x: x.view(torch.int16).float(), "view"),
        (lambda x: x.log().nan_to_num(), "pass `posinf`"),
    ],
)
def test_half_precision_that_is_part_of_the_meaning_is_refused(dtype, step, reason):
    model = Net(lambda x, layer: step(layer(x)), nn.Linear(4, 4)).to(dtype)
    with pytest.raises(tw.Unsupported, match=reason):
        tw.compile(model, torch.randn(1, 9, 4), **OPTIONS)


@HALVES
def test_a_running_mean_in_float32_streams(dtype):
    def forward(x, layer):
        return layer(x - (x.float().cumsum(1) / (positions(x) + 1)).to(x.dtype))

    assert tw.check(Net(forward, nn.Linear(4, 4)).to(dtype), torch.randn(1, 9, 4), **OPTIONS)


def test_a_float32_model_may_round_only_its_weights():
    x, layer = torch.randn(1, 9, 4), nn.Linear(4, 4)
    with pytest.raises(tw.Unsupported, match=r"rounds to torch\.float16.*remove the cast"):
        tw.compile(Net(lambda x, f: (x.half() @ f.weight.half()).float(), layer), x, **OPTIONS)
    model = Net(lambda x, f: x @ f.weight.bfloat16().float(), layer.half())
    assert tw.check(model, x, **OPTIONS).max_error < 1e-5
    assert oracle.offline(model, x, OPTIONS)[3].tolerance == 1e-4


@HALVES
def test_check_notices_a_wrong_stream_of_a_half_model(dtype):
    model, x = nn.Linear(4, 4).to(dtype), torch.randn(1, 9, 4)
    factor = 1 + 6 * torch.finfo(dtype).eps
    wrong = tw.compile(Net(lambda x, layer: layer(x) * factor, model), x, **OPTIONS)
    assert not checking.compare(wrong, *oracle.offline(model, x, OPTIONS))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dynamically_quantised_layers_stream(kind, dtype):
    rnn = kind(32, 32, 2, batch_first=True)
    model = Net(lambda x, rnn, head: head(rnn(x)[0]), rnn, nn.Linear(32, 64, bias=False)).eval()
    quantised, x = torch.ao.quantization.quantize_dynamic(model, dtype=dtype), torch.randn(1, 9, 32)
    before = str(quantised)
    report = tw.check(quantised, x, **OPTIONS)
    assert report.ok and str(quantised) == before, report
    program = tw.compile(quantised, x, **OPTIONS)
    assert error(program(x), quantised(x)) < (5e-2 if dtype == torch.qint8 else 1e-4)


def test_quantised_weights_stay_small():
    model, x = nn.Sequential(nn.Linear(512, 512)), torch.randn(1, 9, 512)
    quantised = torch.ao.quantization.quantize_dynamic(model)
    program, layer = tw.compile(quantised, x, time_dim=1), quantised[0]
    assert program.weight_bytes < 1.1 * 512 * 512
    assert error(program(x), x @ layer.weight().dequantize().T + layer.bias()) < 1e-5


def test_other_quantised_layers_are_refused():
    model = Net(lambda x, cell: cell(x[0])[None], nn.GRUCell(4, 4))
    with pytest.raises(tw.Unsupported, match=r'layers\.0 computes with quantised.*weights="int8"'):
        tw.compile(torch.ao.quantization.quantize_dynamic(model), torch.randn(1, 9, 4), **OPTIONS)
