"""The open graphs, and the contexts that PopXL has within them."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from tickwise.ir.tracing import OPEN_GRAPHS

if TYPE_CHECKING:
    from tickwise.popxl._graph import Graph
    from tickwise.popxl._ir import Ir

# Each with the graph that was open, since a scope does not reach into the graphs made within it.
_SCOPES: contextvars.ContextVar[tuple[tuple[Graph | None, str], ...]] = contextvars.ContextVar(
    "scopes", default=()
)


def get_current_graph() -> Graph:
    if not OPEN_GRAPHS.get():
        raise RuntimeError("no graph is open; do this inside `with ir.main_graph:`")
    graph: Graph = OPEN_GRAPHS.get()[-1]
    return graph


def get_main_graph() -> Graph:
    return get_current_graph().main_graph


def get_ir() -> Ir:
    return get_current_graph().ir


def scoped(graph: Graph, name: str) -> str:
    own = [scope for opened, scope in _SCOPES.get() if (opened or graph.main_graph) is graph]
    return "/".join([*own, name])


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Prefix the names of new tensors with `name/`."""
    token = _SCOPES.set((*_SCOPES.get(), ((None, *OPEN_GRAPHS.get())[-1], name)))
    try:
        yield
    finally:
        _SCOPES.reset(token)


@contextlib.contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[None]:
    """Changes nothing: ops always take effect in the order of their creation."""
    if not isinstance(mode, bool) and mode != "pass":
        raise TypeError(f"in_sequence: expected True, False or 'pass', got {mode!r}")
    yield


@contextlib.contextmanager
def ipu(ipu: int) -> Iterator[None]:
    """Changes nothing: there is one device."""
    yield


@contextlib.contextmanager
def io_tiles() -> Iterator[None]:
    """Changes nothing: there are no tiles."""
    yield
