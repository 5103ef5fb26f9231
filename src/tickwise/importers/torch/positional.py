"""Runs the part of a trace that depends on the length but not on the data."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tickwise.errors import Refusal
from tickwise.importers.torch import formulas
from tickwise.importers.torch.aten import as_array, fill_kind, named_arguments, numpy_dtype, op_name
from tickwise.ir import Size, length
from tickwise.ops.composites.attention.masks import PairMask
from tickwise.ops.positions import formula
from tickwise.ops.positions.formula import Formula
from tickwise.ops.positions.terms import NoFormula, or_no_formula
from tickwise.torch_private import schema

_REARRANGING = """alias clone constant_pad_nd contiguous div gather masked_fill pad permute reshape
    slice squeeze transpose unsqueeze view view_as _unsafe_view""".split()


def data_inputs(node: Node) -> list[Node]:
    """The nodes whose values, not just shapes, a node reads."""
    if op_name(node.target) in ("sym_size", "sym_numel"):
        return []
    if op_name(node.target) in ("view_as", "reshape_as", "expand_as", "type_as"):
        return node.all_input_nodes[:1]
    if fill_kind(op_name(node.target)) is not None:
        return [source for source in node.all_input_nodes if source is not node.args[0]]
    return node.all_input_nodes


class Steps:
    """The steps that compute a node. `known` holds the constants and lengths among them.

    They start over at `seed`, whose value is then given. Those in `rounding` have no formula.
    """

    def __init__(
        self,
        node: Node,
        known: Mapping[Node, Any],
        size_of: Callable[[Any], Size],
        example_total: int,
        seed: Node | None = None,
        rounding: Collection[Node] = (),
    ) -> None:
        self.node, self.known, self.size_of, self.seed = node, known, size_of, seed
        self.example_total, self.rounding = example_total, rounding
        needed, waiting = set(), [node]
        while waiting:
            if (step := waiting.pop()) not in needed and step not in known and step is not seed:
                needed.add(step)
                waiting += data_inputs(step)
        self.steps = [step for step in node.graph.nodes if step in needed]

    def shape(self, node: Node, total: int) -> list[int]:
        return [length.value_at(self.size_of(size), total) for size in node.meta["val"].shape]

    def run(self, total: int, seed_value: np.ndarray | None = None) -> np.ndarray:
        results: dict[Node, Any] = {}
        if self.seed is not None:
            like = self.seed.meta["val"]
            results[self.seed] = (
                torch.zeros(self.shape(self.seed, total), device=like.device)
                if seed_value is None
                else torch.from_numpy(seed_value).to(like.device)
            )

        def value(source: Node) -> Any:
            if source in results:
                return results[source]
            if source in self.known:
                item = self.known[source]
                return length.value_at(item, total) if isinstance(item, length.Length) else item
            like = source.meta["val"]  # only its shape is read
            empty = torch.empty((), dtype=like.dtype, device=like.device)
            return empty.expand(self.shape(source, total))

        last_reader = {source: step for step in self.steps for source in step.all_input_nodes}
        for step in self.steps:
            args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), value)
            results[step] = step.target(*args, **kwargs)
            results = {x: y for x, y in results.items() if last_reader.get(x) is not step}
        return as_array(results[self.node])

    def formula(self, table: Formula | None = None) -> Formula:
        """The seed is the product of the queries and this table, or else zero."""
        found: dict[Node, Any] = {}

        def form(node: Node) -> tuple[list[Size], np.dtype[Any]]:
            example = node.meta.get("val")
            try:
                return [*map(self.size_of, example.shape)], numpy_dtype(example.dtype)  # type: ignore[union-attr]
            except (Refusal, AttributeError):
                raise NoFormula from None

        def value(source: Node) -> Any:
            if source in found or source in self.known:
                return found[source] if source in found else self.known[source]
            return formula.unknown(*form(source))

        if self.seed is not None:
            shape, dtype = form(self.seed)
            found[self.seed] = formula.full(shape, 0, dtype)
            if table is not None:
                queries = formula.queries(*form(self.seed.all_input_nodes[0]))
                found[self.seed] = formula.product(queries, table)
        for step in self.steps:
            if schema(step.target) is None or step in self.rounding:
                raise NoFormula
            args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), value)
            given = named_arguments(step.target, args, kwargs)
            with or_no_formula():
                found[step] = formulas.of_op(step.target, given, *form(step), self.example_total)
        return formulas.of_constant(value(self.node))

    def mask(self) -> PairMask:
        return PairMask(functools.lru_cache(4)(self.run), functools.cache(self.formula))


def only_rearranges(node: Node, moving: Collection[Node]) -> bool:
    """Whether each entry of the result is at most one of `moving`, times and plus constants."""
    name, sources = op_name(node.target), [x for x in data_inputs(node) if x in moving]
    if name in ("cat", "add", "mul"):
        return len(sources) == 1 and node.args.count(sources[0]) <= 1
    return name in _REARRANGING and sources == [node.args[0]]
