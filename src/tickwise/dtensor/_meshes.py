"""Making meshes of the devices at hand, and the default mesh."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tickwise.dtensor import _clients
from tickwise.dtensor._arguments import MOST_DEVICES, instance, integer, listed
from tickwise.dtensor._devices import device_count, parse_device
from tickwise.dtensor._mesh import Mesh
from tickwise.errors import BadInput

Dims: TypeAlias = Mapping[str, int] | Sequence[tuple[str, int]] | None

_DEFAULT: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


def create_mesh(
    mesh_dims: Dims = None,
    mesh_name: str = "",
    devices: Sequence[Any] | None = None,
    device_type: str | None = None,
) -> Mesh:
    """A mesh within this process. Unless their number is fixed, logical CPUs are made to fit.

    >>> create_mesh([("batch", 4), ("model", 2)])
    <Mesh batch=4, model=2 on CPU>
    """
    return _arranged(mesh_dims, mesh_name, devices, device_type, 0, 1)


def create_distributed_mesh(
    mesh_dims: Dims,
    mesh_name: str = "",
    local_devices: Sequence[Any] | None = None,
    device_type: str | None = None,
) -> Mesh:
    """A mesh over all clients, which join here if they have not yet. Each owns an equal part."""
    _clients.join(_clients.known_type(device_type), _clients.SYSTEM.timeout)
    client, clients = _clients.client_id(), _clients.num_clients()

    def build() -> Mesh:
        return _arranged(mesh_dims, mesh_name, local_devices, device_type, client, clients)

    meshes = _clients.together("create_distributed_mesh", build, clients)
    _clients.same("the mesh", list(map(repr, meshes)))
    return meshes[client]


def _arranged(
    dims: Dims, name: str, devices: Any, device_type: str | None, client: int, clients: int
) -> Mesh:
    names, shape = _dimensions(dims)
    kind = _clients.known_type(device_type)
    if devices is None:
        count = device_count(kind)
        count = max(1, math.prod(shape) // clients) if count is None else count
        devices = [f"{kind}:{number}" for number in range(count)]
    local = [parse_device(device) for device in listed("devices", devices)]
    if device_type is not None and any(device.type != kind for device in local):
        raise BadInput(f"device_type is {kind!r}, but not all of the devices are")
    total = len(local) * clients
    shape = [total] if shape == [-1] else shape
    if math.prod(shape) != total:
        each = f" ({len(local)} in each of {clients} clients)" * (clients > 1)
        raise BadInput(
            f"a mesh of shape {shape} needs {math.prod(shape)} devices, but there are {total}"
            f"{each}; change its shape, or list the devices"
        )
    own = range(client * len(local), (client + 1) * len(local))
    return Mesh(names, np.arange(total).reshape(shape), own, local, name)


def _dimensions(dims: Dims) -> tuple[list[str], list[int]]:
    given = {"x": -1} if dims is None else dims
    pairs = listed("mesh_dims", given.items() if isinstance(given, Mapping) else given)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise BadInput(f"mesh_dims: expected a dict or a list of (name, size), got {dims!r:.80}")
    names, sizes = [name for name, _ in pairs], [size for _, size in pairs]
    if sizes != [-1]:
        sizes = [integer(f"the size of {name!r}", size, 1) for name, size in pairs]
        integer("the number of devices", math.prod(sizes), 1, MOST_DEVICES)
    return names, sizes


@contextlib.contextmanager
def default_mesh(mesh: Mesh) -> Iterator[None]:
    """Within it, `unpack` and `fetch_layout` take a plain tensor as replicated on `mesh`."""
    token = _DEFAULT.set(instance("mesh", mesh, Mesh))
    try:
        yield
    finally:
        _DEFAULT.reset(token)


def get_default_mesh() -> Mesh | None:
    """The mesh of the innermost `default_mesh`."""
    return _DEFAULT.get()
