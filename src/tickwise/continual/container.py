"""Containers, and the modules that split, reorder and join streams."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tickwise import torch_private
from tickwise.continual import convert
from tickwise.continual._base import _calls, _timing
from tickwise.continual._base._errors import BadArgument, require
from tickwise.continual._base._source import function_repr
from tickwise.continual._routing._containers import Container, Router, named
from tickwise.continual._routing._flow import Eager, Flow, as_clip, as_frame, as_streams
from tickwise.continual.delay import Delay
from tickwise.continual.module import PaddingMode
from tickwise.continual.skip import Skip
from tickwise.continual.utils import num_from
from tickwise.errors import BadInput


class Reduction(enum.Enum):
    SUM = "sum"
    CONCAT = "concat"
    MUL = "mul"
    MAX = "max"


def _folded(function: Callable[[Any, Any], Any], inputs: Sequence[Tensor]) -> Any:
    require(len(inputs) >= 2, f"expected two streams or more, got {len(inputs)}")
    return functools.reduce(function, inputs)


def reduce_sum(inputs: Sequence[Tensor]) -> Any:
    return _folded(operator.add, inputs)


def reduce_mul(inputs: Sequence[Tensor]) -> Any:
    return _folded(operator.mul, inputs)


def reduce_max(inputs: Sequence[Tensor]) -> Any:
    return _folded(torch.maximum, inputs)


def reduce_concat(inputs: Sequence[Tensor]) -> Any:
    return torch.cat(list(inputs), 1)


def _reduction(reduce: Any) -> Any:
    functions = {"sum": reduce_sum, "mul": reduce_mul, "max": reduce_max, "concat": reduce_concat}
    return reduce if callable(reduce) else functions[Reduction(reduce).value]


class Broadcast(Router, nn.Module):
    """One stream to a list of `num_streams`; before a Parallel, of as many as that needs."""

    def __init__(self, num_streams: int | None = None) -> None:
        super().__init__()
        self.num_streams = num_streams

    def _route(self, x: Any, flow: Flow) -> Any:
        require(
            self.num_streams is not None, "Broadcast needs `num_streams` unless a Parallel follows"
        )
        return None if x is None else [x] * (self.num_streams or 0)


class Reduce(Router, nn.Module):
    """A list of streams to one, by "sum", "mul", "max", "concat" (axis 1) or a function."""

    def __init__(self, reduce: Any = "sum") -> None:
        super().__init__()
        self.reduce = _reduction(reduce)

    def _route(self, x: Any, flow: Flow) -> Any:
        return flow.join(as_streams(x, self), self.reduce)


class _NoSuchStream(BadInput, IndexError):
    pass


class ParallelDispatch(Router, nn.Module):
    """Reorders, copies and groups streams: each int `i` of the mapping becomes `input[i]`.

    >>> ParallelDispatch([2, 0, [0, 2]])(["a", "b", "c"])
    ['c', 'a', ['a', 'c']]
    """

    def __init__(self, dispatch_mapping: Sequence[Any]) -> None:
        super().__init__()

        def check(entry: Any, path: str) -> None:
            if isinstance(entry, Sequence) and not isinstance(entry, str | bytes):
                for position, item in enumerate(entry):
                    check(item, f"{path}[{position}]")
            elif not (path and isinstance(entry, int)):
                wanted = "an int or a sequence" if path else "a sequence of ints, nested or not"
                raise BadArgument(f"dispatch_mapping{path}: expected {wanted}, got {entry!r}")

        check(dispatch_mapping, "")
        self.dispatch_mapping = dispatch_mapping

    def _route(self, x: Any, flow: Flow) -> Any:
        def pick(entry: Any) -> Any:
            if not isinstance(entry, int):
                return [pick(item) for item in entry]
            if not -len(x) <= entry < len(x):
                raise _NoSuchStream(
                    f"index {entry} of dispatch_mapping {self.dispatch_mapping} is out of range "
                    f"for {len(x)} streams"
                )
            return x[entry]

        return None if as_streams(x, self) is None else pick(self.dispatch_mapping)

    def extra_repr(self) -> str:
        return str(self.dispatch_mapping)


class _Paced(NamedTuple):
    layers: Any
    pace: Any


class Sequential(Container, nn.Sequential):
    """Modules one after another. torch modules among them go through `continual()`."""

    _pace: Any = None  # the age, and the frames that an upsampling layer gave ahead of their step

    def __init__(self, *args: Any) -> None:
        nn.Sequential.__init__(self)
        self._adopt(named(args))

    @classmethod
    def build_from(cls, module: nn.Sequential) -> Sequential:
        built = cls(OrderedDict(torch_private.children(module)))
        built.training = module.training
        return built

    def _adopt(self, children: Mapping[str, Any]) -> None:
        super()._adopt(children)
        for before, after in itertools.pairwise(self._children):
            if (
                isinstance(before, Broadcast)
                and before.num_streams is None
                and isinstance(after, Parallel)
            ):
                before.num_streams = len(after)

    def add_module(self, name: str, module: Any) -> None:
        self._adopt({name: module})

    def _strides_before(self) -> list[tuple[Any, Fraction]]:
        strides = itertools.accumulate(
            map(_timing.stride_of, self), operator.mul, initial=Fraction(1)
        )
        return list(zip(self, strides, strict=False))

    def _total(self, measure: Callable[[Any], Any]) -> Fraction:
        return sum(
            (measure(child) * stride for child, stride in self._strides_before()), Fraction(0)
        )

    @property
    def _steps_per_output(self) -> Fraction:
        return math.prod(map(_timing.stride_of, self), start=Fraction(1))

    @property
    def stride(self) -> tuple[Any]:
        steps = self._steps_per_output
        return (int(steps) if steps.denominator == 1 else steps,)

    @property
    def receptive_field(self) -> int:
        return 1 + math.ceil(self._total(lambda child: child.receptive_field - 1))

    @property
    def padding(self) -> tuple[int]:
        if super()._bursts:
            return (max(0, self.receptive_field - 1 - self.delay),)
        return (int(self._total(lambda child: num_from(child.padding))),)

    @property
    def delay(self) -> int:
        return math.floor(self._total(_timing.declared_delay))

    @property
    def _first_step(self) -> Any:
        exact = self._total(_timing.first_step)
        return exact if self._bursts else math.floor(exact)

    @property
    def _bursts(self) -> bool:
        return super()._bursts and self._steps_per_output.denominator > 1

    @property
    def _aliases_input(self) -> bool:
        return all(getattr(child, "_aliases_input", False) for child in self)

    def _route(self, x: Any, flow: Flow) -> Any:
        if isinstance(flow, Eager) and flow.method != "forward" and super()._bursts:
            return self._route_bursts(x, flow)
        for child in torch_private.children(self).values():
            x = flow.run(child, x)
        return x

    def _route_bursts(self, x: Any, flow: Eager) -> Any:
        """Inside, a step can be several frames. If the rate comes down again, they even out."""
        is_step, even = flow.method == "forward_step", not self._bursts
        y = clip = as_clip(x) if is_step else x
        for child in torch_private.children(self).values():
            y = Eager("forward_steps", flow.pad_end, flow.update_state).run(child, y)
        if even:
            require(
                not isinstance(clip, list | tuple) and not isinstance(y, list),
                "put layers that upsample into a Sequential of one stream",
            )
            (age, queue), timing = self._pace or (0, None), (self._first_step, self.stride[0])
            total = age + (0 if clip is None else clip.shape[2])
            count = _timing.due(total, *timing) - _timing.due(age, *timing)
            y, queue = _timing.paced(queue, y, None if flow.pad_end else count)
            if flow.update_state:
                self._set_pace((total, queue if self.training or queue is None else queue.detach()))
        return as_frame(y) if is_step and even else y

    def _set_pace(self, pace: Any) -> None:
        if (log := _calls.undo_log.get()) is not None:
            log.append(functools.partial(vars(self).__setitem__, "_pace", self._pace))
        vars(self)["_pace"] = pace

    def clean_state(self) -> None:
        super().clean_state()
        self._set_pace(None)

    def get_state(self) -> Any:
        state = super().get_state()
        return state if self._pace is None else _Paced(state, self._pace)

    def set_state(self, state: Any) -> None:
        inner, pace = state if isinstance(state, _Paced) else (state, None)
        super().set_state(inner)
        self._set_pace(pace)


def _delayed(module: Any, steps: int, delay_first: bool = False) -> Any:
    """`module`, `steps` later, under the key that `continual` gives it in checkpoints."""
    if steps == 0:
        return module
    if delay_first:
        return Sequential(Delay(steps), module)
    if _timing.stride_of(module) == 1:
        return Sequential(module, Delay(steps))
    return Sequential(OrderedDict({"1": Delay(steps), "0": module}))  # steps are input frames


class _Branches(Container):
    """Children side by side."""

    def _adopt_branches(self, modules: tuple[Any, ...], auto_delay: bool) -> None:
        branches = {name: convert.continual(module) for name, module in named(modules).items()}
        strides = sorted({_timing.stride_of(branch) for branch in branches.values()})
        require(
            len(strides) <= 1 or self._runs_one_child,
            f"branches need one stride in time, got {', '.join(map(str, strides))}",
        )
        if auto_delay:
            lags = {name: _timing.lag(branch) for name, branch in branches.items()}
            extra = {name: Fraction(max(lags.values()) - own) for name, own in lags.items()}
            require(
                all(n.denominator == 1 for n in extra.values()),
                "branches that upsample must be a whole number of steps apart",
            )
            branches = {
                name: _delayed(branch, int(extra[name])) for name, branch in branches.items()
            }
        Container._adopt(self, branches)

    def _most(self, measure: Callable[[Any], Any]) -> Any:
        return max(map(measure, self._children), default=0)

    @property
    def _steps_per_output(self) -> Fraction:
        return Fraction(self._most(_timing.stride_of) or 1)

    @property
    def stride(self) -> tuple[Any]:
        steps = self._steps_per_output
        return (int(steps) if steps.denominator == 1 else steps,)

    @property
    def receptive_field(self) -> Any:
        return self._most(lambda child: child.receptive_field) or 1

    @property
    def padding(self) -> tuple[int]:
        return (self._most(lambda child: num_from(child.padding)),)

    @property
    def delay(self) -> Any:
        return self._most(lambda child: child.delay)

    @property
    def _first_step(self) -> Any:
        return self._most(_timing.first_step)

    _bursts = Container._bursts
    _aliases_input: Any = False

    def _each(self, streams: Sequence[Any], flow: Flow) -> list[Any]:
        children = self._children
        # Offline, a shortcut is the very tensor that another branch may go on to change in place.
        order = sorted(
            range(len(children)), key=lambda i: getattr(children[i], "_aliases_input", False)
        )
        outputs = {index: flow.run(children[index], streams[index]) for index in order}
        return [outputs[index] for index in range(len(children))]


class Parallel(_Branches, nn.Sequential):
    """Stream `i` through module `i`. With `auto_delay`, faster ones wait for the slowest."""

    def __init__(self, *args: Any, auto_delay: bool = True) -> None:
        nn.Sequential.__init__(self)
        self._adopt_branches(args, auto_delay)

    def _route(self, x: Any, flow: Flow) -> Any:
        streams = [None] * len(self) if as_streams(x, self) is None else x
        if len(streams) < len(self):
            raise _NoSuchStream(f"Parallel has {len(self)} modules, but got {len(streams)} streams")
        return self._each(streams, flow)


class BroadcastReduce(_Branches, Sequential):
    """One stream through every module, and their results reduced to one."""

    def __init__(self, *args: Any, reduce: Any = "sum", auto_delay: bool = True) -> None:
        nn.Sequential.__init__(self)
        require(len(named(args)) >= 2, "BroadcastReduce needs two modules or more")
        self._adopt_branches(args, auto_delay)
        vars(self)["reduce"] = _reduction(reduce)  # never a child, even if it is a module

    def _route(self, x: Any, flow: Flow) -> Any:
        return flow.join(self._each([x] * len(self), flow), vars(self)["reduce"])

    def extra_repr(self) -> str:
        return f"reduce={function_repr(self.reduce)}"

    __repr__ = nn.Module.__repr__


def Residual(
    module: Any,
    temporal_fill: PaddingMode | str | None = None,
    reduce: Any = "sum",
    residual_shrink: bool | str = False,
) -> BroadcastReduce:
    """`module` beside a shortcut. If it shortens the clip, `residual_shrink` says which frames of
    the shortcut remain: the middle (True, "centered"), first ("lagging") or last ("leading")."""
    module = convert.continual(module)
    require(_timing.stride_of(module) == 1, f"a residual needs stride 1, got {module.stride[0]}")
    modes = (False, True, "centered", "lagging", "leading")
    require(residual_shrink in modes, f"residual_shrink: expected one of {modes}")
    steps, fill = int(_timing.lag(module)), temporal_fill or "zeros"
    keeps_length = module.receptive_field == 2 * num_from(module.padding) + 1
    shortcut: nn.Module
    if keeps_length or not residual_shrink or not steps:
        shortcut = Delay(steps, fill)
    elif residual_shrink == "leading":
        shortcut = Skip(steps)
    elif residual_shrink == "lagging":
        shortcut = Delay(steps, fill, "lagging")
    else:
        require(steps % 2 == 0, f"a centered residual needs an even delay, got {steps}")
        shortcut = Delay(steps // 2, fill, True)
    return BroadcastReduce(shortcut, module, reduce=reduce, auto_delay=False)


class Conditional(_Branches, nn.Module):
    """`predicate(module, input)` picks the branch that sees each call. Without `on_false`, the
    input then passes through."""

    _runs_one_child = True
    _chosen = "0"  # at the latest step, which a flush without input follows

    def __init__(
        self, predicate: Callable[[Any, Any], Any], on_true: Any, on_false: Any = None
    ) -> None:
        super().__init__()
        require(callable(predicate), f"predicate: expected a function, got {predicate!r}")
        vars(self)["predicate"] = predicate
        branches = [
            convert.continual(branch) for branch in (on_true, on_false) if branch is not None
        ]
        vars(self)["_field"] = max(branch.receptive_field for branch in branches)
        lags = [int(_timing.lag(branch)) for branch in branches]
        delayed = (
            _delayed(b, max(lags) - own, delay_first=True)
            for b, own in zip(branches, lags, strict=True)
        )
        self._adopt_branches(tuple(delayed), auto_delay=False)

    @property
    def receptive_field(self) -> Any:
        return vars(self)["_field"]

    def _route(self, x: Any, flow: Flow) -> Any:
        name = (
            self._chosen
            if x is None
            else "0"
            if vars(self)["predicate"](self, flow.values(x))
            else "1"
        )
        if isinstance(flow, Eager) and flow.method != "forward" and flow.update_state:
            vars(self)["_chosen"] = name
        branch = torch_private.children(self).get(name)
        return x if branch is None else flow.run(branch, x)

    def extra_repr(self) -> str:
        return f"predicate={function_repr(self.predicate)}"


convert.register(nn.Sequential, Sequential)
