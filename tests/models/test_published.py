"""Other people's models, as they are. The large ones with random weights are made narrow."""

import random

import published
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tickwise as tw
from tests.support.law import assert_equal, assert_streams, offline, random_cuts, streamed

pytestmark = pytest.mark.filterwarnings("ignore")

NARROW = {"num_filters": 2, "hidden_size": 16, "codebook_size": 4}
NARROW_MIMI = NARROW | {"num_hidden_layers": 2, "intermediate_size": 16, "sliding_window": 9}
NARROW_MIMI |= {"head_dim": 2, "upsample_groups": 16, "codebook_dim": 4}


@pytest.mark.parametrize(
    ("make", "config", "lookahead"),
    [
        pytest.param(published.whisper_stem, {}, 2, marks=pytest.mark.download),
        pytest.param(published.distilgpt2, {}, 0, marks=pytest.mark.download),
        (published.tcn, {}, 0),
        (published.encodec_encoder, NARROW, 2398),
        (published.encodec_decoder, NARROW, 7),
        (published.mimi_encoder, NARROW_MIMI, 1919),
    ],
)
def test_the_law(make, config, lookahead):
    case = make(**config)
    program, whole = case.compiled(), case.clip.shape[case.time_dim]
    for frames in (whole, whole // 3 + 1):
        x, cuts = case.clip.narrow(case.time_dim, 0, frames), random_cuts(random.Random(0), frames)
        found = streamed(program.stream(), x, cuts, case.time_dim, case.output_dim)
        assert_equal(found, offline(case.model, x))
    assert program.lookahead == lookahead


def test_a_clip_that_encodec_pads_otherwise_is_an_error():
    case = published.encodec_encoder(**NARROW)
    stream = case.compiled().stream()
    stream.push(case.clip[..., :1000])
    with pytest.raises(tw.BadInput, match="at least 1921 frames"):
        stream.flush()


def test_wav2vec2_is_refused_by_its_norm():
    config = transformers.Wav2Vec2Config(conv_dim=[8] * 7, num_hidden_layers=0)
    encoder = transformers.Wav2Vec2Model(config).feature_extractor.eval()
    with pytest.raises(tw.NotStreamable, match=r"1 blocker:\n  - conv_layers\.0\.layer_norm aver"):
        tw.compile(encoder, torch.randn(1, 4000))


def test_a_language_model_with_rotary_positions_and_shared_keys():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (1, 12))
    with pytest.raises(tw.CaptureError, match="use_cache=False"):
        tw.compile(model, ids, max_length=12)
    logits = published.Wrapped(model, lambda model, ids: model(ids, use_cache=False).logits)
    assert_streams(logits, ids, time_dim=1, max_length=12).stream().push(ids)


def test_a_language_model_that_caps_its_scores():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 50, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    options = {"attn_logit_softcapping": 0.05, "initializer_range": 0.5, "sliding_window": 5}
    config = transformers.Gemma2Config(attn_implementation="eager", **sizes, **options)
    model = transformers.Gemma2ForCausalLM(config)
    logits = published.Wrapped(model, lambda model, ids: model(ids, use_cache=False).logits)
    assert_streams(logits, torch.randint(50, (1, 12)), time_dim=1, max_length=20)


def test_a_streaming_conformer_waits_for_one_chunk():
    sizes = {"hidden_size": 8, "num_mel_bins": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.NemotronAsrStreamingEncoderConfig(
        num_attention_heads=2, subsampling_conv_channels=2, initializer_range=0.3, **sizes
    )
    model = published.Wrapped(
        transformers.NemotronAsrStreamingEncoder(config),
        lambda encoder, x: encoder(x, use_cache=False, num_lookahead_tokens=3).last_hidden_state,
    )
    program = assert_streams(model, torch.randn(1, 700, 8), time_dim=1, lengths=[45])
    assert program.lookahead < 4 * config.subsampling_factor


class BandDenoiser(nn.Module):
    """The idioms of small speech enhancers: time moves between axes at every step."""

    def __init__(self):
        super().__init__()
        self.bands, self.bins = nn.Linear(25, 5, bias=False), nn.Linear(5, 25, bias=False)
        self.neighbours = nn.Unfold((1, 3), padding=(0, 1))
        self.down = nn.Sequential(nn.Conv2d(6, 4, (1, 3), (1, 2), (0, 1)), nn.PReLU())
        self.past = nn.ConvTranspose2d(2, 2, 3, padding=(4, 1), dilation=(2, 1), groups=2)
        self.across = nn.GRU(4, 2, batch_first=True, bidirectional=True)
        self.along, self.norm = nn.GRU(4, 4, batch_first=True), nn.LayerNorm((7, 4))
        self.up = nn.ConvTranspose2d(4, 2, (1, 3), (1, 2), (0, 1))

    def forward(self, wave):
        window = torch.hann_window(64).sqrt()
        noisy = torch.stft(wave, 64, 32, window=window, return_complex=True)
        x = torch.view_as_real(noisy).permute(0, 3, 2, 1)
        x = torch.cat([x[..., :8], self.bands(x[..., 8:])], -1)
        x = self.down(self.neighbours(x).reshape(1, 6, -1, 13))
        moved, kept = x.chunk(2, 1)
        x = torch.stack([self.past(F.pad(moved, (0, 0, 4, 0))), kept], 2).flatten(1, 2)
        x = x.permute(0, 2, 3, 1)
        x = x + self.norm(self.across(x.flatten(0, 1))[0])
        x = x + self.along(x[0].transpose(0, 1))[0].transpose(0, 1)
        mask = self.up(x.permute(0, 3, 1, 2)).tanh()
        mask = torch.cat([mask[..., :8], self.bins(mask[..., 8:])], -1).mT
        clean = noisy * torch.complex(mask[:, 0], mask[:, 1])
        return torch.istft(clean, 64, 32, window=window, length=wave.shape[-1])


def test_a_denoiser_with_its_transforms_inside(backend):
    program = assert_streams(BandDenoiser(), torch.randn(1, 400), backend, lengths=[33, 96, 127])
    assert program.lookahead == 64
