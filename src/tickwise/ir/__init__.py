"""The one intermediate representation. It depends on NumPy alone."""

from tickwise.ir.dtypes import BOOL, FLOAT, INDEX
from tickwise.ir.graph import Graph, Kind, Node, Role, Tensor, constant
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
    "Role",
    "Size",
    "Tensor",
    "Window",
    "constant",
]
