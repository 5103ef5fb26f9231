"""Which block of a tensor each client holds, and the collectives that move blocks.

A client keeps one block per tensor, and its logical devices are slices of that block. So each mesh
dimension is factored into a part across clients and a part within one.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tickwise.dtensor import _clients
from tickwise.dtensor._arguments import instance, integer
from tickwise.dtensor._devices import parse_device
from tickwise.dtensor._mesh import UNSHARDED, Mesh
from tickwise.errors import BadInput

T = TypeVar("T")
Specs: TypeAlias = Sequence[str]

# Stands in for the mesh's dimensions if the clients' devices form no boxes. No layout can name it,
# so every client then holds whole tensors.
ALL_CLIENTS = "all clients"


class Grid:
    def __init__(self, mesh: Mesh) -> None:
        own = sorted(id - mesh.min_global_device_id() for id in mesh.local_device_ids())
        if not own or mesh.size % len(own) or own[0] % len(own) or own[-1] - own[0] >= len(own):
            raise BadInput(
                f"with N devices each, client c must own ids cN to cN+N-1, but this one owns "
                f"{mesh.local_device_ids()} of {mesh.size}; use `create_distributed_mesh`"
            )
        self.mesh, self.clients, self.client = mesh, mesh.size // len(own), own[0] // len(own)
        self.splits = _splits(mesh)
        place = np.unravel_index(self.client, tuple(self.splits.values()))
        self.place = dict(zip(self.splits, map(int, place), strict=True))
        first = parse_device(mesh.local_devices()[0])
        self.device = torch.device("cpu" if first.type == "CPU" else f"cuda:{first.number}")

    @property
    def peers(self) -> int:
        """The clients that can be asked, with this one: only itself if none have joined."""
        if self.clients == 1 or not _clients.connected():
            return 1
        if (dist.get_rank(), dist.get_world_size()) != (self.client, self.clients):
            raise BadInput(
                f"this mesh is for client {self.client} of {self.clients}, but the process is "
                f"client {dist.get_rank()} of {dist.get_world_size()}"
            )
        return self.clients

    def require_peers(self) -> None:
        if self.peers != self.clients:
            raise RuntimeError(
                f"{self.mesh!r} spans {self.clients} clients, which have not joined; start them "
                "with torchrun, and use `create_distributed_mesh`"
            )

    def together(self, call: str, step: Callable[[], T]) -> list[T]:
        return _clients.together(call, step, self.peers)

    def parts(self, specs: Specs) -> list[int]:
        """The blocks along each axis."""
        return [self.splits.get(spec, 1) for spec in specs]

    def block_index(self, specs: Specs) -> tuple[int, ...]:
        return tuple(self.place.get(spec, 0) for spec in specs)

    def block_shape(self, shape: Sequence[int], specs: Specs) -> list[int]:
        return [length // parts for length, parts in zip(shape, self.parts(specs), strict=True)]

    def whole_shape(self, block: Tensor, specs: Specs) -> list[int]:
        return [n * parts for n, parts in zip(block.shape, self.parts(specs), strict=True)]

    def component(self, block: Tensor, specs: Specs, device_id: int) -> Tensor:
        """One device's part of the block, as a view."""
        location = self.mesh.device_location(device_id)
        for axis, spec in enumerate(specs):
            if spec != UNSHARDED:
                within = self.mesh.dim_size(spec) // self.splits.get(spec, 1)
                block = _piece(block, axis, location[spec] % within, within)
        return block

    def moved(self, block: Tensor, source: Specs, target: Specs) -> Tensor:
        """This client's block under other specs. It may share memory with `block`."""
        changed = [axis for axis, spec in enumerate(source) if spec != target[axis]]
        for axis in changed:
            if source[axis] in self.splits:
                block = self.gathered(block, axis, source[axis])
        for axis in changed:
            if (spec := target[axis]) in self.splits:
                block = _piece(block, axis, self.place[spec], self.splits[spec])
        return block

    def whole(self, block: Tensor, specs: Specs) -> Tensor:
        return self.moved(block, specs, [UNSHARDED] * len(specs))

    def cut(self, whole: Tensor, specs: Specs) -> Tensor:
        return self.moved(whole, [UNSHARDED] * len(specs), specs)

    def gathered(self, block: Tensor, axis: int, dim: str) -> Tensor:
        group, mine = self._group(dim), as_bytes(block)  # gloo lacks some dtypes
        blocks = [torch.empty_like(mine) for _ in range(self.splits[dim])]
        if block.numel():
            with _clients.talking():
                dist.all_gather(blocks, mine, group)
        return torch.cat([from_bytes(each, block.dtype, block.shape) for each in blocks], axis)

    def summed(self, block: Tensor, dims: Iterable[str]) -> Tensor:
        """The sum over the clients along these dimensions. It may overwrite `block`."""
        for dim in dims:
            if dim in self.splits and block.numel():
                group, block = self._group(dim), block.contiguous()
                with _clients.talking():
                    dist.all_reduce(block, group=group)
        return block

    def from_first(self, whole: Tensor) -> Tensor:
        """Client 0's value of a tensor that each has drawn for itself."""
        if self.peers == 1 or not whole.numel():
            return whole
        data = as_bytes(whole).clone()
        with _clients.talking():
            dist.broadcast(data, 0)
        return from_bytes(data, whole.dtype, whole.shape)

    def _group(self, dim: str) -> Any:
        self.require_peers()
        if len(self.splits) == 1:
            return None
        shape, axis = tuple(self.splits.values()), list(self.splits).index(dim)
        system, key = _clients.SYSTEM, (dist.group.WORLD, shape, axis)
        if key not in system.subgroups:
            ranks = np.moveaxis(np.arange(self.clients).reshape(shape), axis, -1)
            with _clients.talking():
                system.subgroups[key], _ = dist.new_subgroups_by_enumeration(
                    ranks.reshape(-1, shape[axis]).tolist(), system.timeout
                )
        return system.subgroups[key]


grid_of = functools.lru_cache(maxsize=256)(Grid)


def _splits(mesh: Mesh) -> dict[str, int]:
    """The clients along each mesh dimension that has several."""
    left, splits = mesh.num_local_devices(), {}
    for dim in reversed(mesh.dim_names):
        size = mesh.dim_size(dim)
        within = math.gcd(size, left)
        if within not in (size, left):
            return {ALL_CLIENTS: mesh.size // mesh.num_local_devices()}
        left, splits[dim] = left // within, size // within
    return {dim: splits[dim] for dim in mesh.dim_names if splits[dim] > 1}


def _piece(block: Tensor, axis: int, index: int, pieces: int) -> Tensor:
    length = block.shape[axis] // pieces
    return block.narrow(axis, index * length, length)


def as_bytes(block: Tensor) -> Tensor:
    flat = block.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return data.view(dtype).reshape(shape) if len(data) else data.new_empty(shape, dtype=dtype)


def barrier(mesh: Mesh, barrier_name: str | None = None, timeout_in_ms: int | None = None) -> None:
    """Wait until all clients of the mesh have reached the barrier of this name."""
    grid = grid_of(instance("mesh", mesh, Mesh))
    grid.require_peers()
    if timeout_in_ms is not None:
        timeout = timedelta(milliseconds=integer("timeout_in_ms", timeout_in_ms, 1, 2**40))
        if grid.clients > 1:
            with _clients.talking():
                dist.monitored_barrier(timeout=timeout)
    _clients.same("the barrier's name", grid.together("barrier", lambda: barrier_name))
