"""Makes a scan of the cases of each loop in a trace.

Where the cases do the same, the body does it once. Only where they differ does it choose.
"""

import itertools
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tickwise.importers.torch.aten import fill_kind, named_arguments, op_name
from tickwise.importers.torch.frozen_noise import NOISE_OPS
from tickwise.importers.torch.loops import ops
from tickwise.importers.torch.loops.sizes import form, is_timed, time_axes

aten, own_ops = torch.ops.aten, torch.ops.tickwise
_FILLS = {"zeros": 0, "empty": 0, "ones": 1}


@dataclass(frozen=True)
class _Case:
    serial: int | None
    low: int
    high: int | None
    condition: Node | None = None


def rolled(exported: ExportedProgram) -> None:
    module, graph = exported.graph_module, exported.graph
    _prune(graph)
    _detach_fills(graph)
    _share(exported)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 4 * len(graph.nodes))
    try:
        for node in [*graph.nodes]:
            with graph.inserting_before(node):
                if node.target is own_ops.loop.default:
                    _roll(module, node)
                elif _sets_a_frame(node):
                    _roll_one_frame(module, node)
    finally:
        sys.setrecursionlimit(limit)
    _prune(graph)
    results = graph.output_node().args[0]
    for y, spec in zip(results, exported.graph_signature.output_specs, strict=True):
        spec.arg.name = y.name if isinstance(y, Node) else spec.arg.name
    module.recompile()


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _add(graph: Graph, like: Node, value: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node, which is blamed on the line of `like`."""
    node = graph.call_function(target, args, kwargs)
    node.meta = {**like.meta, "val": value}
    return node


def _full(like: Node, value: Any) -> Node:
    x = _value(like)
    options = {"dtype": x.dtype, "device": x.device}
    return _add(like.graph, like, x, aten.full.default, [*x.shape], value, **options)


def _replace(node: Node, new: Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def _prune(graph: Graph) -> None:
    """Also of checks, which would keep the runs that only served to learn something."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)


def _detach_fills(graph: Graph) -> None:
    """`zeros_like(x[t])` is the same in every round, and `copy_` forgets what was there."""
    for node in [*graph.nodes]:
        kind, x = fill_kind(op_name(node.target)), _value(node)
        source: Any = node.args[1] if node.target is aten.copy.default else None
        if isinstance(source, Node) and form(_value(source)) == form(x):
            _replace(node, source)
        elif source is not None and not time_axes(x):
            with graph.inserting_before(node):
                node.update_arg(0, _full(node, 0))
        elif kind and node.op == "call_function" and all(isinstance(n, int) for n in x.shape):
            given = named_arguments(node.target, node.args, node.kwargs)
            value = given.get("fill_value", given.get("value", _FILLS.get(kind)))
            if not isinstance(value, Node):
                with graph.inserting_before(node):
                    _replace(node, _full(node, value))


def _share(exported: ExportedProgram) -> None:
    """Afterwards, two nodes that compute the same are one."""
    specs, known = exported.graph_signature.input_specs, dict[Any, Node]()
    literals = {s.arg.name: s.target for s in specs if "lifted_tensor" in (s.target or "")}
    for node in [*exported.graph.nodes]:
        if node.name in literals and node.op == "placeholder":
            x: Any = exported.constants[literals[node.name] or ""]
            node.replace_all_uses_with(known.setdefault((form(x), repr(x.tolist())), node))
        elif node.op == "call_function" and op_name(node.target) not in NOISE_OPS:
            first = known.setdefault(_key(node.target, node.args, node.kwargs), node)
            if first is not node:
                _replace(node, first)


def _key(target: Any, args: Any, kwargs: Any) -> Any:
    return target, repr((args, kwargs))  # which tells 1 from 1.0, unlike `==`


def _first_frames(node: Node) -> tuple[int, int, int] | None:
    """The axis, the start and the size, if it takes a few frames from the start of a sequence."""
    if op_name(node.target) not in ("select", "slice", "narrow") or time_axes(_value(node)):
        return None
    x, dim, start = [*named_arguments(node.target, node.args, node.kwargs).values()][:3]
    dim, start = dim % _value(x).ndim, start or 0
    size = 1 if op_name(node.target) == "select" else _value(node).shape[dim]
    is_plain = isinstance(start, int) and isinstance(size, int) and node.args[4:] in ((), (1,))
    return (
        (dim, start, size) if is_plain and start >= 0 and is_timed(_value(x).shape[dim]) else None
    )


class _Body:
    def __init__(self, place: Node, numbers: Node, cases: Sequence[_Case]) -> None:
        self.place, self.numbers, self.graph = place, numbers, Graph()
        self.carries: dict[int, Node] = {}
        self.firsts: dict[int, Node] = {}
        self.givens: dict[int, Node] = {}
        self.items: dict[Node, Node] = {}
        self.captured: dict[Node, Node] = {}
        self._merged: dict[Any, Node] = {}
        self._inside = {case: self._varying(case) for case in cases}

    def _varying(self, case: _Case) -> set[Node]:
        """The nodes that are computed within the round: its own, and those of first frames."""
        own, early = set[Node](), set[Node]()
        for node in self.place.graph.nodes:
            sources = node.all_input_nodes
            if node.op != "call_function":
                continue
            if _case_of(node) is not None:
                own |= {node} if _case_of(node) == case.serial else set()
            elif own.intersection(sources) or _draws_anew(node, case):
                own.add(node)
            elif _first_frames(node) or (early.intersection(sources) and _is_static(node)):
                early.add(node)
        return own | early

    def _input(self, table: dict[Any, Node], key: Any, like: Node, value: Any) -> Node:
        if key not in table:
            with self.graph.inserting_before():
                table[key] = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
            table[key].meta = {**like.meta, "val": value}
        return table[key]

    def _item(self, sequence: Node) -> Node:
        x = _value(sequence)
        return self._input(self.items, sequence, sequence, x.new_empty(x.shape[1:]))

    def _call(self, like: Node, value: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
        if (key := _key(target, args, kwargs)) not in self._merged or op_name(target) in NOISE_OPS:
            self._merged[key] = _add(self.graph, like, value, target, *args, **kwargs)
        return self._merged[key]

    def merged(self, nodes: dict[_Case, Node]) -> Node:
        """A node of the body that has, in each of these cases, the value of that case's node."""
        if (key := tuple(nodes.items())) not in self._merged:
            groups: list[dict[_Case, Node]] = []
            for pair in reversed(nodes.items()):
                fits = (g for g in groups if all(self._is_alike(pair, x) for x in g.items()))
                if (group := next(fits, None)) is None:
                    groups.append(group := {})
                group[pair[0]] = pair[1]
            groups = self._without_first_value([dict(reversed(g.items())) for g in groups])
            found = self._built(groups[0])
            for group in groups[1:]:
                like = next(iter(group.values()))
                operands = self._condition(group), self._built(group), found
                found = self._call(like, _value(like), aten.where.self, *operands)
            self._merged[key] = found
        return self._merged[key]

    def _is_alike(self, first: tuple[_Case, Node], second: tuple[_Case, Node]) -> bool:
        """Whether one op can stand for both, given operands that do."""
        (case, a), (other, b) = first, second
        is_inside = [a in self._inside[case], b in self._inside[other]]
        if not any(is_inside):
            return a is b
        if a.target != b.target or _first_frames(a) or _first_frames(b):
            return False
        if op_name(a.target) in NOISE_OPS and not all(is_inside):
            return False
        if _case_of(a) is not None:
            return all(is_inside) and _leaf(a) == _leaf(b)
        shapes = [repr(map_arg((x.args, x.kwargs), lambda _: "node")) for x in (a, b)]
        if shapes[0] != shapes[1]:
            return False
        for x, y in zip(_operands(a), _operands(b), strict=True):
            is_fixed = x not in self._inside[case] and y not in self._inside[other]
            if isinstance(_value(x), torch.Tensor) and not is_fixed:
                if not isinstance(_value(y), torch.Tensor) or form(_value(x)) != form(_value(y)):
                    return False
            elif not self._is_alike((case, x), (other, y)):
                return False
        return True

    def _without_first_value(self, groups: list[dict[_Case, Node]]) -> list[dict[_Case, Node]]:
        """What round 0 reads in place of a carry is that carry's first value."""
        *others, last = groups
        node, (_, carry) = next(iter(last.values())), next(iter(groups[0].items()))
        is_start = all(case.high == 0 and x not in self._inside[case] for case, x in last.items())
        if len(others) == 1 and is_start and carry.target is own_ops.given.default:
            is_own = all(x in self._inside[case] for case, x in groups[0].items())
            is_carry = is_own and _leaf(carry) != ops.ROUND
            if is_carry and self.firsts.setdefault(_leaf(carry), node) is node:
                return others
        return groups

    def _condition(self, cases: Any) -> Node:
        first, *rest = (self.merged({case: case.condition}) for case in cases)
        for other in rest:
            first = self._call(first, _value(first), aten.logical_or.default, first, other)
        return first

    def _built(self, group: dict[_Case, Node]) -> Node:
        inside = [(case, x) for case, x in group.items() if x in self._inside[case]]
        if not inside:
            node = next(iter(group.values()))
            return self._input(self.captured, node, node, _value(node))
        case, node = inside[-1]
        if node.target is own_ops.item_of.default or _leaf(node) == ops.ROUND:
            return self._item(self.numbers if _leaf(node) == ops.ROUND else _leaf(node))
        if node.target is own_ops.given.default:
            self.givens[_leaf(node)] = node
            return self._input(self.carries, _leaf(node), node, _value(node))
        if (frames := _first_frames(node)) is not None:
            return self._early(case, node, *frames)
        columns, operands = zip(*map(_operands, group.values()), strict=True), []
        for column in columns:
            operands.append(self.merged(dict(zip(group, column, strict=True))))
        rest = iter(operands)
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(rest))
        return self._call(node, _value(node), node.target, *args, **kwargs)

    def _early(self, case: _Case, node: Node, dim: int, start: int, size: int) -> Node:
        x, count = node.all_input_nodes[0], self.numbers.args[0]
        shape = [*_value(x).shape[:dim], size, *_value(x).shape[dim + 1 :]]
        rounds = [case.low] if case.high is None else [case.low, case.high]
        value = _value(x).new_empty([_value(self.numbers).shape[0], *shape])
        arguments = x, dim, start, size, rounds, count
        item = self._item(_add(x.graph, node, value, own_ops.first_frames.default, *arguments))
        return self._call(node, _value(node), aten.reshape.default, item, [*_value(node).shape])

    def scan(self, module: GraphModule, outputs: list[Node], nexts: Any) -> list[Node]:
        """The outputs of all rounds. `nexts(carry)` has a carry's next value in each case."""
        graph, place, updates = module.graph, self.place, dict[int, Node]()
        self._item(self.numbers)
        while waiting := self.carries.keys() - updates.keys():
            updates[min(waiting)] = self.merged(nexts(min(waiting)))
        self.graph.output([*map(updates.get, self.carries), *outputs])
        inputs = [*self.carries.values(), *self.items.values(), *self.captured.values()]
        for x in reversed(inputs):
            if (first := next(iter(self.graph.nodes))) is not x:
                first.prepend(x)
        name = next(f"body_{n}" for n in itertools.count() if not hasattr(module, f"body_{n}"))
        module.add_submodule(name, GraphModule(torch.nn.Module(), self.graph))
        firsts = [self.firsts.get(at) or _full(self.givens[at], 0) for at in self.carries]
        count = _value(self.numbers).shape[0]
        values = [_value(y).new_empty([count, *_value(y).shape]) for y in outputs]
        operands = graph.get_attr(name), firsts, [*self.items], [*self.captured]
        scan = _add(graph, place, [*map(_value, firsts), *values], ops.scan, *operands)
        places = enumerate(values, len(firsts))
        return [_add(graph, place, y, operator.getitem, scan, at) for at, y in places]


def _is_static(node: Node) -> bool:
    value = _value(node)
    tensors = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(x, torch.Tensor) and not time_axes(x) for x in tensors)


