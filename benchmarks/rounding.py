"""What rounded weights cost three trained audio models, against the same model with exact ones.

`python benchmarks/rounding.py SPEECH.wav ...` takes recordings of speech at 16 kHz. GTCRN needs
the checkout that docs/models.md names.
"""

import importlib.util
import json
import sys
from collections.abc import Iterator

import numpy as np
import onnx
import onnxruntime
import piper
import published
import soundfile
import torch
from huggingface_hub import hf_hub_download

import tickwise as tw
from tickwise.cli import silero
from tickwise.runtime.explain import table

FORMATS = ("float16", "bfloat16", "int8")
PHONEMES = "hɛlˈoʊ, ðɪs vˈɔɪs hæz smˈɔːlɚ wˈeɪts ðɐn ɪt wʌz tɹˈeɪnd wɪð."  # noqa: RUF001


def latents_of(path: str) -> np.ndarray:
    """What the first half of a voice makes of a sentence, without its noise."""
    with open(hf_hub_download(piper.VOICES, f"{piper.VOICE}.json"), "rb") as file:
        numbers = json.load(file)["phoneme_id_map"]
    ids = [numbers[symbol][0] for symbol in f"^_{'_'.join(PHONEMES)}_$"]
    text = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
    voice = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(onnx.load(path)))
    first_half = voice.extract_model(list(text), [piper.LATENTS]).SerializeToString()
    return onnxruntime.InferenceSession(first_half).run(None, text)[0]


def rows_of(name: str, model: object, x: object, **options: object) -> Iterator[list[str]]:
    exact = tw.compile(model, x, **options)
    expected = np.asarray(exact(x))
    for weights in FORMATS:
        program = tw.compile(model, x, weights=weights, **options)
        found = np.asarray(program(x))
        ratio = np.linalg.norm(expected) / np.linalg.norm(found - expected)
        same = ((found > 0.5) == (expected > 0.5)).mean()
        yield [
            name,
            weights,
            f"{program.weight_bytes / exact.weight_bytes:.0%}",
            f"{np.abs(found - expected).max() / np.abs(expected).max():.0e}",
            f"{same:.1%} same decisions" if name == "Silero" else f"{20 * np.log10(ratio):.0f} dB",
        ]


def main(*recordings: str) -> None:
    speech = np.concatenate([soundfile.read(path, dtype="float32")[0] for path in recordings])
    noise = np.random.default_rng(0).normal(size=len(speech)) * speech.std() / 10**0.5
    whole = len(speech) // silero.HOP * silero.HOP
    noisy = torch.tensor((speech + noise)[None, :whole], dtype=torch.float32)
    rows = [*rows_of("Silero", silero.pretrained(), noisy)]
    if importlib.util.find_spec("gtcrn"):
        rows += rows_of("GTCRN", published.gtcrn_waveform().model.eval(), noisy)
    path = hf_hub_download(piper.VOICES, piper.VOICE)
    rows += rows_of("piper", path, latents_of(path), inputs=[piper.LATENTS])
    print(table(["model", "weights", "size", "error", "beside exact"], rows, right=range(2, 5)))


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
