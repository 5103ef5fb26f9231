"""Streamed Silero against the makers' own chunked ONNX model."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import tickwise as tw
from tickwise.cli import demo, silero

LIBRIVOX = sorted(Path("/usr/share/pocketsphinx/test/data/librivox").glob("*.wav"))
NEEDS_DATA = pytest.param(None, marks=pytest.mark.skip("needs Debian's pocketsphinx-testdata"))


@pytest.fixture(scope="module")
def program():
    return tw.compile(silero.pretrained(), torch.zeros(1, 512), chunk=512)


@pytest.mark.parametrize(
    "clip", [demo._CLIP, *(LIBRIVOX or [NEEDS_DATA])], ids=lambda path: path and path.name[-11:]
)
def test_streamed_silero_equals_the_makers_model(program, clip):
    audio = soundfile.read(clip, dtype="float32")[0][None]
    makers, stream = silero.MakersStream(), program.stream()
    hops = range(0, audio.shape[1] - 511, 512)
    expected = np.concatenate([makers.push(audio[:, at : at + 512]) for at in hops], 1)
    parts = [stream.push(chunk) for chunk in np.array_split(audio, 101, axis=1)]
    found = np.concatenate([*parts, stream.flush()], 1)
    assert expected.min() < 0.2 < 0.9 < expected.max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
