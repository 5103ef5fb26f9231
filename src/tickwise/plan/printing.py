"""The result of each pass, as text for people."""

from collections.abc import Iterator, Sequence

from tickwise.ir.graph import Printer
from tickwise.plan.fuse import Fused
from tickwise.plan.names import labels
from tickwise.plan.places import Place
from tickwise.plan.schedule import Call, Loop, Schedule, Statement


def groups(step: Fused, setup: Fused, adjust: Fused) -> str:
    printer = Printer()
    _ = [[*printer.graph(each.graph)] for each in (step, setup, adjust)]  # to label them in order

    def lines(fused: Fused, indent: str) -> Iterator[str]:
        for group in fused.groups:
            yield f"{indent}group -> {printer.labels(group.escaping)}"
            yield from (f"{indent}  {printer.node(node)}" for node in group.nodes)
            if group.body is not None:
                yield from lines(group.body, indent + "    ")

    settings = ["adjust:", *lines(adjust, "  "), ""] * bool(adjust.graph.outputs)
    return "\n".join(["setup:", *lines(setup, "  "), "", *settings, "step:", *lines(step, "  ")])


def schedule(schedule: Schedule) -> str:
    named = labels(schedule)

    def place(x: Place) -> str:
        if x.literal is not None:
            return str(x.buffer.dtype.type(x.literal))
        shifts = [f"{counter.name} * {stride}" for counter, stride in x.shifts]
        start = " + ".join([named[x.buffer].identifier, *[str(x.offset)] * bool(x.offset), *shifts])
        return f"{start}, shape {list(x.shape)}, strides {list(x.strides)}"

    def call(own: Call) -> Iterator[str]:
        ops = ", ".join(node.op.name for node in own.nodes)
        reads = (*own.operands, *own.tail.loads.values())
        yield f"{'copy' if own.is_copy else ops}  # {', '.join(own.layers)}"
        yield from (f"  reads  {place(x)}" for x in dict.fromkeys(reads))
        yield from (f"  writes {place(x)}" for x in own.writes)
        if own.kernel is not None:
            yield f"  kernel {own.kernel}"
        if own.split is not None:
            yield f"  {own.split}"

    def lines(statements: Sequence[Statement]) -> Iterator[str]:
        for each in statements:
            if isinstance(each, Loop):
                trips = place(each.trips) if isinstance(each.trips, Place) else each.trips
                own = [f"for {each.counter.name} in {trips}{', backwards' * each.reverse}:"]
                own += lines(each.body)
            elif isinstance(each, Call):
                own = [*call(each)]
            else:
                own = [f"mend the edges of {named[each.ring].identifier}"]
            yield from (f"  {line}" for line in own)

    text = [str(schedule.target), "", "setup:", *lines(schedule.setup.statements)]
    text += ["", "adjust:", *lines(schedule.adjust.statements)] * bool(schedule.adjust.statements)
    text += ["", "step:", *lines(schedule.step.statements)]
    text += ["", "memory:"]
    for buffer, label in (each for each in named.items() if each[0].nbytes):
        at = f"at {schedule.memory.offsets[buffer]} " if schedule.memory else ""
        recipe = f", {buffer.recipe}" * bool(buffer.recipe)
        where = f"{buffer.nbytes} bytes {at}of the {buffer.space.block}{recipe}"
        text.append(f"  {label.identifier}: {where}  # {label.owner}")
    return "\n".join(text)
