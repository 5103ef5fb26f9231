"""Pointwise expressions: as the tail of another kernel, or in loops of their own."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tickwise.ir import BOOL, FLOAT, Node, Tensor
from tickwise.ops.primitives.pointwise import Cast
from tickwise.ops.primitives.views import Reshape
from tickwise.plan.fuse import runs_on_lanes
from tickwise.targets.cpu.places import Place
from tickwise.targets.cpu.writer import Index, Kernel, c_type


@dataclass(frozen=True)
class Tail:
    """Nodes that run on values in registers. All places have the kernel's shape."""

    head: Tensor | None  # the value that the kernel itself computes
    nodes: Sequence[Node]
    loads: Mapping[tuple[Node, Tensor], Place]
    stores: Sequence[tuple[Tensor, Place]]

    @property
    def places(self) -> list[Place]:
        return [*(place for _, place in self.stores), *self.loads.values()]

    def mapped(self, change: Callable[[Place], Place]) -> "Tail":
        loads = {key: change(place) for key, place in self.loads.items()}
        return Tail(self.head, self.nodes, loads, [(y, change(place)) for y, place in self.stores])

    def _evaluate(
        self, k: Kernel, head: str, on_lanes: bool, load: Callable[[Place], str]
    ) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {}
        loaded: dict[Place, str] = {}
        numbers = iter(range(1 << 30))

        def declare(tensor: Tensor, value: str) -> str:
            lanes_type = "tw_mask" if tensor.dtype == BOOL else "tw_vec"
            name = f"t{next(numbers)}"
            k.line(f"{lanes_type if on_lanes else c_type(tensor.dtype)} {name} = {value};")
            return name

        def operand(node: Node, x: Tensor) -> str:
            if x in names:
                return names[x]
            if (place := self.loads[node, x]) not in loaded:
                loaded[place] = declare(x, load(place))
            return loaded[place]

        if self.head is not None:
            names[self.head] = declare(self.head, head)
        for node in self.nodes:
            operands = [operand(node, x) for x in node.inputs]
            if isinstance(node.op, Reshape):
                names[node.output] = operands[0]
            else:
                names[node.output] = declare(node.output, _form(node, on_lanes).format(*operands))
        return names

    def on_lanes(
        self, k: Kernel, index: Index, axis: int, lanes: int | str, head: str = ""
    ) -> None:
        names = self._evaluate(k, head, True, lambda place: k.load(place, index, axis, lanes))
        for y, place in self.stores:
            k.store(place, index, axis, lanes, names[y])

    def on_scalars(self, k: Kernel, index: Index, head: str = "") -> None:
        names = self._evaluate(k, head, False, lambda place: k.load_scalar(place, index))
        for y, place in self.stores:
            k.line(f"*({k.address(place, index)}) = {names[y]};")


def _form(node: Node, on_lanes: bool) -> str:
    if not isinstance(node.op, Cast):
        return node.op.vector if on_lanes else node.op.c
    if node.output.dtype == BOOL:
        return "{0} != 0"
    if on_lanes:
        return "tw_select({0}, tw_splat(1.0f), tw_splat(0.0f))"
    return "{0} != 0" if node.inputs[0].dtype == BOOL else f"({c_type(node.output.dtype)}){{0}}"


def copy(source: Place, destination: Place) -> Tail:
    x, y = (Tensor(None, (), source.buffer.dtype) for _ in range(2))
    node = Node(Reshape(), (x,), (y,), "")
    return Tail(None, [node], {(node, x): source}, [(y, destination)])


def pointwise(k: Kernel, tail: Tail) -> None:
    computing = [node for node in tail.nodes if not isinstance(node.op, Reshape)]
    tail = tail.mapped(lambda place: place.picked([*range(len(place.shape)), None]))
    places, shape = tail.places, tail.places[0].shape
    runs = k.runs(places, range(len(shape)))
    inner = runs[-1] if runs else [len(shape) - 1]
    if any(p.wraps(inner[-1]) or (inner == [0] and k.per_stream(p)) for p in places):
        inner = [len(shape) - 1]
    if computing:
        on_lanes = runs_on_lanes(computing[0])
    else:
        is_float = places[0].buffer.dtype == FLOAT
        on_lanes = is_float and shape[inner[-1]] > 1 and all(p.is_lanes(inner[-1]) for p in places)
    k.note = ("pointwise" if computing else "copy") + " on scalars" * (not on_lanes)
    with contextlib.ExitStack() as loops:
        index = []
        for number, run in enumerate(run for run in runs if run != inner or not on_lanes):
            loops.enter_context(k.loop(f"i{number}", k.count(shape, run)))
            index.append((f"i{number}", run))
        if on_lanes:
            _vector_loop(k, tail, [*index, ("at", inner)], k.count(shape, inner))
        else:
            tail.on_scalars(k, index)


def _vector_loop(k: Kernel, tail: Tail, index: Index, total: int | str) -> None:
    lanes, inner = k.target.lanes, index[-1][1]
    if isinstance(total, int):
        k.tiled("at", total, lanes, lambda width: tail.on_lanes(k, index, inner[-1], width))
        return
    k.line("size_t at = 0;")
    with k.block(f"for (; at + {lanes} <= {total}; at += {lanes})"):
        tail.on_lanes(k, index, inner[-1], lanes)
    per_item = k.count(tail.places[0].shape, inner[1:])
    if not isinstance(per_item, int) or per_item % lanes:
        with k.block(f"if (at < {total})"):
            tail.on_lanes(k, index, inner[-1], f"{total} - at")
