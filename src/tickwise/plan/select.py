"""Gives each call the cheapest kernel that applies, with the copies that this kernel needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tickwise.errors import Unsupported
from tickwise.plan.kernel import Kernel
from tickwise.plan.places import Place
from tickwise.plan.schedule import Call, Loop, Schedule, Statement
from tickwise.plan.target import Target


def select_kernels(schedule: Schedule) -> Schedule:
    return schedule.rewritten(lambda function: [*_selected(function.statements, schedule.target)])


def _selected(statements: Sequence[Statement], target: Target) -> Iterator[Statement]:
    for statement in statements:
        if isinstance(statement, Loop):
            yield replace(statement, body=tuple(_selected(statement.body, target)))
        elif isinstance(statement, Call):
            yield from _cheapest(statement, target)[1]
        else:
            yield statement


def _cheapest(call: Call, target: Target) -> tuple[float, list[Call]]:
    offers = [_offer(record, call, target) for record in target.kernels if record.applies(call)]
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
    chosen = replace(
        call,
        kernel=kernel,
        operands=kernel.packed(call, target),
        workspace=kernel.workspace(call, target),
        split=kernel.split(call, target),
    )
    parts = [*before, (kernel.cost(call, target), [chosen]), *after]
    return sum(cost for cost, _ in parts), [each for _, calls in parts for each in calls]
