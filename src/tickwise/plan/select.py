"""Gives each call the cheapest kernel that applies, with the copies that this kernel needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tickwise.errors import Unsupported
from tickwise.plan.kernel import Kernel, Split
from tickwise.plan.packing import Recipe
from tickwise.plan.places import Buffer, Place, Space
from tickwise.plan.schedule import Call, Function, Loop, Schedule, Statement, calls_of
from tickwise.plan.target import Target

# Handing a part to another thread and back costs some hundreds of cycles, and its data more.
_SHARED_CYCLES = 4000
_SHARED_IN_FULL_BATCH = 50_000
_CACHED_BYTES = 448 << 10  # of weights, in the smallest second-level cache that is common


def select_kernels(schedule: Schedule) -> Schedule:
    packed: dict[Recipe, Buffer] = {}

    def once(place: Place) -> Place:
        if (recipe := place.buffer.recipe) is None:
            return place
        return replace(place, buffer=packed.setdefault(recipe, place.buffer))

    def selected(statements: Sequence[Statement], target: Target) -> Iterator[Statement]:
        for statement in statements:
            if isinstance(statement, Loop):
                kernels = tuple(each for each in target.kernels if not each.keeps_cache)
                body = selected(statement.body, replace(target, kernels=kernels))
                yield replace(statement, body=tuple(body))
            elif isinstance(statement, Call):
                for call in _cheapest(statement, target)[1]:
                    yield replace(call, operands=tuple(map(once, call.operands)))
            else:
                yield statement

    def of(function: Function) -> list[Statement]:
        threads = schedule.target.threads and function is schedule.step
        read = {x.buffer for call in calls_of(function.statements) for x in call.operands}
        is_far = sum(each.nbytes for each in read if each.space is Space.WEIGHTS) > _CACHED_BYTES
        target = replace(schedule.target, threads=threads, has_far_weights=is_far)
        return [*selected(function.statements, target)]

    chosen = schedule.rewritten(of)
    own = (x.buffer for call in calls_of(chosen.step.statements) for x in call.workspace)
    caches = tuple(buffer for buffer in own if buffer.space is Space.STATE)
    return replace(chosen, state=replace(chosen.state, caches=caches))


def _split(call: Call, kernel: Kernel, cycles: float, target: Target) -> Split | None:
    """Only where it saves time, and where the parts write to different elements."""
    items = call.result.shape[0]
    least = max(1, math.ceil(_SHARED_CYCLES * items / max(cycles, 1)))
    is_worth = least <= min(items, target.batch.usual) or cycles >= _SHARED_IN_FULL_BATCH
    if not (target.threads and is_worth) or (split := kernel.split(call, target)) is None:
        return None
    for _, y in call.tail.stores:
        if any(y.shape[axis] > 1 and not y.strides[axis] for axis in split.axes):
            return None
    return replace(split, least_items=least)


def _cheapest(call: Call, target: Target) -> tuple[float, list[Call]]:
    able = (each for each in target.kernels if each.applies(call) and each.suits(call, target))
    offers = [_offer(record, call, target) for record in able]
    if not offers:
        node = call.nodes[0]
        raise Unsupported(
            f"{node.source!r} uses `{node.op.name}`, which has no kernel for {target.name}. "
            "Fix: pass backend='torch'."
        )
    return min(offers, key=lambda offer: offer[0])


def _offer(record: type[Kernel], call: Call, target: Target) -> tuple[float, list[Call]]:
    """The cost of a call on this kernel, and the calls that it then takes."""
    before, after, staged = [], [], {}
    for place in dict.fromkeys(record.misfits(call)):
        if place not in call.operands:
            own = Place.scratch(place.buffer.dtype, place.shape)
            after.append(_cheapest(Call.copy(own, place, call.layers[0]), target))
        else:
            once = place if place.strides[1] else place.narrowed(1, 0, 1)
            own = Place.scratch(place.buffer.dtype, once.shape)
            before.append(_cheapest(Call.copy(once, own, call.layers[0]), target))
        staged[place] = own.broadcast(place.shape)
    if staged:
        operands = tuple(staged.get(x, x) for x in call.operands)
        stores = [(y, staged.get(place, place)) for y, place in call.tail.stores]
        call = replace(call, operands=operands, tail=replace(call.tail, stores=stores))
    kernel = record.choose(call, target)
    cycles = kernel.cost(call, target)
    chosen = replace(
        call,
        kernel=kernel,
        operands=kernel.packed(call, target),
        workspace=kernel.workspace(call, target),
        split=_split(call, kernel, cycles, target),
    )
    parts = [*before, (cycles, [chosen]), *after]
    return sum(cost for cost, _ in parts), [each for _, calls in parts for each in calls]
