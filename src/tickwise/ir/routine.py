"""A graph that runs once per call, on several replicas, and keeps its results in variables."""

from dataclasses import dataclass

from tickwise.ir.graph import Graph, Tensor


@dataclass(frozen=True)
class Routine:
    """Every tensor is static, and axis 0 counts replicas instead of frames.

    The graph is pure: its inputs are all the variables as a call finds them, and its outputs are
    the values that `updated` hold afterwards. Back ends update in place where that is safe.
    """

    graph: Graph
    updated: tuple[Tensor, ...]
    replicas: int
