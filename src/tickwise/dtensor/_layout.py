"""How each axis of a tensor is split over a mesh."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tickwise.dtensor._arguments import MOST_AXES, instance, integer, listed
from tickwise.dtensor._mesh import MATCH, UNSHARDED, Mesh, split_items
from tickwise.errors import BadInput


class Layout:
    """For each tensor axis, the mesh dimension that splits it, or `UNSHARDED`.

    >>> from tickwise.dtensor import create_mesh
    >>> layout = Layout(["y", UNSHARDED], create_mesh({"x": 2, "y": 3}))
    >>> layout.local_shape_from_global_shape([6, 5])
    [2, 5]
    """

    def __init__(self, sharding_specs: Iterable[str], mesh: Mesh) -> None:
        self._mesh = instance("mesh", mesh, Mesh)
        self._specs = tuple(listed("sharding_specs", sharding_specs))
        _rank(len(self._specs))
        for spec in self._specs:
            if spec not in (UNSHARDED, MATCH):
                mesh.dim_size(spec)
                if self._specs.count(spec) > 1:
                    raise BadInput(f"mesh dimension {spec!r:.80} can split only one axis")

    @classmethod
    def replicated(cls, mesh: Mesh, rank: int) -> Layout:
        return cls([UNSHARDED] * _rank(rank), mesh)

    @classmethod
    def batch_sharded(cls, mesh: Mesh, batch_dim: str, rank: int, axis: int = 0) -> Layout:
        specs = [UNSHARDED] * _rank(rank)
        specs[_axis(axis, rank)] = batch_dim
        return cls(specs, mesh)

    @classmethod
    def inner_sharded(cls, mesh: Mesh, inner_dim: str, rank: int) -> Layout:
        return cls.batch_sharded(mesh, inner_dim, rank, -1)

    @classmethod
    def from_string(cls, layout_str: str) -> Layout:
        """The inverse of `to_string`. Spaces around the items do not matter."""
        text = instance("layout_str", layout_str, str).strip()
        parts = re.split(r"\smesh:", text, maxsplit=1)
        if len(parts) != 2 or not text.startswith("sharding_specs:"):
            raise BadInput(
                f"expected a layout of the form 'sharding_specs:x,y, mesh:...', got {text!r:.80}"
            )
        specs, mesh = parts[0].removeprefix("sharding_specs:"), parts[1]
        return cls(split_items(specs), Mesh.from_string(mesh))

    def to_string(self) -> str:
        specs = "".join(f"{spec}," for spec in self._specs)
        return f"sharding_specs:{specs} mesh:{self._mesh.to_string()}"

    @property
    def sharding_specs(self) -> list[str]:
        return list(self._specs)

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def rank(self) -> int:
        return len(self._specs)

    @property
    def shape(self) -> list[int]:
        """The shape of the mesh."""
        return self._mesh.shape()

    def num_shards(self, idx: int) -> int:
        """The pieces that this tensor axis is split into."""
        spec = self._specs[_axis(idx, self.rank)]
        if spec == MATCH:
            raise BadInput(f"axis {idx} of the layout is MATCH, which only `relayout` takes")
        return 1 if spec == UNSHARDED else self._mesh.dim_size(spec)

    def delete(self, dims: int | Iterable[int]) -> Layout:
        """The layout without these tensor axes."""
        axes = listed("dims", dims) if isinstance(dims, Iterable) else [dims]
        gone = {_axis(axis, self.rank) for axis in axes}
        return Layout([s for axis, s in enumerate(self._specs) if axis not in gone], self._mesh)

    def is_fully_replicated(self) -> bool:
        return all(spec == UNSHARDED for spec in self._specs)

    def is_batch_parallel(self) -> bool:
        """Whether axis 0 is sharded, and no other."""
        return (
            self.rank > 0 and self._specs[0] in self._mesh and self.delete(0).is_fully_replicated()
        )

    def offset_to_shard(self) -> list[tuple[int, ...]]:
        """For each device of the mesh, which piece it holds of each axis."""
        locations = self._mesh.unravel_index().values()
        return [tuple(at.get(spec, 0) for spec in self._specs) for at in locations]

    def offset_tuple_to_global_index(self, offset_tuple: Sequence[int]) -> int:
        """A shard's number, counting row-major."""
        index = 0
        for offset, shards in self._with_shards("offset_tuple", offset_tuple):
            index = index * shards + integer("offset", offset, 0, shards - 1)
        return index

    def local_shape_from_global_shape(self, global_shape: Sequence[int]) -> list[int]:
        pairs = self._with_shards("shape", global_shape)
        for axis, (length, shards) in enumerate(pairs):
            if length % shards:
                raise BadInput(
                    f"axis {axis} of length {length} does not divide into {shards} shards over "
                    f"{self._specs[axis]!r}; pad it, or leave it unsharded"
                )
        return [length // shards for length, shards in pairs]

    def global_shape_from_local_shape(self, local_shape: Sequence[int]) -> list[int]:
        return [length * shards for length, shards in self._with_shards("shape", local_shape)]

    def _with_shards(self, what: str, values: Sequence[int]) -> list[tuple[int, int]]:
        numbers = [integer(what, value, 0) for value in listed(what, values)]
        if len(numbers) != self.rank:
            raise BadInput(
                f"the layout {self.sharding_specs} has rank {self.rank}, but the {what} "
                f"{numbers} has {len(numbers)}; give one spec for each axis"
            )
        return [(number, self.num_shards(axis)) for axis, number in enumerate(numbers)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self._specs, self._mesh) == (
            other._specs,
            other._mesh,
        )

    def __hash__(self) -> int:
        return hash((self._specs, self._mesh))

    def __repr__(self) -> str:
        return f"Layout({self.sharding_specs}, {self._mesh!r})"


def _rank(rank: int) -> int:
    return integer("rank", rank, 0, MOST_AXES)


def _axis(axis: int, rank: int) -> int:
    if not rank:
        raise BadInput(f"a layout of rank 0 has no axis {axis!r:.80}")
    return integer(f"axis of a layout of rank {rank}", axis, -rank, rank - 1) % rank
