"""Streams split over a mesh dimension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tickwise.dtensor import _checkpoint
from tickwise.dtensor._arguments import instance, integer
from tickwise.dtensor._clients import same
from tickwise.dtensor._fleet_pool import FleetPool
from tickwise.dtensor._grid import grid_of
from tickwise.dtensor._layout import Layout
from tickwise.dtensor._mesh import Mesh
from tickwise.dtensor._tensor import DTensor, Share
from tickwise.errors import BadInput
from tickwise.ir.model import Port
from tickwise.runtime import ports, snapshots

if TYPE_CHECKING:
    from tickwise.runtime.pool import Pool
    from tickwise.runtime.program import Program


class Fleet:
    """A fixed number of streams, of which each client computes its share. Made by `Program.shard`.

    All clients make the same calls, each from one thread. `push` and `state` wait for no other.

    >>> from tickwise import dtensor
    >>> program = tw.compile(torch.nn.AvgPool1d(2), torch.zeros(1, 8))
    >>> fleet = program.shard(dtensor.create_mesh({"x": 2}), "x", streams=2)
    >>> dtensor.unpack(fleet.push(torch.tensor([[1.0, 3.0], [5.0, 7.0]])))
    [tensor([[[2.]]]), tensor([[[6.]]])]
    """

    def __init__(self, program: Program, mesh: Mesh, dim: str, streams: int, *fixed: Any) -> None:
        self._grid = grid = grid_of(instance("mesh", mesh, Mesh))
        self._interface = interface = program._interface
        self._dim, self._streams = dim, streams
        self._layouts: dict[int, Layout] = {}
        self._identity = {
            "model": program._fingerprint,
            "timing": interface.state_form.timing,
            "state": snapshots.VERSION,
        }

        def start() -> tuple[Any, str]:
            if integer("streams", streams, 1) % (shards := mesh.dim_size(dim)):
                raise BadInput(
                    f"{streams} streams do not divide into {shards} shards over {dim!r}; "
                    f"round up to {streams + -streams % shards}"
                )
            count, place = streams // grid.splits.get(dim, 1), grid.place.get(dim, 0)
            self._own = range(count * place, count * (place + 1))
            rows = self._own_controls(fixed)
            self._pool = FleetPool(interface, mesh.num_local_devices(), self._own, streams, rows)
            return self._identity, f"{streams} streams over {dim!r}"

        grid.require_peers()
        programs, fleets = zip(*grid.together("shard", start), strict=True)
        same("the program, with its weights,", list(programs))
        same("the fleet", list(fleets))

    @property
    def local(self) -> Pool:
        """This process's pool, for driving its streams one by one."""
        return self._pool

    @property
    def ids(self) -> list[int]:
        """The numbers of this process's streams, which are also their ids in `local`."""
        return list(self._own)

    def push(self, *chunks: Any) -> Any:
        """Feed every stream. Row `i` of each chunk and of each result belongs to stream `i`.

        A chunk is a dtensor sharded on axis 0, or a plain array that is the same on all clients.
        """
        streamed = self._interface.streamed
        ports.check_count("chunk", streamed, chunks)
        return self._result(self._pool._push_all(list(map(self._own_rows, streamed, chunks))))

    def flush(self) -> Any:
        """The remaining frames. The streams are then fresh again."""
        lengths = set().union(*self._grid.together("flush", self._pool._tail_lengths))
        if len(lengths) > 1:
            raise BadInput(
                "the streams have different numbers of frames left; end each with "
                "`fleet.local.close`"
            )
        return self._result(self._pool._flush_all())

    def reset(self) -> None:
        """Make every stream forget its input so far."""
        self._pool._reset_all()

    def set(self, *fixed: Any) -> None:
        """New values of the fixed inputs, with the streams on axis 0. See `Stream.set`."""
        checked: list[list[Any]] = []
        self._grid.together(
            "set", lambda: checked.extend(self._pool._check_all(self._own_controls(fixed)))
        )
        for id, controls in zip(self._own, checked, strict=True):
            self._pool._set(id, controls)

    def state(self) -> dict[str, Tensor]:
        """A copy of the streams' state, sharded on axis 0. `"age"` counts each one's input."""
        return {name: self._sharded(block) for name, block in self._pool._export_all().items()}

    def save(self, folder: _checkpoint.Folder) -> None:
        """Replace the checkpoint in `folder`, which all clients must share, in one atomic step."""
        state: dict[str, Tensor] = {}
        self._grid.together("save", lambda: state.update(self.state()))
        _checkpoint.save(self._grid, folder, state, self._identity)

    def restore(self, folder: _checkpoint.Folder) -> None:
        """Go on from a checkpoint of this program and number of streams, saved on any mesh."""
        like = {name: self._sharded(block) for name, block in self._pool._blank_state().items()}
        state, parsed = _checkpoint.restore(self._grid, folder, like, self._identity), []

        def parse() -> set[int]:
            blocks = {name: x._share.block().numpy(force=True) for name, x in state.items()}
            parsed.extend(self._pool._parse_all(blocks))
            return set(blocks["age"].tolist())

        self._pool._import_all(parsed, set().union(*self._grid.together("restore", parse)))

    def _layout(self, rank: int) -> Layout:
        if rank not in self._layouts:
            self._layouts[rank] = Layout.batch_sharded(self._grid.mesh, self._dim, rank)
        return self._layouts[rank]

    def _sharded(self, block: Any) -> DTensor:
        block = torch.from_numpy(block) if isinstance(block, np.ndarray) else block
        return DTensor(Share.of(block.to(self._grid.device), self._layout(block.ndim)))

    def _result(self, blocks: list[Any]) -> Any:
        return self._interface.packed(list(map(self._sharded, blocks)))

    def _own_rows(self, port: Port, x: Any) -> Any:
        """This client's part of an input, as an array if the pool has a short way for it."""
        share = x._share if isinstance(x, DTensor) else None
        if share is None:
            ports.check_values(port, x)
        shape = x.shape if share is None else share.geometry.shape
        if not shape or shape[0] != self._streams:
            raise BadInput(
                f"{port.name}: expected {self._streams} streams on axis 0, "
                f"got shape {ports.describe(shape)}"
            )
        if share is not None and share.layout == self._layout(len(shape)):
            rows = share.block()
        elif share is None or share.layout == Layout.replicated(self._grid.mesh, len(shape)):
            rows = (x if share is None else share.block())[self._own.start : self._own.stop]
        else:
            raise BadInput(
                f"{port.name}: expected {self._layout(len(shape))}, got {share.layout}; "
                "`relayout` it first"
            )
        array = ports.plain_view(rows)
        return rows if array is None else array

    def _own_controls(self, fixed: Sequence[Any]) -> list[Any]:
        ports.check_count("fixed input", self._interface.controls, fixed)
        return list(map(self._own_fixed, self._interface.controls, fixed))

    def _own_fixed(self, port: Port, x: Any) -> Any:
        rows = self._own_rows(port, x)
        return rows[:, None] if rows.ndim == len(port.frame) and port.frame[0] == 1 else rows

    def __reduce__(self) -> Any:
        raise TypeError("a Fleet cannot be copied or pickled; use `save` and `restore`")

    def __repr__(self) -> str:
        return f"<Fleet of {self._streams} streams over {self._dim!r} of {self._grid.mesh!r}>"
