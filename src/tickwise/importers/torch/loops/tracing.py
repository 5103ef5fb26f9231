"""What a trace does about loops over time: the builtins that start one, and the calls within."""

import contextlib
import functools
import inspect
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode

from tickwise.errors import Blocker, Refusal, unsupported
from tickwise.importers.torch import blame
from tickwise.importers.torch.loops import masks, ops, variables
from tickwise.importers.torch.loops.adoption import Adoption
from tickwise.importers.torch.loops.aliases import Aliases, also_kept, containers
from tickwise.importers.torch.loops.calls import as_indexing, with_tensors, written
from tickwise.importers.torch.loops.cases import Case
from tickwise.importers.torch.loops.collecting import Growing
from tickwise.importers.torch.loops.driver import Loop
from tickwise.importers.torch.loops.frames import entries, moves, picks_by_tensor, writes_everything
from tickwise.importers.torch.loops.joining import JOINS
from tickwise.importers.torch.loops.numbers import (
    FUNCTIONS,
    Number,
    extreme,
    kind_of,
    taking_numbers,
)
from tickwise.importers.torch.loops.sizes import is_timed, time_axes
from tickwise.importers.torch.loops.state import memory
from tickwise.importers.torch.loops.steps import (
    Column,
    Rest,
    Steps,
    backwards,
    flat,
    misuse,
    zipped,
)
from tickwise.importers.torch.loops.strips import FILLS, Strip, sized_by_the_round, taking_any_sizes
from tickwise.importers.torch.reach import Slot, reach
from tickwise.importers.torch.watching import Watch
from tickwise.torch_private import is_fake, is_known

_CUTS = ("unbind", "split", "chunk")
_SHAPED_LIKE = ("new_", "zeros_like", "ones_like", "empty_like", "full_like")


class Stopped(Exception):
    """The loop cannot be a scan. The trace keeps the reason, since the model may catch this."""


