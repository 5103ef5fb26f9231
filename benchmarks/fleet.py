"""How a fleet scales with its processes, and what its push costs beside a plain pool's.

`python benchmarks/fleet.py [WORKLOAD] [--processes 2] [--streams 256]`, on an idle machine with a
core for each process. Each has one thread, and the streams are per process. The ways of pushing
take turns in short rounds, and the medians count.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing
from workloads import WORKLOADS

import tickwise as tw
from tickwise import dtensor
from tickwise.runtime.explain import table

ROUNDS, ROUND_SECONDS = 15, 0.15


def seconds_each(step: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count


def from_slowest(seconds: float) -> float:
    value = torch.tensor(seconds)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def client(rank: int, options: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    clients, streams, work = options.processes, options.streams, WORKLOADS[options.workload]
    dist.init_process_group("gloo", f"file://{folder}/meet", timedelta(minutes=5), clients, rank)
    example = work.signal(4 * work.chunk, streams=1)
    program = tw.compile(work.model(), example, time_dim=work.time_dim, chunk=work.chunk)
    x = work.signal(work.chunk, streams)

    def pushing(mesh: dtensor.Mesh) -> tuple[dtensor.Fleet, Callable[[], object]]:
        fleet = program.shard(mesh, "x", streams * mesh.size)
        chunk = dtensor.pack([x], dtensor.Layout.batch_sharded(mesh, "x", x.ndim))
        return fleet, lambda: fleet.push(chunk)

    pool, array = program.pool(), x.numpy()
    ids = [pool.open() for _ in range(streams)]
    fleet, push_all = pushing(dtensor.create_distributed_mesh({"x": clients}))
    steps = {
        "pool": lambda: pool.push(ids, array),
        "one": pushing(dtensor.create_mesh({"x": 1}))[1],
        "all": push_all,
    }
    for step in steps.values():
        seconds_each(step, 20)
    count = max(1, round(ROUND_SECONDS / from_slowest(seconds_each(push_all, 20))))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            takes_part = name == "all" or rank == 0
            times[name].append(from_slowest(seconds_each(step, count) if takes_part else 0.0))
    save, restore = (
        from_slowest(seconds_each(lambda call=call: call(f"{folder}/checkpoint"), 3))
        for call in (fleet.save, fleet.restore)
    )
    if rank == 0:
        report(options, times, program.state_bytes)
        print(f"\nsave {1e3 * save:.0f} ms, restore {1e3 * restore:.0f} ms")
    dist.destroy_process_group()


def report(options: argparse.Namespace, times: dict[str, list[float]], state_bytes: int) -> None:
    def ratio(a: str, b: str) -> float:
        return statistics.median(s / t for s, t in zip(times[a], times[b], strict=True))

    clients, streams = options.processes, options.streams
    rows = []
    for title, name, count in ("pool", "pool", 1), ("fleet", "one", 1), ("fleet", "all", clients):
        seconds = statistics.median(times[name])
        rows.append([title, count, f"{1e6 * seconds:,.0f}", f"{count * streams / seconds:,.0f}"])
    print(table([options.workload, "processes", "us per push", "chunks per s"], rows, (1, 2, 3)))
    print(f"\n{clients} processes: {clients * ratio('one', 'all'):.2f}x the throughput of one")
    print(f"a fleet's push: {ratio('one', 'pool'):.2f}x a pool's")
    each = statistics.median(times["all"]) / streams
    print(f"per stream: {1e6 * each:.2f} us a push, {state_bytes:,} bytes of state\n")
    rows = []
    for rate in 10, 50, 100:
        fit = max(1, int(0.7 / (each * rate)))
        rows.append([rate, f"{fit:,}", f"{fit * state_bytes / 1e6:,.0f} MB", -(-100_000 // fit)])
    header = ["pushes per s", "streams per process at 70%", "state", "processes for 100,000"]
    print(table(header, rows, range(4)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="?", default="tcn", choices=WORKLOADS)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--streams", type=int, default=256)
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(client, (arguments, scratch), arguments.processes)