def _draws_anew(node: Node, case: _Case) -> bool:
    """Noise that a single round draws may be kept, so that is drawn once, before the scan."""
    is_own = node.meta.get("custom", {}).get(ops.CASE, -1) == case.serial
    return is_own and case.low != case.high and op_name(node.target) in NOISE_OPS


def _case_of(node: Node) -> Any:
    return node.args[1] if node.target in (own_ops.given.default, own_ops.item_of.default) else None


def _leaf(node: Node) -> Any:
    """The number of a carry, or the sequence of an item."""
    places = {own_ops.given.default: 2, own_ops.item_of.default: 0}
    return node.args[places[node.target]] if node.target in places else None


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _roll(module: GraphModule, node: Node) -> None:
    arguments: Any = node.args
    numbers, serials, lows, highs, conditions, carries, outputs = arguments
    ends = [None if high < 0 else high for high in highs]
    cases = [*map(_Case, serials, lows, ends, conditions)]

    def row(values: Sequence[Any], at: int) -> dict[_Case, Node]:
        pairs = zip(cases, values[at * len(cases) :], strict=False)
        return {case: value for case, value in pairs if value is not None}

    body, users = _Body(node, numbers, cases), [*node.users]
    merged = [body.merged(row(outputs, user.args[1])) for user in users]  # type: ignore[arg-type]
    for user, y in zip(users, body.scan(module, merged, lambda at: row(carries, at)), strict=True):
        _replace(user, y)


