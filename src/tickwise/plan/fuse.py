"""Groups pointwise ops with the op that feeds them, so that values stay in registers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tickwise.ir import BOOL, FLOAT, Graph, Node, Role, Tensor
from tickwise.ops.primitives.loops import Scan
from tickwise.ops.primitives.pointwise import Pointwise
from tickwise.ops.primitives.views import Reshape

_MOST_MEMBERS = 96  # keeps each generated function small


@dataclass(eq=False)
class Group:
    """An optional head, then pointwise nodes on as many elements as it produces."""

    head: Node | None
    tail: list[Node] = field(default_factory=list)
    escaping: list[Tensor] = field(default_factory=list)  # its results that are needed outside
    body: Fused | None = None  # of a head that has one

    @property
    def nodes(self) -> list[Node]:
        return self.tail if self.head is None else [self.head, *self.tail]


@dataclass(frozen=True)
class Fused:
    graph: Graph
    groups: tuple[Group, ...]  # every node is in one, and they can run in this order


def extent(x: Tensor) -> tuple[int, ...]:
    """The shape without its static axes of size 1."""
    return (x.rows, *(size for size in x.frame if size != 1))


def renames(node: Node) -> bool:
    """Whether a node only adds or drops axes of size 1."""
    return isinstance(node.op, Reshape) and extent(node.inputs[0]) == extent(node.output)


def runs_on_lanes(node: Node) -> bool:
    """Whether a pointwise node has a vector form for its dtypes."""
    return isinstance(node.op, Pointwise) and node.op.has_vector_form(node)


def fuse(graph: Graph) -> Fused:
    fuser, outputs = _Fuser(graph), set(graph.outputs)
    groups = fuser.run()
    for group in groups:
        inside = set(group.nodes)
        results = (y for node in group.nodes for y in node.outputs)
        group.escaping = [
            y for y in results if y in outputs or not inside.issuperset(fuser.readers.get(y, ()))
        ]
        if group.head is not None and group.head.op.bodies:
            group.body = fuse(_needed_body(group.head, group.escaping))
    return Fused(graph, tuple(groups))


def _needed_body(node: Node, escaping: list[Tensor]) -> Graph:
    """A scan need not stack the outputs that nobody reads."""
    (body,) = node.op.bodies
    if isinstance(node.op, Scan):
        stacked = zip(node.outputs, body.outputs[node.op.carries :], strict=True)
        needed = (item for y, item in stacked if y in escaping)
        body = replace(body, outputs=(*body.outputs[: node.op.carries], *needed))
    return body.pruned()


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.groups: list[Group] = []
        self.readers = graph.readers()
        self.ready: dict[Tensor, int] = {}  # the group after which a tensor can be read
        self.in_registers: set[Tensor] = set()  # readable within that group too
        self.waiting: dict[Tensor, list[Node]] = {}  # nodes that will go with their only reader
        self.views: dict[int, list[Node]] = {}

    def run(self) -> list[Group]:
        for node in self.graph.nodes:
            if node.op.role is Role.POINTWISE or (renames(node) and node.inputs[0] in self.waiting):
                self.add_pointwise(node)
            elif node.op.role is Role.VIEW:
                self.add_view(node)
            else:
                self.start(Group(node))
        ordered = [Group(view) for view in self.views.get(-1, ())]
        for index, group in enumerate(self.groups):
            ordered += [group, *(Group(view) for view in self.views.get(index, ()))]
        return ordered

    def start(self, group: Group) -> None:
        self.groups.append(group)
        self.settle(group.nodes, len(self.groups) - 1)

    def settle(self, nodes: list[Node], index: int) -> None:
        for node in nodes:
            self.ready.update(dict.fromkeys(node.outputs, index))
            if node.op.role in (Role.POINTWISE, Role.TILED) or renames(node):
                self.in_registers.update(node.outputs)

    def add_view(self, node: Node) -> None:
        index = self.ready.get(node.inputs[0], -1)
        if renames(node) and node.inputs[0] in self.in_registers:
            self.groups[index].tail.append(node)
            self.settle([node], index)
        else:
            self.ready[node.output] = index
            self.views.setdefault(index, []).append(node)

    def add_pointwise(self, node: Node) -> None:
        bundle = [early for x in dict.fromkeys(node.inputs) for early in self.waiting.pop(x, ())]
        bundle.append(node)
        own = {member.output for member in bundle}
        operands = [x for member in bundle for x in member.inputs if x not in own]
        latest = max((self.ready.get(x, -1) for x in operands), default=-1)
        # Where its operand has to be stored anyway, joining early would only add another store.
        shared = any(self.ready.get(x) == latest and len(self.readers[x]) > 1 for x in operands)
        rather_waits = (shared or node.output.dtype == BOOL) and self.can_wait(bundle)
        if latest >= 0 and not rather_waits and self.can_join(bundle, operands, latest):
            self.groups[latest].tail += bundle
            self.settle(bundle, latest)
        elif self.can_wait(bundle):
            self.waiting[node.output] = bundle
        else:
            self.start(Group(None, bundle))

    def can_join(self, bundle: list[Node], operands: list[Tensor], index: int) -> bool:
        group = self.groups[index]
        if any(self.ready.get(x) == index and x not in self.in_registers for x in operands):
            return False
        if extent(group.nodes[0].output) != extent(bundle[-1].output):
            return False
        if len(group.tail) + len(bundle) > _MOST_MEMBERS:
            return False
        on_lanes = runs_on_lanes(bundle[0])
        if group.head is None:
            return on_lanes == runs_on_lanes(group.tail[0])
        on_lanes = on_lanes and group.head.output.dtype == FLOAT
        return on_lanes and not any(
            isinstance(member.op, Pointwise) and member.op.costly for member in bundle
        )

    def can_wait(self, bundle: list[Node]) -> bool:
        y = bundle[-1].output
        while len(self.readers.get(y, ())) == 1 and y not in self.graph.outputs:
            (reader,) = self.readers[y]
            if not renames(reader):
                return (
                    reader.op.role is Role.POINTWISE
                    and extent(reader.output) == extent(y)
                    and runs_on_lanes(reader) == runs_on_lanes(bundle[0])
                    and len(bundle) < _MOST_MEMBERS // 4
                )
            y = reader.output
        return False
