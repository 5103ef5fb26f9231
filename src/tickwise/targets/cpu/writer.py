"""Writes one C function: its loops, its parameters, and the addresses of its operands."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tickwise.ir import BOOL
from tickwise.ir.dtypes import DTYPES
from tickwise.targets.cpu.places import Buffer, Place, Space
from tickwise.targets.cpu.target import Batch, Target

# Each C expression counts through some axes of a place, outermost first.
Index: TypeAlias = Sequence[tuple[str, Sequence[int]]]


def c_type(dtype: np.dtype[Any]) -> str:
    return DTYPES[dtype.name].c


def literal(value: float, dtype: np.dtype[Any]) -> str:
    if dtype.kind == "c":
        parts = (literal(part, np.finfo(dtype).dtype) for part in (value.real, value.imag))
        return f"__builtin_complex({', '.join(parts)})"
    if dtype.kind == "u" and value >= 2**63:
        return f"{int(value)}ULL"
    if dtype.kind != "f":
        return "INT64_MIN" if value == -(2**63) else f"({c_type(dtype)})({int(value)}LL)"
    if not math.isfinite(value):
        return (
            f"({c_type(dtype)})({'NAN' if math.isnan(value) else '-' * (value < 0) + 'INFINITY'})"
        )
    text = f"{dtype.type(value)!s}{'f' * (dtype.itemsize == 4)}"
    return f"({text})" if text.startswith("-") else text


def comment(text: str) -> str:
    """Names come from the user's model, and must not be able to end the comment."""
    return f"/* {re.sub(r'[^A-Za-z0-9_., +:-]', '_', text)} */"


@dataclass(frozen=True)
class Pointer:
    """An argument whose address is known once memory is planned."""

    buffer: Buffer
    offset: int = 0
    shift: str = ""


@dataclass(frozen=True)
class StateOffset:
    """The byte offset of a variable within a stream's state."""

    buffer: Buffer
    offset: int = 0


Argument: TypeAlias = str | Pointer | StateOffset


