"""Between a dtensor and its components, one for each local device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tickwise.dtensor._arguments import instance, listed
from tickwise.dtensor._grid import ALL_CLIENTS, grid_of
from tickwise.dtensor._layout import Layout
from tickwise.dtensor._relayout import (
    Claim,
    as_tensor,
    block_of,
    check_claims,
    digest,
    fresh,
    layout_of,
    relaid,
    require_eager,
)
from tickwise.dtensor._tensor import DTensor, Share
from tickwise.errors import BadInput


def pack(tensors: Sequence[Any], layout: Layout, *, check_replicas: bool = True) -> Tensor:
    """A dtensor of these components, one for each local device. They are copied.

    Replicas must be equal bit for bit, unless `check_replicas` is False; then any may be used.
    """
    require_eager("pack")
    mesh, specs = instance("layout", layout, Layout).mesh, layout.sharding_specs
    components: list[Tensor] = []

    def claim() -> Claim:
        components.extend(_checked(tensors, layout))
        if not check_replicas or _replicas(layout) == 1:
            return Claim.of(components[0], layout)
        digests = [
            (id, tuple(map(mesh.device_location(id).get, specs)), digest(component))
            for id, component in zip(mesh.local_device_ids(), components, strict=True)
        ]
        return Claim.of(components[0], layout, digests)

    fix = "shard that axis, or pass `check_replicas=False`"
    check_claims("each component", grid_of(mesh).together("pack", claim), fix)
    packed: Tensor = _Pack.apply(layout, *components)  # type: ignore[no-untyped-call]
    return packed


def unpack(tensor: Tensor) -> list[Tensor]:
    """Copies of this client's components, in the order of `mesh.local_device_ids()`."""
    require_eager("unpack")
    return list(_Unpack.apply(tensor, layout_of(tensor)))  # type: ignore[no-untyped-call]


def _checked(tensors: Sequence[Any], layout: Layout) -> list[Tensor]:
    given, ids = listed("tensors", tensors), layout.mesh.local_device_ids()
    if len(given) != len(ids):
        raise BadInput(
            f"expected a component for each of {len(ids)} local devices, got {len(given)}"
        )
    if any(isinstance(x, DTensor) for x in given):
        raise BadInput("a component cannot be a dtensor; use `relayout`, or `unpack` it first")
    first, *_ = components = list(map(as_tensor, given))
    for id, x in zip(ids, components, strict=True):
        if (x.dtype, x.shape) != (first.dtype, first.shape):
            raise BadInput(
                f"components must be alike, but device {ids[0]} has {first.dtype} of shape "
                f"{list(first.shape)} and device {id} has {x.dtype} of shape {list(x.shape)}"
            )
    layout.global_shape_from_local_shape(first.shape)
    return components


def _replicas(layout: Layout) -> int:
    return layout.mesh.size // math.prod(map(layout.num_shards, range(layout.rank)))


def _zero_block(component: Tensor, layout: Layout) -> Tensor:
    grid, shape = grid_of(layout.mesh), layout.global_shape_from_local_shape(component.shape)
    return component.new_zeros(grid.block_shape(shape, layout.sharding_specs), device=grid.device)


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, *components: Tensor) -> Tensor:
        ctx.layout, ctx.devices = layout, [x.device for x in components]
        grid, block = grid_of(layout.mesh), _zero_block(components[0], layout)
        by_id = dict(zip(layout.mesh.local_device_ids(), components, strict=True))
        if ALL_CLIENTS in grid.splits and grid.peers > 1:
            own = torch.stack([by_id[id].to(grid.device) for id in sorted(by_id)])
            every = grid.gathered(own, 0, ALL_CLIENTS)
            by_id = dict(enumerate(every, layout.mesh.min_global_device_id()))
        for id, component in reversed(by_id.items()):
            grid.component(block, layout.sharding_specs, id).copy_(component)
        return DTensor(Share.of(block, layout))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Replicas share the gradient, as `unpack` adds theirs up.
        parts = unpack(relaid(gradient, ctx.layout))
        pairs = zip(parts, ctx.devices, strict=True)
        return None, *(part.to(device) / _replicas(ctx.layout) for part, device in pairs)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: Layout) -> tuple[Tensor, ...]:
        ctx.layout, ctx.is_plain = layout, not isinstance(tensor, DTensor)
        grid, block, specs = grid_of(layout.mesh), block_of(tensor, layout), layout.sharding_specs
        return tuple(fresh(grid.component(block, specs, id)) for id in grid.mesh.local_device_ids())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        layout, grid = ctx.layout, grid_of(ctx.layout.mesh)
        plain = [relaid(g, None) if isinstance(g, DTensor) else g for g in gradients]
        block, specs = _zero_block(plain[0], layout), layout.sharding_specs
        for id, gradient in zip(layout.mesh.local_device_ids(), plain, strict=True):
            grid.component(block, specs, id).add_(gradient)
        block = grid.summed(block, [dim for dim in grid.splits if dim not in specs])
        return block if ctx.is_plain else DTensor(Share.of(block, layout)), None
