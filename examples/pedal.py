"""A distortion pedal between the microphone and the speakers, with a knob that you type.

    pip install sounddevice
    python examples/pedal.py

Use headphones. Type a drive from 0 to 1 and press Enter; Ctrl-D ends it.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw

RATE, BLOCK = 48000, 128


class Pedal(nn.Module):
    """Stands in for a trained model: a gain, a soft clip, and a short low-pass filter."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("taps", torch.hann_window(9, periodic=False).view(1, 1, 9) / 8)

    def forward(self, audio: torch.Tensor, drive: torch.Tensor) -> torch.Tensor:
        clipped = torch.tanh(audio * 100**drive)
        return F.conv1d(F.pad(clipped, (8, 0)), self.taps)


def compiled() -> tw.Program:
    example = torch.zeros(1, 1000), torch.zeros(1)
    return tw.compile(Pedal(), example, time_dim=(1, None), chunk=BLOCK, sample_rate=RATE)


def main() -> None:
    import sounddevice

    host_rate = sounddevice.query_devices(kind="output")["default_samplerate"]
    processor = compiled().processor(np.zeros(1, np.float32), block=BLOCK, host_rate=host_rate)

    def callback(heard: np.ndarray, played: np.ndarray, *_: object) -> None:
        processor.process(heard.T, out=played.T)  # the device's arrays have time first

    with sounddevice.Stream(host_rate, BLOCK, channels=1, dtype="float32", callback=callback):
        print(f"Playing, {1000 * processor.delay / host_rate:.1f} ms late.", flush=True)
        for line in sys.stdin:
            try:
                processor.set(np.array([float(line)], np.float32).clip(0, 1))
            except ValueError:
                print("Type a number from 0 to 1.")


if __name__ == "__main__":
    main()