class LoopTrace(TorchFunctionMode):
    def __init__(
        self, model: torch.nn.Module, watch: Watch, device: torch.device, forced: dict[Any, bool]
    ) -> None:
        super().__init__()
        self.forced = forced  # answers to questions on data, where the other makes the model raise
        self.latest: tuple[Any, bool] | None = None  # such a question in the running case
        self.model, self.watch, self.device = model, watch, device
        self.serials = itertools.count()
        self._blocker_met: Blocker | None = None
        self._doubts: dict[int, Blocker] = {}  # by the id of a number
        self._left_early: Blocker | None = None
        self.loop: Loop | None = None
        self.case: Case | None = None
        self.has_loops = False
        self._varying: set[Any] = set()  # memory whose values depend on the round
        self._makers: dict[int, tuple[Tensor, Case]] = {}
        self.aliases, self.afterwards = Aliases(), contextlib.ExitStack()
        self.made: set[Any] = set()  # the memory that the running case has made
        self._filled: dict[Any, Strip] = {}  # by their memory
        self._adoption = Adoption(self.as_steps)
        self._unseen: list[tuple[Rest | Loop, Blocker]] = []

    @contextlib.contextmanager
    def during_the_call(self) -> Iterator[None]:
        """The mode starts within the tracer's own, which would not know what to make of a round."""
        with self.afterwards as call:
            call.callback(self._adoption.stop)
            with (
                self.model.register_forward_pre_hook(lambda *_: call.enter_context(self) and None),
                self.model.register_forward_hook(lambda *_: call.close(), always_call=True),
            ):
                yield

    def obstacle(self, has_failed: bool) -> Blocker | None:
        """After an error, a loop is left and a list unseen for that reason."""
        unseen = (blocker for _, blocker in self._unseen)
        rest = [] if has_failed else [self._left_early, *unseen, *self.aliases.lost_changes()]
        return next(filter(None, [self._blocker_met, *self._doubts.values(), *rest]), None)

    def blocker(self, refusal: Refusal) -> Blocker:
        frames = blame.users_frames()
        layer = blame.innermost_layer(self.model, (id(f.f_locals.get("self")) for f in frames))
        line = blame.users_line(traceback.extract_stack(frames[0], limit=1)) if frames else ""
        return Blocker(layer, line, refusal)

    def stop(self, cause: Refusal | Blocker) -> Exception:
        blocker = cause if isinstance(cause, Blocker) else self.blocker(cause)
        self._blocker_met = self._blocker_met or blocker
        return Stopped(blocker.refusal.reason)

    def doubt(self, number: Number) -> Exception:
        """A plain number is wanted. That is no obstacle if torch only tries, and then calls us."""
        frames = blame.users_frames()[:1]
        if any(id(frame.f_globals) not in self.watch.shadowed for frame in frames):
            return self.watch.stop()
        refusal = unsupported(
            "needs a plain number where each round of a loop has another",
            "compute with torch, as in `torch.sin(torch.tensor(t))`, and index tensors, not lists",
        )
        self._doubts[id(number)] = self.blocker(refusal)
        return TypeError(refusal.reason)

    def frames_of_the_round(self) -> list[FrameType]:
        """Of the functions that are running, those within the loop; else the innermost."""
        frames = blame.users_frames()
        is_inside = self.loop is not None and self.loop.frame in frames
        return frames[: frames.index(self.loop.frame) + 1 if self.loop and is_inside else 1]

    def catches(self, error: type[Exception]) -> bool:
        """Whether the round would go on after it, so that it matters which rounds raise it."""
        return self.loop is not None and any(
            variables.catches(frame, error, self.loop.head if frame is self.loop.frame else 0)
            for frame in self.frames_of_the_round()
        )

    def lent(self, entry: Any) -> Any:
        """An entry of a collected list, on its way to the model's code."""
        if containers(entry):
            self.aliases.lend(entry, self.blocker(also_kept()))
        return entry

    def no_length(self) -> Exception:
        """`list` asks for the length too, but can do without."""
        if any(id(f.f_globals) not in self.watch.shadowed for f in blame.users_frames()[:1]):
            return self.watch.stop()
        return TypeError("a list with an entry for each frame has no fixed length")

    def note_varying(self, x: Tensor) -> None:
        self._varying.add(memory(x))

    def varies(self, x: Any) -> bool:
        return isinstance(x, Tensor) and memory(x) in self._varying

    def maker(self, x: Any) -> Case | None:
        return x.case if isinstance(x, Number) else self._makers.get(id(x), (x, None))[1]

    @contextlib.contextmanager
    def running(self, loop: Loop, case: Case) -> Iterator[None]:
        self.loop, self.case, self.made = loop, case, set()
        try:
            with _noting(case), taking_any_sizes(), _math():
                yield
            self.latest = None
        except GeneratorExit:
            refusal = unsupported(
                "leaves a loop over time before its end",
                "let it run on, and mask the later results with `torch.where`",
            )
            self._left_early = self._left_early or self.blocker(refusal)
            raise
        finally:
            self.loop = self.case = None

    def iterate(self, steps: Steps, caller: FrameType) -> Iterator[Any]:
        """Only a `for` itself gets the rounds. Anything between could count them."""
        if caller.f_code is Tensor.__iter__.__code__ and caller.f_back is not None:
            caller = caller.f_back
        if not blame.is_users(caller.f_code.co_filename):
            return list.__iter__(steps)
        if variables.instruction(caller) == "GET_ITER":
            return self.rounds(steps)
        if id(caller.f_globals) not in self.watch.shadowed:
            raise self.watch.stop()
        return self._all_at_once(self.unseen([Rest(steps.copy())]), caller, caller.f_lasti)

    def _all_at_once(self, entries: list[Any], caller: FrameType, place: int) -> Iterator[Any]:
        """For `list` and its kin. What draws later, as `islice` does, would take it for a frame."""
        if caller.f_lasti != place:
            raise self.stop(misuse())
        yield from entries

    def rounds(self, steps: Steps) -> Iterator[Any]:
        """For the `for` that draws from it."""
        frame = sys._getframe(1)
        if self.case is not None:
            raise self.stop(
                unsupported(
                    "loops over all of time within a loop over time",
                    "use `unfold` or an attention mask for the inner one",
                )
            )
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            raise self.stop(
                unsupported("loops over time in a generator", "collect the results in a list")
            )
        is_comprehension = variables.builds_a_list(frame)
        if is_comprehension and id(frame.f_globals) not in self.watch.shadowed:
            raise self.watch.stop()  # its list may go straight to a builtin
        self.has_loops = True
        loop = Loop(self, steps, frame)
        yield from loop.run()
        if is_comprehension:
            self._wait_for(loop)

    def unseen(self, entries: list[Any]) -> list[Any]:
        """A plain list that is about to reach the model's code."""
        for rest in (entry for entry in entries if isinstance(entry, Rest)):
            self._wait_for(rest)
        return entries

    def _wait_for(self, source: Rest | Loop) -> None:
        self._unseen.append((source, self.blocker(misuse())))
        self._adoption.start()

    def _seen(self, source: Rest | Loop) -> None:
        if self._adoption.was_sliced:
            raise self.stop(misuse())
        self._unseen = [each for each in self._unseen if each[0] is not source]
        if not self._unseen:
            self._adoption.stop()

    def _parts(self, value: Any) -> tuple[list[Any], Rest | Loop, Steps, list[Any]] | None:
        """Of a plain list that stands for a sequence: the entries before, its source, the steps,
        and the entries after."""
        items = [*(list.__iter__(value) if isinstance(value, list) else value)]
        for at, entry in enumerate(items):
            if isinstance(entry, Rest):
                return items[:at], entry, entry.steps, items[at + 1 :]
        for loop in (source for source, _ in self._unseen if isinstance(source, Loop)):
            if (steps := loop.comprehension(items[-len(loop.runs) :])) is not None:
                return items[: -len(loop.runs)], loop, steps, []
        return None

    def as_steps(self, value: Any) -> Steps | None:
        if isinstance(value, Steps):
            return value
        if isinstance(value, Tensor) and value.ndim and is_timed(value.shape[0]):
            return self._unbound(value)
        if type(value) not in (list, tuple) or (parts := self._parts(value)) is None:
            return None
        before, source, steps, after = parts
        if after or (found := steps.after(before)) is None:
            return None
        self._seen(source)
        return found.copy()

    def adopt(self, slots: Iterable[Slot]) -> None:
        """After a loop: replaces the lists that it has filled, also in the functions that wait."""
        waiting = (
            ((id(frame), *path), slot)
            for frame in blame.users_frames()
            for path, slot in variables.own(frame, frame.f_locals)
        )
        found: dict[int, Steps | None] = {}  # a list with several names must stay one list
        for slot in [*slots, *reach(waiting).values()]:
            is_filled = slot.writer and type(x := slot.value) is list and _has_rest(x)
            if is_filled and (steps := found.setdefault(id(x), self.as_steps(x))) is not None:
                slot.put(steps)

    def _unbound(self, input: Tensor, dim: int = 0) -> Steps:
        return Steps(self, input.shape[dim], Column(x=input, dim=dim % input.ndim))

    def range(self, start: Any, stop: Any, step: Any) -> Sequence[Any]:
        if self.case is not None and any(isinstance(n, Number) for n in (start, stop)):
            count = self.case.only_value((stop - start + step - (1 if step > 0 else -1)) // step)
            if count is None:
                raise self.stop(
                    unsupported(
                        "runs an inner loop that grows with each round of a loop over time",
                        "carry a running result, or use `cumsum` or an attention mask",
                    )
                )
            return [start + at * step for at in range(count)]
        if step < 0:
            raise self.stop(backwards())
        return Steps(self, (stop - start + step - 1) // step, Column(start, step))

    def stand_ins(self) -> dict[str, Callable[..., Any]]:
        def enumerated(iterable: Any, start: int = 0) -> Any:
            if (steps := self.as_steps(iterable)) is None:
                return enumerate(iterable, start)
            return Steps(self, steps.length, (Column(start), steps.columns))

        def side_by_side(*iterables: Any, **options: Any) -> Any:
            match iterables:
                case [Rest(steps=Steps(columns=tuple() | list() as columns) as steps) as rest]:
                    self._seen(rest)
                    return [Steps(self, steps.length, column) for column in columns]
            found = [x for x in map(self.as_steps, iterables) if x is not None]
            if found and len(found) < len(iterables):
                raise self.stop(misuse())
            return zipped(found) if found else zip(*iterables, **options)  # noqa: B905

        extremes = {name: functools.partial(extreme, name) for name in ("min", "max")}
        return {"enumerate": enumerated, "zip": side_by_side, **extremes}

    def length(self, x: Any) -> Any:
        """None for anything that knows its own."""
        found = (
            x
            if isinstance(x, Growing)
            else self.as_steps(x)
            if self.has_loops or isinstance(x, Steps)
            else None
        )
        return None if found is None else found.length

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, options = getattr(func, "__name__", ""), kwargs or {}
        if name in _CUTS and (steps := self._cut(name, *args, **options)) is not None:
            return steps
        if not args and "tensors" in options:
            args, options = [(options := {**options}).pop("tensors")], options
        if args and isinstance(args[0], Growing):
            args = [[*args[0]], *args[1:]]
        elif args and isinstance(args[0], list | tuple) and (self._unseen or _has_rest(args[0])):
            args = [self._joined(name, *args, **options), *args[1:]]
            if name.endswith("stack") and isinstance(args[0], Tensor):
                return args[0]
        if self.case is None and not self.has_loops:
            return func(*args, **options)
        operands: list[Any] = []
        map_aggregate((tuple(args), options), operands.append)
        result = self._call(func, name, args, options, operands)
        if self.loop is not None:
            self.loop.joins.note(name, args, options, operands, result)
        return result

    def _cut(self, name: str, x: Any = None, *args: Any, **options: Any) -> Steps | None:
        size, dim = ([0, *args, 0] if name == "unbind" else [*args, 0, 0])[:2]
        dim = options.get("dim", dim)
        if not isinstance(x, Tensor) or not x.ndim or not is_timed(x.shape[dim]):
            return None
        if name == "unbind":
            return self._unbound(x, dim)
        size = options.get("split_size", options.get("split_size_or_sections", size))
        if name == "chunk":
            size = 1 if is_known(options.get("chunks", size) == x.shape[dim]) else None
        if not isinstance(size, int):
            return None
        return Steps(
            self, (x.shape[dim] + size - 1) // size, Column(0, size, x, dim % x.ndim, size)
        )

    def _joined(self, name: str, tensors: Any, dim: Any = 0, *_: Any, **options: Any) -> Any:
        """The result of `stack`, or else a first argument that has no steps in it."""
        dim, steps = options.get("axis", dim), self.as_steps(tensors)
        if steps is None and (parts := self._parts(tensors)) is None:
            return tensors
        if steps is not None and name == "stack":
            return steps.stacked().movedim(0, dim)
        if steps is not None and name in JOINS:
            return [steps.joined(dim)]
        if steps is not None and name in ("hstack", "vstack"):
            y = steps.stacked()
            if y.ndim < 3:
                return y.flatten() if name == "hstack" else y.reshape(y.shape[0], -1)
            return steps.joined(int(name == "hstack"))
        if steps is not None and name in ("tensor", "as_tensor"):
            y = steps.stacked()
            return y.float() if y.dtype == torch.float64 and "dtype" not in options else y
        if steps is not None or parts is None or name not in ("stack", *JOINS):
            raise self.stop(misuse())
        before, source, steps, after = parts
        self._seen(source)
        if name in JOINS:
            return [*before, steps.beside_others(steps.joined(dim)), *after]
        ends = ([x.unsqueeze(dim) for x in each] for each in (before, after))
        middle = steps.beside_others(steps.stacked()).movedim(0, dim)
        return torch.cat([*next(ends), middle, *next(ends)], dim)

    def _call(
        self, func: Any, name: str, args: Sequence[Any], options: Any, operands: list[Any]
    ) -> Any:
        loop, case = self.loop, self.case
        if any(isinstance(x, Rest) for x in operands):
            raise self.stop(misuse())
        if (strip := self._strip(func, name, args, options, operands)) is not None:
            return strip
        for x in operands:
            self._doubts.pop(id(x), None)
        if name == "__set__" and func.__self__.__name__ == "data" and case is not None:
            raise self.stop(
                unsupported("assigns to `.data` in a loop", "assign the tensor, or use `copy_`")
            )
        if loop is None or case is None:
            for x in written(func, name, args, options):
                self._will_write(x)
            return with_tensors(func, name, args, options, operands)
        tensors = [x for x in operands if isinstance(x, Tensor) and x.layout == torch.strided]
        if any(memory(x) in loop.frames.stale for x in tensors):
            raise self.stop(
                unsupported(
                    "uses a view of a tensor after writing to that tensor in a loop",
                    "take a `clone()` of the view",
                )
            )
        if name in ("__bool__", "item", "__float__") and is_fake(args[0]):
            number = Number.of_tensor(case, args[0])
            return number if name == "item" else getattr(number, name)()
        is_indexing = name in ("__getitem__", "__setitem__")
        if name in ("select", "narrow") and any(isinstance(x, Number) for x in operands):
            args, name, is_indexing = as_indexing(*args, **options), "__getitem__", True
        if is_indexing and (refusal := picks_by_tensor(args[0], args[1], self.varies)):
            raise self.stop(refusal)
        if name == "__setitem__":
            return self.assign(*args)
        if is_indexing and any(map(moves, entries(*args)[0])):
            result = loop.frames.get(case, *args)
        else:
            for x in written(func, name, args, options):
                self._will_write(x)
            result = with_tensors(func, name, args, options, operands)
            made = {memory(y) for y in flat(result) if isinstance(y, Tensor)}
            if made and not name.startswith((*_SHAPED_LIKE, "blocks_of")):
                loop.frames.read_whole |= {memory(x) for x in tensors if time_axes(x)} - made
        if name in FILLS and result.ndim == 2:
            height, width = result.shape
            self._filled[memory(result)] = Strip(height, (width,), (FILLS[name],), result.dtype)
        else:  # it may be written or viewed
            self._filled = {k: v for k, v in self._filled.items() if k not in map(memory, tensors)}
        varies = any(isinstance(x, Number) for x in operands) or any(map(self.varies, tensors))
        for y in flat(result):
            if isinstance(y, Tensor) and y.layout == torch.strided:
                self._makers[id(y)] = y, case
                self.made |= {memory(y)} - {*map(memory, tensors)}
                self._varying |= {memory(y)} if varies and not time_axes(y) else set()
        return result

    def _strip(
        self,
        func: Any,
        name: str,
        args: Sequence[Any],
        options: dict[str, Any],
        operands: list[Any],
    ) -> Strip | None:
        """If the call makes one. A plain tensor that a round fills may become a part of one."""
        if name in FILLS and self.case is not None:
            like, sizes = (
                args[: "new" in name],
                flat([*args["new" in name :], options.get("size", ())]),
            )
            if len(sizes) == 2 and any(isinstance(n, Number) for n in sizes):
                for n in sizes:
                    self._doubts.pop(id(n), None)
                dtype = func(*like, (), **{k: v for k, v in options.items() if k != "size"}).dtype
                return Strip(sizes[0], (sizes[1],), (FILLS[name],), dtype)
        if not any(isinstance(x, Strip) for x in operands):
            return None
        if name in JOINS and [*args, options.get("dim", 0)][1] in (1, -1):
            strips = [x if isinstance(x, Strip) else self._filled.get(memory(x)) for x in args[0]]
            if all(strips):
                return Strip.side_by_side([*filter(None, strips)])
        raise self.stop(sized_by_the_round())

    def assign(self, x: Tensor, index: Any, value: Any) -> None:
        loop, case = self.loop, self.case
        assert loop is not None and case is not None
        if not any(map(moves, entries(x, index)[0])):
            self._will_write(x)
            x[index] = value = value.tensor().to(x.dtype) if isinstance(value, Number) else value
            self._varying |= {memory(x)} if self.varies(value) or not kind_of(value) else set()
        elif time_axes(x) and memory(x) in self.made:
            raise self.stop(writes_everything())
        elif len(time_axes(x)) > 1:
            loop.fills[case].append(masks.Fill.of(case, x, index, value))
        else:
            loop.frames.set(case, x, index, value)

    def _will_write(self, x: Tensor) -> None:
        loop, place = self.loop, memory(x)
        self._filled.pop(place, None)
        if not self.aliases.may_write(loop.frames.source(place) if loop else place):
            raise self.stop(also_kept())
        if loop and not loop.frames.will_write(place) and place not in self.made:
            loop.state.will_write(place, loop.start)


@contextlib.contextmanager
def _noting(case: Case) -> Iterator[None]:
    """On each node, since nothing else ties noise of a fixed shape to its round."""
    with preserve_node_meta(), annotate({ops.CASE: case.serial}):
        yield


def _math() -> Any:
    return mock.patch.dict(vars(math), {name: taking_numbers(name) for name in FUNCTIONS})


def _has_rest(items: Any) -> bool:
    return isinstance(items, Steps) or any(isinstance(x, Rest) for x in items)
