"""Silero VAD as a plain offline module, and the makers' own streaming model to compare it with.

The weights and the ONNX file come from the makers' `silero-vad` package (MIT licence).
"""

import importlib.util
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tickwise.errors import Error

SAMPLE_RATE = 16_000
HOP = 512  # samples per probability
_CONTEXT = 64


class Silero(nn.Module):
    """Audio `[batch, samples]` to the probability of speech `[batch, samples // 512]`."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        self.conv1 = nn.Conv1d(129, 128, 3, 1, 1)
        self.conv2 = nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3 = nn.Conv1d(64, 64, 3, 2, 1)
        self.conv4 = nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm = nn.LSTM(128, 128, batch_first=True)
        self.final_conv = nn.Conv1d(128, 1, 1)

    def forward(self, audio: Tensor) -> Tensor:
        frames = F.pad(audio, (_CONTEXT, 0)).unfold(1, _CONTEXT + HOP, HOP)
        x = F.pad(frames.reshape(-1, 1, _CONTEXT + HOP), (0, _CONTEXT), "reflect")
        real, imaginary = self.stft_conv(x).chunk(2, dim=1)
        x = torch.sqrt(real**2 + imaginary**2)
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = F.relu(conv(x))
        x, _ = self.lstm(x.reshape(audio.shape[0], -1, 128))
        return torch.sigmoid(self.final_conv(F.relu(x).transpose(1, 2)))[:, 0]


def require_extra() -> None:
    for package in ("silero_vad", "onnxruntime", "safetensors", "soxr"):
        if importlib.util.find_spec(package) is None:
            raise Error(
                f"the demo needs {package}, which comes with the `demo` extra: "
                'run `pip install ".[demo]"` in a clone of tickwise'
            )


def _published(name: str) -> Path:
    require_extra()
    spec = importlib.util.find_spec("silero_vad")  # importing it would change torch's threads
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "data" / name


def pretrained() -> Silero:
    path = _published("silero_vad_16k.safetensors")
    from safetensors.torch import load_file

    model = Silero()
    model.load_state_dict(
        {
            f"lstm.{name.partition('.')[2]}_l0" if name.startswith("lstm") else name: weight
            for name, weight in load_file(path).items()
        }
    )
    return model.eval().requires_grad_(False)


class MakersStream:
    """The makers' chunked ONNX model on one thread: `[streams, 512]` to `[streams, 1]`."""

    def __init__(self, streams: int = 1) -> None:
        path = _published("silero_vad.onnx")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._feed: dict[str, np.ndarray] = {
            "input": np.zeros((streams, _CONTEXT + HOP), np.float32),
            "state": np.zeros((2, streams, 128), np.float32),
            "sr": np.array(SAMPLE_RATE, np.int64),
        }

    def push(self, chunk: np.ndarray) -> np.ndarray:
        window = self._feed["input"]
        window[:, :_CONTEXT], window[:, _CONTEXT:] = window[:, -_CONTEXT:], chunk
        probability: np.ndarray
        probability, self._feed["state"] = self._session.run(None, self._feed)
        return probability
