"""The processes of a job: joining them, and making them succeed or fail together."""

import atexit
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from tickwise.dtensor._arguments import MOST_DEVICES, integer
from tickwise.errors import BadInput

T = TypeVar("T")

_TIMEOUT_MS = 120_000
_JOINS = itertools.count()


@dataclass
class System:
    cpus: int | None = None  # None: as many logical devices as a mesh asks for
    device_type: str = "CPU"
    timeout: timedelta = timedelta(milliseconds=_TIMEOUT_MS)
    owns_group: bool = False
    subgroups: dict[Any, Any] = field(default_factory=dict)


SYSTEM = System()


def connected() -> bool:
    return dist.is_available() and dist.is_initialized()


def _jobs() -> list[str]:
    return [job.strip() for job in os.environ.get("DTENSOR_JOBS", "").split(",") if job.strip()]


def _from_environment(name: str, least: int, most: int) -> int:
    text = os.environ.get(name, "").strip()
    return integer(name, int(text) if text.isdecimal() else text, least, most)


def num_clients() -> int:
    """The number of processes in this job."""
    if connected():
        return dist.get_world_size()
    if jobs := _jobs():
        return len(jobs)
    return _from_environment("WORLD_SIZE", 1, MOST_DEVICES) if "WORLD_SIZE" in os.environ else 1


def client_id() -> int:
    """This process's number in the job, from 0."""
    if connected():
        return dist.get_rank()
    last = num_clients() - 1
    return last and _from_environment("DTENSOR_CLIENT_ID" if _jobs() else "RANK", 0, last)


def known_type(device_type: str | None) -> str:
    name = SYSTEM.device_type if device_type is None else str(device_type).upper()
    if name not in ("CPU", "GPU"):
        raise BadInput(f"device type: expected 'CPU' or 'GPU', got {device_type!r:.80}")
    return name


def initialize_accelerator_system(
    device_type: str | None = None,
    num_logical_cpu_devices: int | None = None,
    *,
    timeout_in_ms: int = _TIMEOUT_MS,
) -> str:
    """Fix the devices of each client and join the others. Returns the device type.

    A client that waits longer than `timeout_in_ms` for another raises `RuntimeError`.
    """
    kind, cpus = known_type(device_type), num_logical_cpu_devices
    cpus = None if cpus is None else integer("num_logical_cpu_devices", cpus, 1, MOST_DEVICES)
    timeout = timedelta(milliseconds=integer("timeout_in_ms", timeout_in_ms, 1, 2**40))
    if kind == "GPU" and not torch.cuda.is_available():
        raise BadInput("torch finds no GPU; pass device_type='CPU'")
    if SYSTEM.owns_group:
        raise BadInput("the clients have already joined; call `shutdown_accelerator_system` first")
    join(kind, timeout)
    SYSTEM.cpus, SYSTEM.device_type, SYSTEM.timeout = cpus, kind, timeout
    return kind


def join(device_type: str, timeout: timedelta) -> None:
    """Starts the process group, unless there is one or this client is alone."""
    if connected() or num_clients() == 1:
        return
    address = f"tcp://{_jobs()[0]}" if _jobs() else "env://"
    with talking():
        store, rank, size = next(rendezvous(address, client_id(), num_clients(), timeout=timeout))
        # torchrun's store outlives groups and restarts, and keeps their stale addresses.
        attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_JOINS)}"
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device_type == "GPU" else "gloo",
            store=dist.PrefixStore(f"tickwise/{attempt}", store),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
            timeout=timeout,
        )
    SYSTEM.owns_group = True
    atexit.register(shutdown_accelerator_system)


def shutdown_accelerator_system() -> None:
    """Leave the job and forget the number of devices. A process group of your own stays."""
    leaves = SYSTEM.owns_group and connected()
    vars(SYSTEM).update(vars(System()))
    if leaves:
        dist.destroy_process_group()


@contextlib.contextmanager
def talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as cause:
        raise RuntimeError(
            "another client died, cannot be reached or did not make the same call in time. "
            f"Restart the job, and restore its last checkpoint. torch.distributed says: {cause}"
        ) from cause


def together(call: str, step: Callable[[], T], clients: int) -> list[T]:
    """Every client's result of `step`. If it fails on any, all raise the first one's error."""
    if clients == 1:
        return [step()]
    result, failure, cause = None, None, None
    try:
        result = step()
    except Exception as error:  # whatever it is, the others must not be left waiting
        kinds = (ValueError, TypeError, OSError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        failure, cause = (BadInput if kind is ValueError else kind, str(error)), error
    reports: list[Any] = [None] * clients
    with talking():
        dist.all_gather_object(reports, (call, failure, result))
    same("the call", [report[0] for report in reports])
    for client, (_, failure, _) in enumerate(reports):
        if failure:
            raise failure[0](f"client {client}: {failure[1]}") from cause
    return [report[2] for report in reports]


def same(what: str, values: list[T]) -> T:
    """The value that all clients gave."""
    for client, value in enumerate(values):
        if value != values[0]:
            raise BadInput(
                f"{what} must be the same on all clients, but client 0 has {values[0]!s:.200} "
                f"and client {client} has {value!s:.200}"
            )
    return values[0]
