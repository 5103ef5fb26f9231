"""Writes one kernel's C function: its loops, its parameters, and the addresses of its operands."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tickwise.ir import BOOL
from tickwise.plan.names import Names
from tickwise.plan.places import Place, Space, runs
from tickwise.plan.schedule import Call
from tickwise.targets.cpu.symbols import Symbols
from tickwise.targets.cpu.syntax import Expr, Number, c_type, literal, wrapped

# Each number counts through some axes of a place, outermost first.
Index: TypeAlias = Sequence[tuple[Number, Sequence[int]]]
_UNROLLED_TRIPS = 4


def _identity(place: Place) -> Hashable:
    """Places that start at the same element share a parameter."""
    buffer = place.buffer
    return buffer if buffer.space is Space.RING else (buffer, place.offset, place.shifts)


@dataclass(frozen=True)
class Function:
    parameters: tuple[tuple[str, str], ...]  # each with its type first
    body: str
    is_shared: bool

    def definition(self, name: str) -> str:
        declared = [f"{kind}{' ' * (kind[-1] != '*')}{each}" for kind, each in self.parameters]
        listed = ", ".join(["tw_share share"] * self.is_shared + declared)
        lines = [wrapped(f"TW_KERNEL void {name}({listed}) {{"), self.body, "}"]
        if self.is_shared:
            passed = ", ".join(f"own->{each}" for _, each in self.parameters)
            lines += [
                *("", "typedef struct {", *(f"  {each};" for each in declared)),
                *(f"}} {name}_arguments;", ""),
                f"static void {name}_part(tw_share share, const void *given) {{",
                f"  const {name}_arguments *own = given;",
                "  const uint64_t mode = tw_set_float_mode(0, 0); /* it may run on any thread */",
                wrapped(f"  {name}(share, {passed});"),
                *("  tw_set_float_mode(1, mode);", "}"),
            ]
        return "\n".join(lines)


class Writer:
    """Whatever differs between layers of one shape is a parameter, so that they share the code."""

    def __init__(
        self, call: Call, operand_names: Sequence[str], lanes: int, symbols: Symbols, items: str
    ) -> None:
        """`items` is the caller's expression for the number of items in its batch."""
        self.lanes, self._symbols, self._items = lanes, symbols, items
        self._lines: list[str] = []
        self._split, self._range = call.split, ""
        self._depth, self._names = 1, Names()
        self._declared: dict[Hashable, tuple[str, Expr, str]] = {}  # type, name, argument
        self._roles = {
            _identity(x): "constant" if x.buffer.space is Space.WEIGHTS else "input"
            for x in call.tail.loads.values()
        }
        self._roles.update(zip(map(_identity, call.operands), operand_names, strict=False))
        self._roles.update((_identity(x), "output") for _, x in call.tail.stores)
        self._roles.update((_identity(x), "workspace") for x in call.workspace)
        self._written = set(map(_identity, call.writes))

    def line(self, text: str) -> None:
        self._lines.append(text if text.startswith("#") else wrapped("  " * self._depth + text))

    @contextlib.contextmanager
    def block(self, opening: str, remark: str = "") -> Iterator[None]:
        self.line(f"{opening} {{ {remark}".strip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def ends(self, total: Number, grain: int, over: Sequence[int] | None) -> tuple[Number, Number]:
        """Of a loop over these axes of the call: all of it, or one thread's share."""
        if self._split is None or over is None or tuple(over) != self._split.axes:
            return 0, total
        self._range = f"  const tw_range own = tw_range_of(share, {total}, {grain});"
        if most := self._split.most_parts:
            self._range = f"  if (!tw_share_among_first(&share, {most})) return;\n{self._range}"
        return Expr("own.first"), Expr("own.stop")

    @contextlib.contextmanager
    def loop(
        self, name: str, trips: Number, pragma: str = "", over: Sequence[int] | None = None
    ) -> Iterator[Number]:
        """Gives the index. One trip needs no loop, and its index is 0.

        `over` are the axes of the call that it walks, if threads may split those.
        """
        first, stop = self.ends(trips, 1, over)
        if stop == 1:
            yield 0
            return
        with self.block(f"{pragma} for (size_t {name} = {first}; {name} < {stop}; {name}++)"):
            yield Expr(name)

    def unrolled(self, name: str, trips: int) -> contextlib.AbstractContextManager[Number]:
        return self.loop(name, trips, "TW_UNROLL")

    @contextlib.contextmanager
    def loops(
        self, place: Place, each: Sequence[Sequence[int]], unrolls: bool = False
    ) -> Iterator[Index]:
        """A loop for each of these runs of axes. The last may be unrolled, if it is short."""
        with contextlib.ExitStack() as stack:
            names = ("ijk"[at] if at < 3 else f"k_{at}" for at in range(len(each)))
            index = []
            for name, run in zip(names, each, strict=True):
                trips = self.count(place, run)
                is_short = unrolls and run == each[-1] and trips in range(_UNROLLED_TRIPS + 1)
                loop = self.loop(name, trips, "TW_UNROLL" * is_short, run)
                index.append((stack.enter_context(loop), run))
            yield index

    def tiles(
        self,
        name: str,
        total: Number,
        size: int,
        unit: int = 1,
        smaller: Sequence[int] = (),
        over: Sequence[int] | None = None,
    ) -> Iterator[tuple[Number, int]]:
        """Covers `total` with tiles of `size`, then smaller ones; gives each start and extent.

        A total that is not known yet is a multiple of `unit`, and its rest goes to tiles of the
        `smaller` sizes first.
        """

        def stepping(start: str, goes_on: str, step: int) -> Iterator[tuple[Number, int]]:
            advance = f"{name}++" if step == 1 else f"{name} += {step}"
            with self.block(f"for ({start}; {goes_on}; {advance})"):
                yield Expr(name), step

        first, stop = self.ends(total, size, over)
        is_shared = first != 0
        if isinstance(total, Expr) and unit % size:
            self.line(f"size_t {name} = {first};")
            least = math.gcd(unit, size)
            for step in (size, *(n for n in smaller if least < n < size and n % least == 0)):
                yield from stepping("", f"{name} + {step} <= {stop}", step)
            yield from stepping("", f"{name} < {stop}", least)
        elif isinstance(total, Expr):
            yield from stepping(f"size_t {name} = {first}", f"{name} < {stop}", size)
        elif total <= size and not is_shared:
            yield 0, total
        else:
            whole = total - total % size
            if is_shared and whole:
                yield from stepping(f"size_t {name} = {first}", f"{name} + {size} <= {stop}", size)
            elif whole > size:
                yield from stepping(f"size_t {name} = 0", f"{name} < {whole}", size)
            elif whole:
                with self.block("", f"/* the first {size} */"):
                    yield 0, size
            if whole < total:
                opening = f"if (own.stop == {total})" * is_shared
                with self.block(opening, f"/* the last {total - whole} */"):
                    yield whole, total - whole

    def lanes_in(self, width: int, vector: Number) -> Number:
        """How many lanes of this vector lie within `width` floats."""
        if isinstance(vector, int) or width % self.lanes == 0:
            return min(width, self.lanes)
        return Expr(f"tw_lanes_in({width}, {vector})")

    def count(self, place: Place, axes: Sequence[int]) -> Number:
        """How many indices these axes have together. A batch may have fewer items than its most."""
        fixed = place.size(axis for axis in axes if axis)
        if 0 not in axes or place.shape[0] == 1:
            return fixed
        return self._parameter("items", "size_t", "items", self._items) * fixed

    def _parameter(self, key: Hashable, kind: str, name: str, argument: object) -> Expr:
        if key not in self._declared:
            self._declared[key] = kind, Expr(self._names.fresh(name)), str(argument)
        return self._declared[key][1]

    def _pointer_type(self, place: Place) -> str:
        return f"{'const ' * (_identity(place) not in self._written)}{c_type(place.buffer.dtype)} *"

    def _terms(self, place: Place, index: Index) -> tuple[Number, Number, Number]:
        """The item of a pool, the steps from frame to frame of a ring, and all other steps."""
        item, wrapping, plain = list[Number]((0, 0, 0))
        for counter, axes in index:
            own = runs([place], axes) if counter != 0 else ()
            for position, run in enumerate(own):
                value = counter // math.prod(map(place.size, own[position + 1 :]))
                value, last = value % place.size(run) if position else value, run[-1]
                if run == (0,) and place.buffer.pooled:
                    item = value
                elif place.wraps(last) and last > 1 and value != 0:  # layers differ in dilation
                    name = f"{self._ring(place)[1]}_step"
                    step = self._parameter((place, last), "size_t", name, place.strides[last])
                    wrapping += value * step
                elif place.wraps(last):
                    wrapping += value * place.strides[last]
                else:
                    plain += value * place.strides[last]
        return item, wrapping, plain

    def _ring(self, place: Place) -> tuple[str, Expr]:
        """The type of a pointer into a ring, and the ring's parameter."""
        buffer = place.buffer
        kind = "const tw_ring *" if buffer.pooled else "tw_ring"
        ring = self._parameter(buffer, kind, self._roles[buffer], self._symbols.ring(buffer))
        return self._pointer_type(place), ring

    def ring_parts(self, place: Place, index: Index) -> tuple[Expr, Expr, Expr]:
        """An address in a ring as a base, an offset that is yet to wrap, and the capacity."""
        buffer, (kind, name) = place.buffer, self._ring(place)
        frames, inner = divmod(place.offset, buffer.frame)
        start = self._parameter((buffer, frames), "size_t", f"{name}_start", frames * buffer.frame)
        item, wrapping, plain = self._terms(place, index)
        capacity = self._parameter((buffer, None), "size_t", f"{name}_capacity", buffer.elements)
        ring = f"{name}[{item}]" if buffer.pooled else name
        base = Expr(f"({kind}){ring}.base") + (plain + inner)
        return base, Expr(f"{ring}.head") + start + wrapping, capacity

    def _located(self, place: Place, index: Index) -> tuple[Expr, Number]:
        """A pointer, and a number of elements from there."""
        buffer, key = place.buffer, _identity(place)
        if buffer.space is Space.RING:
            base, offset, capacity = self.ring_parts(place, index)
            return base, Expr(f"tw_wrap({offset}, {capacity})")
        kind, role, start = self._pointer_type(place), self._roles[key], self._symbols.start(place)
        item, _, plain = self._terms(place, index)
        if not buffer.pooled:
            return self._parameter(key, kind, role, start), plain
        states = self._parameter("states", "char *const *", "states", "states")
        offset = self._parameter(key, "size_t", f"{role}_offset", start)
        return Expr(f"({kind})({states}[{item}] + {offset})"), plain

    def address(self, place: Place, index: Index = ()) -> Expr:
        pointer, offset = self._located(place, index)
        return pointer + offset

    def element(self, place: Place, index: Index) -> str:
        """One element, to read or to assign to."""
        if place.literal is not None:
            return literal(place.literal, place.buffer.dtype)
        pointer, offset = self._located(place, index)
        return f"{pointer}[{offset}]" if pointer.text.isidentifier() else f"({pointer})[{offset}]"

    def load(self, place: Place, index: Index, axis: int, lanes: Number) -> str:
        """A vector along `axis`, from `index` on."""
        stride, suffix = place.strides[axis], "_mask" * (place.buffer.dtype == BOOL)
        if place.literal is not None or stride == 0 or place.shape[axis] == 1:
            return f"tw_splat{suffix}({self.element(place, index)})"
        assert not place.wraps(axis)
        if stride == 1 and not suffix:
            return f"tw_load({self.address(place, index)}, {lanes})"
        return f"tw_gather{suffix}({self.address(place, index)}, {stride}, {lanes})"

    def store(self, place: Place, index: Index, axis: int, lanes: Number, value: str) -> None:
        assert not place.wraps(axis)
        stride, suffix = place.strides[axis], "_mask" * (place.buffer.dtype == BOOL)
        to = self.address(place, index)
        if place.is_lanes(axis) and not suffix:
            self.line(f"tw_store({to}, {value}, {lanes});")
        else:
            self.line(f"tw_scatter{suffix}({to}, {stride}, {value}, {lanes});")

    def function(self) -> tuple[Function, str]:
        """And the arguments of this call."""
        assert bool(self._range) == (self._split is not None), "no loop walks the axes to split"
        given, lines = self._declared.values(), [self._range] * bool(self._range) + self._lines
        parameters = tuple((kind, str(name)) for kind, name, _ in given)
        arguments = ", ".join(argument for _, _, argument in given)
        return Function(parameters, "\n".join(lines), bool(self._range)), arguments
