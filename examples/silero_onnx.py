"""Finds speech with Silero VAD, streamed from its makers' offline ONNX file.

pip install ".[demo,onnx]"
python examples/silero_onnx.py [RECORDING]
"""

import importlib.util
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr

import tickwise as tw

RATE, HOP, CONTEXT = 16_000, 512, 64
package = Path(importlib.util.find_spec("silero_vad").origin).parent
path = package / "data/silero_vad_16k_sequence.onnx"

recording = sys.argv[1] if sys.argv[1:] else files("tickwise.cli") / "speech.flac"
audio, rate = soundfile.read(recording, dtype="float32", always_2d=True)
audio = np.pad(soxr.resample(audio.mean(1), rate, RATE), (CONTEXT, 0))
# The file takes each hop together with the samples just before it.
frames = np.lib.stride_tricks.sliding_window_view(audio, CONTEXT + HOP)[::HOP]

# `h` and `c` only start the LSTM. From then on the stream carries them.
h = c = np.zeros((1, 1, 128), np.float32)
program = tw.compile(path, (frames, h, c), time_dim=(0, None, None), chunk=1)
stream = program.stream(h, c)
speech = np.concatenate([*(stream.push(frame[None]) for frame in frames), stream.flush()])

changes = np.flatnonzero(np.diff(speech > 0.5, prepend=False, append=False)) * HOP / RATE
for start, stop in changes.reshape(-1, 2):
    print(f"speech from {start:.2f} s to {stop:.2f} s")

offline = onnxruntime.InferenceSession(path).run(None, {"input": frames, "h": h, "c": c})[0]
error = np.abs(speech - offline).max()
print(f"{len(speech)} frames, {error:.0e} from ONNX Runtime's offline run")
assert error < 1e-4
