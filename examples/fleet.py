"""64 streams of one model, split over however many processes run this file.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/fleet.py CHECKPOINT_FOLDER

Stop or kill it at any time, and start it again on any number of processes that divides 64. It goes
on from its last checkpoint, and compares every result with the offline model's.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import tickwise as tw
from tickwise import dtensor

STREAMS, CHUNK, PUSHES_PER_SAVE = 64, 16, 10


def recording(stream: int, frames: int) -> torch.Tensor:
    """Stands in for a source that can be replayed from any frame."""
    pitches = 0.01 * (stream + 1) * torch.arange(1, 5)
    return torch.sin(pitches[:, None] * torch.arange(frames))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint; shared by all hosts")
    parser.add_argument("--pushes", type=int, default=100, help="the length of each stream")
    options = parser.parse_args()

    torch.manual_seed(0)  # every process needs the same weights
    model = nn.Sequential(nn.Conv1d(4, 32, 3), nn.ReLU(), nn.Conv1d(32, 2, 3, dilation=4)).eval()
    program = tw.compile(model, torch.zeros(1, 4, 64), chunk=CHUNK)

    dtensor.initialize_accelerator_system(num_logical_cpu_devices=1, timeout_in_ms=60_000)
    mesh = dtensor.create_distributed_mesh({"streams": -1})
    layout = dtensor.Layout.batch_sharded(mesh, "streams", rank=3)
    fleet = program.shard(mesh, "streams", STREAMS)
    if (options.folder / "tickwise-checkpoint.json").exists():
        fleet.restore(options.folder)
    start = int(fleet.state()["age"].max())

    frames = options.pushes * CHUNK
    signal = torch.stack([recording(stream, frames) for stream in fleet.ids])
    with torch.no_grad():
        offline = model(signal)
    lost = frames - offline.shape[-1]  # to the convolutions, which do not pad
    for push in range(start // CHUNK, options.pushes):
        begin, end = push * CHUNK, (push + 1) * CHUNK
        (y,) = dtensor.unpack(fleet.push(dtensor.pack([signal[..., begin:end]], layout)))
        torch.testing.assert_close(y[:, 0], offline[..., max(0, begin - lost) : end - lost])
        if (push + 1) % PUSHES_PER_SAVE == 0:
            fleet.save(options.folder)
    print(
        f"client {dtensor.client_id()}: streams {fleet.ids[0]} to {fleet.ids[-1]} equal the "
        f"offline model from frame {start} to {frames}\n",
        end="",
    )
    dtensor.barrier(mesh)


if __name__ == "__main__":
    main()
