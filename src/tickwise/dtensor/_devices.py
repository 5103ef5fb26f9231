"""Logical devices, and their names."""

import os
import re
from typing import Any, NamedTuple

import torch

from tickwise.dtensor._arguments import integer
from tickwise.dtensor._clients import SYSTEM, client_id, known_type, num_clients
from tickwise.errors import BadInput

_NAME = re.compile(
    r"(?:/job:([\w.-]+)(?:/replica:0)?/task:(\d{1,9})/|/)?(?:device:)?(CPU|GPU|CUDA):(\d{1,9})",
    re.ASCII | re.IGNORECASE,
)


class Device(NamedTuple):
    job: str
    client: int
    type: str
    number: int

    def __str__(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.client}/device:{self.type}:{self.number}"


def _job() -> str:
    return os.environ.get("DTENSOR_JOB_NAME") or ("localhost" if num_clients() == 1 else "worker")


def parse_device(name: Any) -> Device:
    if not (match := _NAME.fullmatch(str(name).strip())):
        raise BadInput(f"expected a device name such as 'CPU:0', got {name!r:.80}")
    job, client, kind, number = match.groups()
    kind = "CPU" if kind.upper() == "CPU" else "GPU"
    return Device(job or _job(), int(client) if job else client_id(), kind, int(number))


def device_count(kind: str) -> int | None:
    """Per client; None where logical devices are made on demand."""
    return SYSTEM.cpus if kind == "CPU" else torch.cuda.device_count()


def check_exists(device: Device) -> None:
    count = device_count(device.type)
    if count is not None and device.number >= count:
        fix = "; raise `num_logical_cpu_devices`" * (device.type == "CPU")
        raise BadInput(f"there is no {device.type}:{device.number} among {count} devices{fix}")


def num_local_devices(device_type: str) -> int:
    """The devices of this type in each client."""
    count = device_count(known_type(device_type))
    return 1 if count is None else count


def num_global_devices(device_type: str) -> int:
    """The devices of this type in all clients."""
    return num_local_devices(device_type) * num_clients()


def local_devices(device_type: str, for_client_id: int | None = None) -> list[str]:
    """The names of one client's devices; by default, this one's."""
    client = client_id() if for_client_id is None else for_client_id
    client, kind = integer("for_client_id", client, 0, num_clients() - 1), known_type(device_type)
    return [str(Device(_job(), client, kind, i)) for i in range(num_local_devices(kind))]
