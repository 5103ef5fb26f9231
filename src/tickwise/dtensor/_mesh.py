"""A named grid of devices."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tickwise.dtensor._arguments import MOST_AXES, MOST_DEVICES, instance, integer, listed
from tickwise.dtensor._devices import check_exists, parse_device
from tickwise.errors import BadInput

if TYPE_CHECKING:
    from tickwise.dtensor._fleet import Fleet
    from tickwise.runtime.program import Program

UNSHARDED = "unsharded"
MATCH = "match"

_FORM = "name|x=2,y=1|global ids|local ids|local devices"


class MeshDimension(NamedTuple):
    name: str
    size: int


class Mesh:
    """Devices arranged along named dimensions, and those of them that this client owns.

    Most meshes come from `create_mesh` or `create_distributed_mesh`.

    >>> mesh = Mesh(["x", "y"], np.arange(4).reshape(2, 2), [2, 3], ["CPU:0", "CPU:1"])
    >>> mesh.local_device_locations()
    [{'x': 1, 'y': 0}, {'x': 1, 'y': 1}]
    """

    def __init__(
        self,
        dim_names: Sequence[str],
        global_device_ids: Any,
        local_device_ids: Sequence[int],
        local_devices: Sequence[Any],
        mesh_name: str = "",
        global_devices: Sequence[Any] | None = None,
    ) -> None:
        names, ids = listed("dim_names", dim_names), np.asarray(global_device_ids)
        _check_names(names, instance("mesh_name", mesh_name, str))
        if ids.dtype.kind not in "iu" or ids.ndim != len(names):
            raise BadInput(
                f"global_device_ids: expected ints with an axis for each of {names}, "
                f"got {ids.dtype} of shape {ids.shape}"
            )
        self._name, self._sizes = mesh_name, dict(zip(names, ids.shape, strict=True))
        self._size = integer("the number of devices", ids.size, 1, MOST_DEVICES)
        self._first = integer("the first device id", ids.flat[0], 0, 2**31)
        if not np.array_equal(ids.ravel(), self._first + np.arange(ids.size)):
            raise BadInput("global_device_ids must count up by one, in row-major order")
        local_ids = listed("local_device_ids", local_device_ids)
        self._local_ids = [self._first + self._position(id) for id in local_ids]
        self._local = [parse_device(name) for name in listed("local_devices", local_devices)]
        others = () if global_devices is None else listed("global_devices", global_devices)
        self._global = [parse_device(name) for name in others]
        self._check_devices()
        dims = [f"{name}={size}" for name, size in self._sizes.items()]
        lists: list[Any] = [dims, ids.flat, self._local_ids, self._local]
        lists += [self._global] * bool(self._global)
        self._text = "|".join([mesh_name, *(",".join(map(str, items)) for items in lists)])

    def _check_devices(self) -> None:
        ids, local, every = self._local_ids, self._local, self._global
        if len(ids) != len(local) or len(every) not in (0, self.size):
            count, given = (len(ids), local) if len(ids) != len(local) else (self.size, every)
            raise BadInput(f"expected a device for each of {count} ids, got {len(given)}")
        if any(len(set(items)) < len(items) for items in (ids, local, every)):
            raise BadInput("a device or a device id is listed twice")
        if len({device.type for device in (*local, *every)}) > 1:
            raise BadInput("a mesh cannot mix CPUs and GPUs")
        if every and local != [every[self._position(id)] for id in ids]:
            raise BadInput("local_devices must be the global_devices at local_device_ids")
        for device in local:
            check_exists(device)

    def _position(self, device_id: int) -> int:
        last = self._first + self._size - 1
        return integer("device id", device_id, self._first, last) - self._first

    @property
    def name(self) -> str:
        return self._name

    @property
    def dim_names(self) -> list[str]:
        return list(self._sizes)

    @property
    def size(self) -> int:
        return self._size

    @property
    def strides(self) -> list[int]:
        shape = self.shape()
        return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def shape(self) -> list[int]:
        return list(self._sizes.values())

    def contains_dim(self, dim_name: str) -> bool:
        return isinstance(dim_name, str) and dim_name in self._sizes

    __contains__ = contains_dim

    def dim_size(self, dim_name: str) -> int:
        if dim_name not in self:
            raise BadInput(f"the mesh has no dimension {dim_name!r:.80}, only {self.dim_names}")
        return int(self._sizes[dim_name])

    def __getitem__(self, dim_name: str) -> MeshDimension:
        return MeshDimension(dim_name, self.dim_size(dim_name))

    def coords(self, device_idx: int) -> tuple[int, ...]:
        """A device's coordinate on each dimension."""
        return tuple(map(int, np.unravel_index(self._position(device_idx), self.shape())))

    def device_location(self, device_id: int) -> dict[str, int]:
        return dict(zip(self._sizes, self.coords(device_id), strict=True))

    def unravel_index(self) -> dict[int, dict[str, int]]:
        """The location of every device, by id."""
        return {id: self.device_location(id) for id in self.global_device_ids().ravel().tolist()}

    def global_device_ids(self) -> np.ndarray:
        return np.arange(self._first, self._first + self._size).reshape(self.shape())

    def min_global_device_id(self) -> int:
        return self._first

    def local_device_ids(self) -> list[int]:
        return list(self._local_ids)

    def local_devices(self) -> list[str]:
        return list(map(str, self._local))

    def local_device_locations(self) -> list[dict[str, int]]:
        return list(map(self.device_location, self._local_ids))

    def num_local_devices(self) -> int:
        return len(self._local)

    def device_type(self) -> str:
        return next((device.type for device in (*self._local, *self._global)), "CPU")

    def is_remote(self) -> bool:
        """Whether this client owns none of the devices."""
        return not self._local

    def host_mesh(self) -> Mesh:
        """The same grid on CPUs."""
        local, every = (
            [device._replace(type="CPU") for device in devices]
            for devices in (self._local, self._global)
        )
        ids = self.global_device_ids()
        return Mesh(self.dim_names, ids, self._local_ids, local, self._name, every)

    def to_string(self) -> str:
        return self._text

    @classmethod
    def from_string(cls, mesh_str: str) -> Mesh:
        """The inverse of `to_string`. Spaces around the items do not matter."""
        name, *fields = instance("mesh_str", mesh_str, str).split("|")
        if len(fields) not in (4, 5):
            raise BadInput(f"expected a mesh of the form '{_FORM}', got {mesh_str!r:.80}")
        dims, ids, local_ids, local, *every = map(split_items, fields)
        pairs = [dim.partition("=") for dim in dims]
        shape = [_number(f"the size of {dim!r:.80}", size.strip()) for dim, _, size in pairs]
        integer("the number of mesh dimensions", len(shape), 1, MOST_AXES)
        if math.prod(shape) != len(ids) or not ids:
            raise BadInput(f"a mesh of shape {shape} cannot have {len(ids)} global ids")
        return cls(
            [dim.strip() for dim, _, _ in pairs],
            np.reshape([_number("device id", id) for id in ids], shape),
            [_number("device id", id) for id in local_ids],
            local,
            name.strip(),
            *every,
        )

    def _fleet(self, program: Program, dim: str, streams: int, *fixed: Any) -> Fleet:
        """For `Program.shard`, which may not import this package."""
        from tickwise.dtensor._fleet import Fleet

        return Fleet(program, self, dim, streams, *fixed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        dims = ", ".join(f"{name}={size}" for name, size in self._sizes.items())
        return f"<Mesh {f'{self._name!r} ' * bool(self._name)}{dims} on {self.device_type()}>"


def split_items(text: str) -> list[str]:
    """The items between commas, of which the last may be followed by one."""
    items = [item.strip() for item in text.split(",")]
    return items if items[-1] else items[:-1]


def _number(what: str, text: str) -> int:
    return integer(what, int(text) if re.fullmatch("[0-9]{1,10}", text) else text, 0)


def _check_names(dims: list[Any], mesh_name: str) -> None:
    """Only names that survive `to_string` and `from_string`."""
    integer("the number of mesh dimensions", len(dims), 1, MOST_AXES)
    for dim in dims:
        plain = isinstance(dim, str) and dim.isprintable() and re.fullmatch("[^ ,|=]+", dim)
        if not plain or dim in (UNSHARDED, MATCH):
            raise BadInput(
                f"{dim!r:.80} cannot name a mesh dimension: use a word without spaces or any of "
                f"',|=', other than {UNSHARDED!r} and {MATCH!r}"
            )
        if dims.count(dim) > 1:
            raise BadInput(f"two mesh dimensions are named {dim!r:.80}")
    if "|" in mesh_name or mesh_name != mesh_name.strip() or not mesh_name.isprintable():
        raise BadInput(
            f"{mesh_name!r:.80} cannot name a mesh: use printable text without '|' or outer spaces"
        )
