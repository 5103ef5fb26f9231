"""What `ops.print_tensor` records during a run, and how it is shown afterwards."""

import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from tickwise.popxl.tensor import TensorSpec

PRINT_ORDER = "print order"  # the table of which printer ran when; they count from 1


@dataclass(frozen=True)
class Style:
    threshold: int
    edge_items: int
    line_width: int
    digits: int
    float_format: str
    separator: str
    brackets: str

    def text(self, value: np.ndarray) -> str:
        letter = {"fixed": "f", "scientific": "e", "none": "g"}.get(self.float_format)
        text = np.array2string(
            value,
            max_line_width=self.line_width or sys.maxsize,
            precision=self.digits,
            separator=self.separator,
            formatter={"float_kind": lambda x: f"{x:.{self.digits}{letter}}"} if letter else None,
            threshold=self.threshold or sys.maxsize,
            edgeitems=self.edge_items,
        )
        return text.translate(str.maketrans("[]", self.brackets))


@dataclass(frozen=True, eq=False)
class Printer:
    title: str
    spec: TensorSpec
    style: Style


def show(tables: Mapping[Hashable, np.ndarray]) -> None:
    """Each table has a row for each replica."""
    printers = [key for key in tables if isinstance(key, Printer)]
    orders = tables[PRINT_ORDER]
    for replica, order in enumerate(orders):
        shown: Counter[Printer] = Counter()
        for printer in (printers[number - 1] for number in order if number):
            value = tables[printer][replica, shown[printer], ...].astype(printer.spec.dtype._numpy)
            shown[printer] += 1
            label = printer.title + f" (replica {replica})" * (len(orders) > 1)
            print(f"{label}: {printer.style.text(value)}", file=sys.stderr)
