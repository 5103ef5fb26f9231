"""Sorts the nodes of a loop's step into scans, and what can be computed for all rounds at once."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tickwise.ir import Graph, Kind, Node, Role, Tensor, constant
from tickwise.ops import primitives
from tickwise.ops.builder import current
from tickwise.ops.composites.rings import Ring, rings
from tickwise.ops.primitives.base import producer
from tickwise.ops.primitives.pointwise import ADD
from tickwise.ops.primitives.products import Dense
from tickwise.ops.primitives.views import Concat


def single(x: Tensor) -> Tensor:
    """Stands for one frame of it."""
    return Tensor(None, x.frame, x.dtype)


class Stages:
    def __init__(
        self,
        nodes: Sequence[Node],
        stacked: dict[Tensor, Tensor],
        firsts: Mapping[Tensor, Tensor],
        nexts: Mapping[Tensor, Tensor],
    ) -> None:
        """`stacked` has the sequence of each item; the last two have the values of each carry."""
        self.nodes = _with_split_products(nodes, firsts)
        self.stacked, self.firsts, self.nexts = dict(stacked), firsts, dict(nexts)
        self.varying = _after(self.nodes, [*stacked, *firsts])
        self.frames: Any = next(iter(stacked.values())).frames
        self.source = current().source
        order = {y: at for at, node in enumerate(self.nodes) for y in node.outputs}
        self.rings = sorted(rings(self.nodes, firsts, nexts), key=lambda x: order.get(x.source, -1))

    def results(self, wanted: Sequence[Tensor]) -> list[Tensor]:
        """Those tensors of the step, for all rounds."""
        for ring in self.rings:
            self._read_from_history(ring, wanted)
        self._scan(self._live(wanted), wanted)
        found = [*map(self.for_all_time, wanted)]
        current().source = self.source
        return found

    def _read_from_history(self, ring: Ring, wanted: Sequence[Tensor]) -> None:
        """Unless it feeds its own source, or nothing needs it."""
        carries = self._live([ring.source])
        if ring.tensor in self._read([ring.source]) or ring.tensor not in self._read(wanted):
            return
        later = _after(self.nodes, [ring.tensor, *self.nexts.keys() - carries])
        needed = self._read(wanted)
        readers = (node for node in self.nodes if later & needed & {*node.outputs})
        ends = [*wanted, *(y for x, y in self.nexts.items() if x in needed and x not in carries)]
        shared = [ring.source, *ends, *(x for node in readers for x in node.inputs)]
        self._scan(carries, [x for x in shared if x not in later])
        source = self.for_all_time(ring.source)
        self._stack({ring.tensor: ring.for_all_time(source, self.frames)})

    def _stack(self, found: Mapping[Tensor, Tensor]) -> None:
        """They are items from now on."""
        self.stacked.update(found)
        self.nodes = [node for node in self.nodes if not all(y in found for y in node.outputs)]
        self.nexts = {x: y for x, y in self.nexts.items() if x not in found}

    def _scan(self, carries: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
        if not carries:
            return
        recurrent, updates = _after(self.nodes, carries), [self.nexts[x] for x in carries]
        given = self._given(updates, wanted, recurrent)
        body = self._body([*updates, *given], recurrent)
        made = {*carries, *(y for node in body for y in node.outputs)}
        read = dict.fromkeys([*(x for node in body for x in node.inputs), *updates])
        outer = [x for x in read if x not in made and x.kind is not Kind.CONSTANT]
        items = [x for x in outer if x in self.varying] or [next(iter(self.stacked))]
        captured = [x for x in outer if x not in self.varying]
        sequences, firsts = [*map(self.for_all_time, items)], [self.firsts[x] for x in carries]
        graph = _copy(Graph((*items, *carries, *captured), tuple(body), (*updates, *given)))
        current().source = self.source
        results = primitives.scan(graph, sequences, firsts, captured, axis=0)
        self._stack(dict(zip(given, results, strict=True)))

    def _read(self, results: Sequence[Tensor]) -> set[Tensor]:
        """All that they depend on, also by way of earlier rounds."""
        read: set[Tensor] = set()
        while True:
            needs = [*results, *(y for x, y in self.nexts.items() if x in read)]
            found = {*needs, *(x for node in self._before(needs) for x in node.inputs)}
            if read == (read := found):
                return read

    def _live(self, results: Sequence[Tensor]) -> list[Tensor]:
        read = self._read(results)
        return [carry for carry in self.nexts if carry in read]

    def _before(self, results: Sequence[Tensor]) -> Sequence[Node]:
        return Graph((), tuple(self.nodes), tuple(results)).pruned().nodes

    def _given(
        self, updates: Sequence[Tensor], wanted: Sequence[Tensor], recurrent: Collection[Tensor]
    ) -> list[Tensor]:
        """What the scan gives. A large state stays inside, unless a weight waits for it."""
        inside = set(self._before(updates))
        after = [x for x in self._before(wanted) if x not in inside and x.outputs[0] in recurrent]
        made = {y for node in after for y in node.outputs}
        read = dict.fromkeys([*wanted, *(x for node in after for x in node.inputs)])
        early = [x for x in read if x in recurrent and x not in made]
        late = [x for x in dict.fromkeys(wanted) if x in recurrent]
        has_weights = any(isinstance(node.op, Dense) for node in after)
        is_small = sum(x.nbytes for x in early) <= 2 * sum(x.nbytes for x in late)
        return early if has_weights or is_small else late

    def _body(self, results: Sequence[Tensor], recurrent: Collection[Tensor]) -> list[Node]:
        """A view of an item is taken inside, since it may repeat what it is taken of."""
        needed, kept = set(results), []
        for node in reversed(self.nodes):
            y = node.outputs[0]
            is_view = node.op.role is Role.VIEW and y in self.varying
            if needed.intersection(node.outputs) and (y in recurrent or is_view):
                needed.update(node.inputs)
                kept.append(node)
        return kept[::-1]

    def for_all_time(self, x: Tensor) -> Tensor:
        if x not in self.varying:
            return primitives.repeat(x, self.frames)
        builder, stacked = current(), self.stacked
        needed, missing = {x}, []
        for node in reversed(self.nodes):
            if any(y in needed and y in self.varying and y not in stacked for y in node.outputs):
                needed.update(node.inputs)
                missing.append(node)
        for node in reversed(missing):
            builder.source = node.source
            outputs = [Tensor(self.frames, y.frame, y.dtype) for y in node.outputs]
            builder.add(node.op, [stacked.get(each, each) for each in node.inputs], outputs)
            stacked.update(zip(node.outputs, outputs, strict=True))
        return stacked[x]


def _with_split_products(nodes: Sequence[Node], carries: Iterable[Tensor]) -> list[Node]:
    """A weight on a frame and a state side by side is two, of which one need not wait."""
    recurrent, found = _after(nodes, carries), []
    for node in nodes:
        join = producer(node.inputs[0], Concat) if node.op == Dense(1) else None
        parts = join[1].inputs if join and join[0].axis == len(node.inputs[0].frame) else ()
        waits = [x in recurrent for x in parts]
        if len(parts) != 2 or waits[0] == waits[1] or len(node.inputs[1].frame) != 2:
            found.append(node)
            continue
        (_, matrix, bias), y = node.inputs, node.output
        halves = np.split(matrix.held.read(), [parts[0].frame[-1]], 1)
        biases = [bias, constant(np.zeros(bias.frame, bias.dtype))]
        shares = single(y), single(y)
        for x, half, own, share in zip(parts, halves, biases, shares, strict=True):
            operands = x, constant(half, matrix.name), own
            found.append(Node(node.op, operands, (share,), node.source))
        found.append(Node(ADD, shares, (y,), node.source))
    return found


def _after(nodes: Sequence[Node], sources: Iterable[Tensor]) -> set[Tensor]:
    found = set(sources)
    for node in nodes:
        if found.intersection(node.inputs):
            found.update(node.outputs)
    return found


def _copy(graph: Graph) -> Graph:
    """With tensors of its own, since a tensor belongs to one graph."""
    own = {x: single(x) for x in (*graph.inputs, *(y for n in graph.nodes for y in n.outputs))}

    def renamed(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(own.get(x, x) for x in tensors)

    nodes = (Node(n.op, renamed(n.inputs), renamed(n.outputs), n.source) for n in graph.nodes)
    return Graph(renamed(graph.inputs), tuple(nodes), renamed(graph.outputs))