def _sets_a_frame(node: Node) -> bool:
    if node.target not in (aten.select_scatter.default, aten.slice_scatter.default):
        return False
    x, new, dim, start = [*named_arguments(node.target, node.args, node.kwargs).values()][:4]
    is_one = node.target is aten.select_scatter.default or str(_value(new).shape[dim]) == "1"
    is_early = isinstance(start or 0, int) and (start or 0) >= 0
    return is_one and is_early and is_timed(_value(x).shape[dim]) and _is_static(new)


def _roll_one_frame(module: GraphModule, node: Node) -> None:
    """`y[:, 0] = f(x[:, 0])` before a loop is one too, of which only one round matters."""
    graph = module.graph
    x, new, dim, start = [*named_arguments(node.target, node.args, node.kwargs).values()][:4]
    like, dim, start = _value(x), dim % _value(x).ndim, start or 0
    count = _add(graph, node, like.shape[dim], aten.sym_size.int, x, dim)
    value = like.new_empty(like.shape[dim], dtype=torch.int64)
    numbers = _add(graph, node, value, own_ops.round_numbers.default, count, [], "", like.device)
    body = _Body(node, numbers, [case := _Case(None, start, start)])
    y = body.merged({case: new})
    frame = like.new_empty([*like.shape[:dim], *like.shape[dim + 1 :]])
    y = _add(body.graph, node, frame, aten.reshape.default, y, [*frame.shape])
    (frames,) = body.scan(module, [y], None)
    _replace(node, _add(graph, node, like, own_ops.with_frame.default, x, frames, dim, start))
