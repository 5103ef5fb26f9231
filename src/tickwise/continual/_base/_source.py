"""Names a function in a repr."""

import ast
import functools
import linecache
from typing import Any


def function_repr(function: Any) -> str:
    """Its name, or for a lambda its source text."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    if name != "<lambda>":
        return name or repr(function)
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        nodes = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Lambda)]
    except SyntaxError:
        return "<lambda>"
    used = [(line, column) for line, _, column, end in code.co_positions() if column or end]

    def covers(node: ast.Lambda) -> bool:
        body = node.body
        start, stop = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return node.lineno == code.co_firstlineno and any(start <= at < stop for at in used)

    found = next(filter(covers, nodes), None)
    return (found and ast.get_source_segment(text, found)) or "<lambda>"
