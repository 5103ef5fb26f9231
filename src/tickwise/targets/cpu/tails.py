"""Writes the tail of a call: pointwise ops on values in registers, then the stores."""

from collections.abc import Callable

from tickwise.ir import BOOL, Node, Tensor
from tickwise.ops.primitives.pointwise import Pointwise
from tickwise.plan.names import Names
from tickwise.plan.places import Place
from tickwise.plan.schedule import Tail
from tickwise.targets.cpu.syntax import Expr, Number, c_type
from tickwise.targets.cpu.writer import Index, Writer

_COSTLY_CYCLES = 8  # of a function such as `tanh`

Head = tuple[Tensor, str] | None  # the value that the kernel itself computes, and its C


def _is_costly(node: Node) -> bool:
    return isinstance(node.op, Pointwise) and node.op.costly


def cycles(tail: Tail) -> float:
    """Roughly, for one vector."""
    return sum(_COSTLY_CYCLES if _is_costly(node) else 0.5 for node in tail.computing)


def is_costly(tail: Tail) -> bool:
    return any(map(_is_costly, tail.computing))


def on_lanes(
    c: Writer, tail: Tail, index: Index, axis: int, lanes: Number, head: Head = None
) -> None:
    values = evaluate(c, tail, head, True, lambda place: c.load(place, index, axis, lanes))
    for y, place in tail.stores:
        c.store(place, index, axis, lanes, values[y])


def on_vectors(c: Writer, tail: Tail, index: Index, axis: int, width: int) -> None:
    """On `width` floats, op by op, so that the vectors' long waits overlap. `index` counts `v`."""
    vectors, lanes = -(-width // c.lanes), c.lanes_in(width, Expr("v"))
    values = evaluate(c, tail, None, True, lambda x: c.load(x, index, axis, lanes), vectors)
    with c.unrolled("v", vectors):
        for y, place in tail.stores:
            c.store(place, index, axis, lanes, values[y])


def on_scalars(c: Writer, tail: Tail, index: Index, head: Head = None) -> None:
    values = evaluate(c, tail, head, False, lambda place: c.element(place, index))
    for y, place in tail.stores:
        c.line(f"{c.element(place, index)} = {values[y]};")


def evaluate(
    c: Writer,
    tail: Tail,
    head: Head,
    on_lanes: bool,
    load: Callable[[Place], str],
    vectors: int = 1,
) -> dict[Tensor, str]:
    values: dict[Tensor, str] = {}
    loaded: dict[Place, str] = {}
    names = Names()

    def declare(tensor: Tensor, name: str, value: str) -> str:
        lanes_type, name = "tw_mask" if tensor.dtype == BOOL else "tw_vec", names.fresh(name)
        if vectors > 1:
            c.line(f"TW_EACH({lanes_type}, {name}, {vectors}, {value});")
            return f"{name}[v]"
        c.line(f"const {lanes_type if on_lanes else c_type(tensor.dtype)} {name} = {value};")
        return name

    def operand(node: Node, x: Tensor) -> str:
        if x in values:
            return values[x]
        place = tail.loads[node, x]
        if on_lanes and place.literal is not None:
            return load(place)
        if place not in loaded:
            loaded[place] = declare(x, "xyz"[len(loaded) % 3], load(place))
        return loaded[place]

    if head is not None:
        values[head[0]] = declare(head[0], "result", head[1])
    read_again = {x for node in tail.nodes for x in node.inputs}
    for node in tail.nodes:
        operands = [operand(node, x) for x in node.inputs]
        if isinstance(node.op, Pointwise):
            form = node.op.c_form(node, on_lanes).format(*operands)
            y = node.output
            if node.op.may_end_in_product and y.dtype.kind == "f" and y in read_again:
                form = (
                    f"tw_rounded({form})" if on_lanes else f"tw_rounded_{c_type(y.dtype)}({form})"
                )
            values[y] = declare(y, f"after_{node.op.name}", form)
        else:  # a reshape
            values[node.output] = operands[0]
    return values
