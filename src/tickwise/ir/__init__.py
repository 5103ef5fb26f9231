"""The one intermediate representation. It depends on NumPy alone."""

from tickwise.ir.graph import BOOL, FLOAT, INDEX, Graph, Kind, Node, Tensor, constant
from tickwise.ir.length import TIME, Length, Size
from tickwise.ir.window import Fill, Window

__all__ = [
    "BOOL",
    "FLOAT",
    "INDEX",
    "TIME",
    "Fill",
    "Graph",
    "Kind",
    "Length",
    "Node",
    "Size",
    "Tensor",
    "Window",
    "constant",
]