@dataclass
class Kernel:
    """Whatever differs between layers of one shape is a parameter, so that they share the code."""

    target: Target
    batch: Batch
    items: int  # the most that this call computes; `items` in C holds the actual number
    lines: list[str] = field(default_factory=list)
    parameters: dict[Any, tuple[str, str, Argument]] = field(default_factory=dict)
    depth: int = 1
    note: str = ""  # for `explain`

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextlib.contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def loop(
        self, name: str, stop: int | str, unroll: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        pragma = "TW_UNROLL " * unroll
        return self.block(f"{pragma}for (size_t {name} = 0; {name} < {stop}; {name}++)")

    def tiled(
        self, name: str, total: int | str, size: int, body: Callable[[int], None], unit: int = 1
    ) -> None:
        """Cover `total` with tiles of `size`. A run-time total is a multiple of `unit`."""
        with self.block():
            self.line(f"__attribute__((unused)) size_t {name} = 0;")
            if isinstance(total, str) or total >= size:
                with self.block(f"for (; {name} + {size} <= {total}; {name} += {size})"):
                    body(size)
            if isinstance(total, int) and total % size:
                body(total % size)
            elif isinstance(total, str) and unit % size:
                step = math.gcd(unit, size)
                with self.block(f"for (; {name} < {total}; {name} += {step})"):
                    body(step)

    def count(self, shape: Sequence[int], axes: Sequence[int]) -> int | str:
        """How many indices these axes have together."""
        fixed = math.prod(shape[axis] for axis in axes if axis)
        if 0 not in axes or self.items == 1:
            return fixed
        items = self.parameter("items", "size_t", "items", "items")
        return items if fixed == 1 else f"{items} * {fixed}"

    def parameter(self, key: Any, declaration: str, prefix: str, argument: Argument) -> str:
        if key not in self.parameters:
            name = prefix if key == prefix else f"{prefix}{len(self.parameters)}"
            self.parameters[key] = declaration, name, argument
        return self.parameters[key][1]

    def number(self, key: Any, prefix: str, value: int) -> str:
        return self.parameter((prefix, key), "size_t", prefix, str(value))

    def pointer(self, buffer: Buffer, offset: int = 0, shift: str = "") -> str:
        declaration = f"{'const ' * (buffer.space is Space.WEIGHTS)}{c_type(buffer.dtype)} *"
        pointer = Pointer(buffer, offset, shift)
        prefix = "w" if buffer.space is Space.WEIGHTS else "p"
        return self.parameter(pointer, declaration, prefix, pointer)

    def per_stream(self, place: Place) -> bool:
        """Whether the item axis picks a stream from a table, rather than being a stride."""
        return self.batch.pooled and place.buffer.space in (Space.STATE, Space.RING)

    def merges(self, place: Place, outer: int, inner: int) -> bool:
        return not (outer == 0 and self.per_stream(place)) and place.merges(outer, inner)

    def runs(self, places: Sequence[Place], axes: Sequence[int]) -> list[list[int]]:
        """Axes of more than one index, grouped where every place walks them as one."""
        runs: list[list[int]] = []
        for axis in (axis for axis in axes if places[0].shape[axis] > 1):
            if runs and all(self.merges(place, runs[-1][-1], axis) for place in places):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs

    def _terms(self, place: Place, index: Index) -> tuple[str, list[str], list[str]]:
        """The item, the steps from frame to frame of a ring, and all other steps."""
        item, wrapping, plain = "0", [], []
        for counter, axes in index:
            runs = self.runs([place], axes)
            for position, run in enumerate(runs):
                below = math.prod(place.shape[a] for later in runs[position + 1 :] for a in later)
                value = counter if counter.isidentifier() else f"({counter})"
                value += f" / {below}" * (below > 1)
                value += f" % {math.prod(place.shape[a] for a in run)}" * (position > 0)
                stride = place.strides[run[-1]]
                if run == [0] and self.per_stream(place):
                    item = value
                elif place.wraps(run[-1]):
                    is_tap = run[-1] > 1
                    step = self.number((place, run[-1]), "step", stride) if is_tap else stride
                    wrapping.append(f"{value} * {step}")
                elif stride:
                    plain.append(value if stride == 1 else f"{value} * {stride}")
        return item, wrapping, plain

    def ring_parts(self, place: Place, index: Index) -> tuple[str, str, str]:
        """An address in a ring as a base, an offset that is yet to wrap, and the capacity."""
        buffer = place.buffer
        assert buffer.cursor is not None
        item, wrapping, plain = self._terms(place, index)
        if self.batch.pooled:
            ring = self.parameter(buffer, "const tw_ring *", "ring", Pointer(buffer)) + f"[{item}]"
        else:
            ring = self.parameter(buffer, "tw_ring", "ring", Pointer(buffer))
        frames, inner = divmod(place.offset, buffer.frame)
        start = self.number((buffer, frames), "start", frames * buffer.frame)
        base = " + ".join(
            [f"({c_type(buffer.dtype)} *){ring}.base", *plain, *[str(inner)] * bool(inner)]
        )
        capacity = self.number(buffer, "capacity", buffer.elements)
        return base, " + ".join([f"{ring}.head", start, *wrapping]), capacity

    def address(self, place: Place, index: Index) -> str:
        buffer = place.buffer
        if buffer.space is Space.RING:
            base, offset, capacity = self.ring_parts(place, index)
            return f"{base} + tw_wrap({offset}, {capacity})"
        item, _, plain = self._terms(place, index)
        if self.per_stream(place):
            states = self.parameter("states", "char *const *", "states", "states")
            at = StateOffset(buffer, place.offset)
            offset = self.parameter(at, "size_t", "at", at)
            base = f"({c_type(buffer.dtype)} *)({states}[{item}] + {offset})"
        else:
            base = self.pointer(buffer, place.offset, place.shift)
        return " + ".join([base, *plain])

    def load_scalar(self, place: Place, index: Index) -> str:
        if place.literal is not None:
            return literal(place.literal, place.buffer.dtype)
        return f"*({self.address(place, index)})"

    def load(self, place: Place, index: Index, axis: int, lanes: int | str) -> str:
        """A vector along `axis`, from `index` on."""
        stride, suffix = place.strides[axis], "_mask" * (place.buffer.dtype == BOOL)
        if place.literal is not None or stride == 0 or place.shape[axis] == 1:
            return f"tw_splat{suffix}({self.load_scalar(place, index)})"
        assert not place.wraps(axis)
        if stride == 1 and not suffix:
            return f"tw_load({self.address(place, index)}, {lanes})"
        return f"tw_gather{suffix}({self.address(place, index)}, {stride}, {lanes})"

    def store(self, place: Place, index: Index, axis: int, lanes: int | str, value: str) -> None:
        assert not place.wraps(axis)
        stride, suffix = place.strides[axis], "_mask" * (place.buffer.dtype == BOOL)
        if place.is_lanes(axis) and not suffix:
            self.line(f"tw_store({self.address(place, index)}, {value}, {lanes});")
        else:
            self.line(
                f"tw_scatter{suffix}({self.address(place, index)}, {stride}, {value}, {lanes});"
            )

    def text(self) -> str:
        """The function from its parameter list on."""
        declared = (
            f"{kind}{' ' * (kind[-1] != '*')}{name}" for kind, name, _ in self.parameters.values()
        )
        return "\n".join([f"({', '.join(declared)}) {{", *self.lines, "}"])
