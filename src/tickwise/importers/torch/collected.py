"""Whether the blocks that a loop collects are only joined, as its function's syntax shows.

Python does not tell when a list is measured, sliced or enumerated. Any of those would let the code
count the rounds.
"""

import ast
import linecache
from collections.abc import Collection
from types import FrameType

_JOINS = ("cat", "concat", "concatenate")
_ADDS = ("append", "extend")
_MUTATORS = (*_ADDS, "add", "appendleft", "insert", "pop", "popleft", "setdefault", "update")
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class Loop:
    """The one whose `range` a frame is calling. Without its source, nothing is known of it."""

    def __init__(self, frame: FrameType) -> None:
        text = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
        nodes = [*ast.walk(ast.parse(text))]
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        place = [*frame.f_code.co_positions()][frame.f_lasti // 2]
        calls = (node for node in nodes if isinstance(node, ast.Call) and _place(node) == place)
        self._loop = next((self._parents[call] for call in calls), None)

    def only_joins(self, growing: Collection[str], tensors: Collection[str]) -> bool:
        """Given the names of the local containers that change in size, and of local tensors."""
        loop, names = self._loop, set(growing)
        if isinstance(loop, ast.comprehension):
            loop = self._parents[loop]
            match self._parents[loop]:
                case ast.Assign(targets=[ast.Name(name)]):
                    names.add(name)
                case _ if not self._is_joined(loop):
                    return False
        elif not isinstance(loop, ast.For):
            return False
        function = loop
        while not isinstance(function, _FUNCTIONS):
            function = self._parents[function]
        uses = (x for x in ast.walk(function) if isinstance(x, ast.Name) and x.id in names)
        keeps_count = any(_keeps_state(node, names, tensors) for node in ast.walk(loop))
        return not keeps_count and all(map(self._is_harmless, uses))

    def _is_joined(self, blocks: ast.AST) -> bool:
        match self._parents[blocks]:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[first, *_]):
                return name in _JOINS and first is blocks
        return False

    def _is_harmless(self, use: ast.Name) -> bool:
        match self._parents[use]:
            case ast.Attribute(attr=name):
                return name in _ADDS
            case ast.Subscript(slice=index):
                return ast.unparse(index) in ("0", "-1")
        return not isinstance(use.ctx, ast.Load) or self._is_joined(use)


def _place(node: ast.expr) -> tuple[int | None, ...]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _keeps_state(node: ast.AST, lists: Collection[str], tensors: Collection[str]) -> bool:
    """Other than in local numbers and lists, which are watched, or in tensors, which are traced."""
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.NamedExpr() | ast.Name(id="next"):
            return True
        case ast.Subscript(value=target, ctx=ast.Store()):
            return not (isinstance(target, ast.Name) and target.id in tensors)
        case ast.Call(func=ast.Attribute(value=target, attr=name)) if name in _MUTATORS:
            return ast.unparse(target) not in (*lists, *tensors, "torch")
    return False
