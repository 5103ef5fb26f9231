"""Published models, unmodified: error, look-ahead, and speed beside a peer, on one thread.

`python benchmarks/published.py [NAME ...]` prints the table of docs/models.md, which also says
how to get the models that are not installed with tickwise[dev].
"""

import importlib.util
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import tickwise as tw
from tickwise.runtime.explain import table

Run = Callable[[], Any]  # works through one whole clip


class Wrapped(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.model, x)


@dataclass(frozen=True)
class Case:
    model: nn.Module
    clip: Tensor
    chunk: int
    time_dim: int = -1
    output_dim: int = -1
    options: dict[str, Any] = field(default_factory=dict)
    peer: tuple[str, Callable[[list[Tensor]], Run]] | None = None  # by default, the offline run

    def compiled(self) -> tw.Program:
        options = {"time_dim": self.time_dim, "chunk": self.chunk, **self.options}
        return tw.compile(self.model.eval(), self.clip, **options)


def whisper_stem() -> Case:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    stem = nn.Sequential(encoder.conv1, nn.GELU(), encoder.conv2, nn.GELU())
    return Case(stem, torch.randn(1, 80, 200), 2)


def tcn() -> Case:
    import pytorch_tcn

    model = pytorch_tcn.TCN(8, [32] * 4, kernel_size=4, causal=True)

    def stepped(chunks: list[Tensor]) -> Run:
        return lambda: [model(chunk, inference=True) for chunk in chunks]

    return Case(model, torch.randn(1, 8, 200), 1, peer=("its own `inference=True`", stepped))


def distilgpt2() -> Case:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def cached(tokens: list[Tensor]) -> Run:
        def run() -> None:
            past = None
            for token in tokens:
                past = model(token, cache=past, use_cache=True).cache

        return run

    logits = Wrapped(model, lambda model, ids: model(ids, use_cache=False).logits)
    ids = torch.randint(model.config.vocab_size, (1, 48))
    return Case(logits, ids, 1, 1, 1, {"max_length": 1024}, ("transformers' KV cache", cached))


def encodec_encoder(**config: Any) -> Case:
    model = transformers.EncodecModel(transformers.EncodecConfig(**config))
    return Case(model.encoder, torch.randn(1, 1, 320 * 75), 320)


def encodec_decoder(**config: Any) -> Case:
    model = transformers.EncodecModel(transformers.EncodecConfig(**config))
    return Case(model.decoder, torch.randn(1, model.config.hidden_size, 75), 1)


def mimi_encoder(**config: Any) -> Case:
    encoder = transformers.MimiModel(transformers.MimiConfig(**config)).encoder
    return Case(Wrapped(encoder, lambda model, x: model(x)[0]), torch.randn(1, 1, 1920 * 25), 1920)


def gtcrn() -> Case:
    import gtcrn
    import onnxruntime

    checkout, model = Path(gtcrn.__file__).parent, gtcrn.GTCRN()
    weights = torch.load(checkout / "checkpoints/model_trained_on_dns3.tar", "cpu")
    model.load_state_dict(weights["model"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    by_hand = checkout / "stream/onnx_models/gtcrn_simple.onnx"
    session = onnxruntime.InferenceSession(by_hand, options)
    names = [port.name for port in session.get_inputs()]

    def stepped(chunks: list[Tensor]) -> Run:
        frames = [chunk.numpy() for chunk in chunks]

        def run() -> None:
            caches = [np.zeros(port.shape, np.float32) for port in session.get_inputs()[1:]]
            for frame in frames:
                _, *caches = session.run(None, dict(zip(names, [frame, *caches], strict=True)))

        return run

    peer = "its authors' stream, in ONNX Runtime", stepped
    return Case(model, torch.randn(1, 257, 200, 2), 1, 2, 2, peer=peer)


def gtcrn_waveform() -> Case:
    def denoise(model: nn.Module, x: Tensor) -> Tensor:
        window = torch.hann_window(512).sqrt()
        noisy = torch.view_as_real(torch.stft(x, 512, 256, window=window, return_complex=True))
        clean = torch.view_as_complex(model(noisy).contiguous())
        return torch.istft(clean, 512, 256, window=window, length=x.shape[-1])

    return Case(Wrapped(gtcrn().model, denoise), 0.1 * torch.randn(1, 256 * 200), 256)


def demucs() -> Case:
    from denoiser.demucs import Demucs

    return Case(Demucs(hidden=48, normalize=False), torch.randn(1, 1, 256 * 60), 256)


def x3d_trunk() -> Case:
    from pytorchvideo.models.x3d import create_x3d

    model = create_x3d(input_clip_length=4, input_crop_size=64, se_ratio=0)
    return Case(nn.Sequential(*model.blocks[:-1]), torch.randn(1, 3, 64, 64, 64), 1, 2, 2)


# Each with the module that it needs.
CASES = {
    whisper_stem: "transformers",
    tcn: "pytorch_tcn",
    distilgpt2: "transformers",
    encodec_encoder: "transformers",
    encodec_decoder: "transformers",
    mimi_encoder: "transformers",
    gtcrn: "gtcrn",
    gtcrn_waveform: "gtcrn",
    demucs: "denoiser",
    x3d_trunk: "pytorchvideo",
}


def best_seconds(runs: list[Run], rounds: int = 7) -> list[float]:
    """In interleaved rounds, so that noise hits all alike."""
    times = np.zeros((rounds, len(runs)))
    for lap, index in np.ndindex(times.shape):
        start = time.perf_counter()
        runs[index]()
        times[lap, index] = time.perf_counter() - start
    return list(times.min(0))


def measure(case: Case) -> list[str]:
    program = case.compiled()
    chunks = [chunk.contiguous() for chunk in case.clip.split(case.chunk, case.time_dim)]
    arrays, stream = [chunk.numpy() for chunk in chunks], program.stream()

    def ours() -> list[np.ndarray]:
        return [*map(stream.push, arrays), stream.flush()]

    expected = case.model(case.clip).numpy()
    error = np.abs(np.concatenate(ours(), case.output_dim) - expected).max() / abs(expected).max()
    name, peer = case.peer or ("offline PyTorch", lambda _: lambda: case.model(case.clip))
    own, other = (1e6 * seconds / len(chunks) for seconds in best_seconds([ours, peer(chunks)]))
    figures = (f"{error:.0e}", program.lookahead, case.chunk, f"{own:,.1f}", f"{other:,.1f}")
    return [*map(str, figures), f"{other / own:.2f}x", name]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    rows = []
    for make, module in CASES.items():
        if sys.argv[1:] and make.__name__ not in sys.argv[1:]:
            continue
        if importlib.util.find_spec(module) is None:
            print(f"skipping {make.__name__}: there is no module `{module}`", file=sys.stderr)
            continue
        torch.manual_seed(0)
        rows.append([make.__name__, *measure(make())])
    header = ["model", "error", "look-ahead", "chunk", "us per chunk", "peer's", "vs peer", "peer"]
    print(table(header, rows, right=range(1, 7)))
