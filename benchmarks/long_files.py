"""Peak memory of `tickwise run` on a minute and on an hour of 8 kHz signal, in each format.

It needs about 1 GB in the temporary folder.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

RATE = 8000
CASES = [
    ("wav", "-o out.wav"),
    ("flac", "-o out.npy"),
    ("ogg", "-o -"),
    ("npy", "-o out.wav --plot out.png"),
    ("raw", "--raw f32le --input-rate 4000 --resample -o out.raw"),
    ("csv", "-o out.csv"),
]


def model():
    import torch
    from torch import nn

    layers = nn.Conv1d(1, 8, 9, padding=4), nn.Tanh(), nn.Conv1d(8, 2, 3, padding=1)
    return nn.Sequential(*layers), torch.zeros(1, 1, 64)


def write(format, seconds):
    import numpy as np
    import soundfile

    second, path = 0.3 * np.sin(0.1 * np.arange(RATE, dtype=np.float32)), Path(f"in.{format}")
    if format == "npy":
        np.save(path, np.tile(second, seconds))
    elif format == "raw":  # at half the rate
        np.tile(second, seconds // 2).tofile(path)
    elif format == "csv":
        path.write_text("".join(f"{x:.4f}\n" for x in second) * seconds)
    else:
        with soundfile.SoundFile(path, "w", RATE, 1) as file:
            for _ in range(seconds):
                file.write(second)


def peak_megabytes(*arguments):
    """A child's peak starts at its parent's, so everything large happens in other children."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    return usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def main():
    here = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        options = f"--sample-rate {RATE} -o net.tick".split()
        peak_megabytes("-m", "tickwise", "compile", f"{here}:model", *options)
        print(f"{'input':6}{'minute, MB':>11}{'hour, MB':>10}{'ratio':>7}  options")
        for format, options in CASES:
            peaks = []
            for seconds in (60, 3600):
                peak_megabytes(here, format, str(seconds))
                command = f"-m tickwise run net.tick in.{format} {options}"
                peaks.append(peak_megabytes(*command.split()))
            print(
                f"{format:6}{peaks[0]:11.0f}{peaks[1]:10.0f}{peaks[1] / peaks[0]:7.2f}  {options}"
            )
            for path in (*Path().glob("in.*"), *Path().glob("out.*")):
                path.unlink()


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
