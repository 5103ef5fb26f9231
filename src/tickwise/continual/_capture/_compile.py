"""`co.compile`: a network's steps on native code."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from tickwise import api
from tickwise.checking import TOLERANCE, relative_error
from tickwise.continual._base import _calls, _timing
from tickwise.continual._base._layers import Stateful, Stateless
from tickwise.continual._capture._driven import Captured, Driven, example_clip
from tickwise.continual._routing._containers import Router
from tickwise.continual._routing._flow import FORWARD, map_streams
from tickwise.continual._routing._tagged import Tagged, TaggedFlow, is_plain
from tickwise.continual.closure import Lambda
from tickwise.continual.container import Conditional, Sequential
from tickwise.continual.convert import continual
from tickwise.continual.module import CoModule
from tickwise.errors import BadInput, NotStreamable, Unsupported
from tickwise.importers.torch.example import Example
from tickwise.importers.torch.rehearsal import rehearsal
from tickwise.runtime.program import Program
from tickwise.torch_private import CONTENTS

_CHECKED_OUTPUTS = 6


def _after(module: Any, tag: tuple[Fraction, Fraction]) -> tuple[Fraction, Fraction]:
    first, stride = tag
    return first + _timing.first_step(module) * stride, stride * _timing.stride_of(module)


_undo_log = _calls.undo_log.get


class _Whole(TaggedFlow):
    """All of a fresh stream's steps at once. A tag is the step of frame 0, and the stride."""

    def run(self, child: Any, x: Any) -> Any:
        y = super().run(child, x)
        if type(child) is Sequential and isinstance(x, Tagged) and isinstance(y, Tagged):
            # A chain that upsamples inside evens its frames out to whole steps.
            upsamples = any(getattr(layer, "_bursts", False) for layer in child)
            return Tagged(y.value, _after(child, x.tag)) if upsamples else y
        return y

    def leaf(self, child: Any, x: Any, tag: Any) -> Any:
        if is_plain(child, Stateful):
            y = _calls.call(child, child._whole, x)
        elif isinstance(child, Lambda):
            y = _calls.call(child, child.forward_steps, x)
        else:
            y = FORWARD.run(child, x)
        return map_streams(lambda value: Tagged(value, _after(child, tag)), y)

    def meet(self, nested: Any, streams: list[Tagged]) -> tuple[Any, Any]:
        """Steps join the frames that come together, for as long as every stream has some."""
        strides, first = {x.tag[1] for x in streams}, max(math.floor(x.tag[0]) for x in streams)
        stride = max(strides)
        early = {id(x): (first - math.floor(x.tag[0])) / stride for x in streams}
        if len(strides) > 1 or any(frames.denominator > 1 for frames in early.values()):
            raise NotStreamable("joins streams whose frames never come at the same steps")
        left = (x.value.shape[2] - int(early[id(x)]) for x in streams)
        count = functools.reduce(torch.sym_min, left)
        cut = map_streams(lambda x: x.value[:, :, int(early[id(x)]) :][:, :, :count], nested)
        return cut, (max(x.tag[0] for x in streams), stride)


class _Offline(nn.Module):
    """Has the network's children under their own names, so that errors name them."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        shared = {name: vars(net)[name] for name in CONTENTS}
        vars(self).update(shared, net=net)

    def run(self, clip: Tensor) -> Tagged:
        net, flow, x = vars(self)["net"], _Whole(), Tagged(clip, (Fraction(0), Fraction(1)))
        with _calls.in_mode("forward"):
            y = net._route(x, flow) if is_plain(net, Router) else flow.leaf(net, x.value, x.tag)
        if not isinstance(y, Tagged):
            raise Unsupported("the network returns several streams; end it with a Reduce")
        return y

    def forward(self, clip: Tensor) -> Any:
        return self.run(clip).value


class Compiled(Driven):
    """The steps of a network, on native code with a copy of its weights."""

    def __init__(self, program: Program, net: Any, first_step: int) -> None:
        super().__init__()
        timing = {name: getattr(net, name) for name in ("delay", "receptive_field", "padding")}
        stride = 1 / program.ratio
        vars(self).update(
            timing,
            stride=(int(stride) if stride.denominator == 1 else stride,),
            _steps_per_output=stride,
            _bursts=stride.denominator > 1,
            _first_step=first_step,
            _program=program,
            _stream=program.stream(),
            training=False,
        )

    def forward(self, input: Tensor) -> Any:
        """What a fresh stream gives for this clip with `pad_end`."""
        return vars(self)["_program"](input)

    def forward_step(self, input: Tensor, update_state: bool = True) -> Any:
        # In NumPy, whose views cost a tenth of torch's, and with few look-ups: each one shows.
        own = self.__dict__
        if not update_state or own["_bursts"] or self._queue is not None or _undo_log() is not None:
            return super().forward_step(input, update_state)
        try:
            chunk = input.numpy()[:, :, None]
        except (AttributeError, IndexError, RuntimeError, TypeError):
            return super().forward_step(input, update_state)
        new, age = own["_stream"].push(chunk), self._age
        own["_age"], since = age + 1, age - own["_first_step"]
        count = 0 if since < 0 or since % own["stride"][0] else 1
        if new.shape[2] == count:
            return torch.from_numpy(new.squeeze(2)) if count else None
        output, vars(self)["_queue"] = _timing.paced(None, torch.from_numpy(new), count)
        return None if output is None else output.squeeze(2)

    def __copy__(self) -> Compiled:
        """Another stream of the same program, from the same state."""
        twin = Compiled(vars(self)["_program"], self, self._first_step)
        twin._restore(self.get_state())
        return twin

    def __deepcopy__(self, _memo: Any) -> Compiled:
        return self.__copy__()


def _check_against_steps(compiled: Compiled, net: Any, clip: Tensor) -> None:
    """Functions and modules of the user's were traced offline, which their steps need not match."""
    frames = compiled._first_step + math.ceil(_CHECKED_OUTPUTS * compiled.stride[0]) + 1
    x = Example((clip,), (2,)).resized(frames, seed=1).tensors[0]
    if x.is_floating_point():
        x = x + torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    with torch.no_grad(), rehearsal(net):
        before = net.get_state()
        net.clean_state()
        steps = [y for frame in x.clone().unbind(2) if (y := net.forward_step(frame)) is not None]
        CoModule._restore(net, before)
    found = compiled.forward_steps(x, update_state=False)
    if steps and found is not None:
        expected = torch.cat(steps, 2) if compiled._bursts else torch.stack(steps, 2)
        shared = min(found.shape[2], expected.shape[2]) if compiled._bursts else None
        pair = (y[:, :, :shared].numpy(force=True) for y in (found, expected))
        if relative_error(*pair) <= TOLERANCE:
            return
    elif not steps and found is None:
        return
    suspects = [
        name or type(module).__name__
        for name, module in net.named_modules()
        if isinstance(module, Lambda | Conditional)
        or (
            isinstance(module, CoModule)
            and not is_plain(module, Stateful, Stateless, Router, Captured)
        )
    ]
    names = ", ".join(suspects) or "its layers"
    raise NotStreamable(
        "the network's steps differ from its offline result, so they cannot be compiled. "
        f"Fix: make sure that these give the same frames either way: {names}."
    )


def compile(net: nn.Module, frame: Tensor) -> Compiled:
    """A module with the same stepping methods, on native code. `frame` is one step's input.

    >>> import tickwise.continual as co
    >>> net = co.Sequential(co.Conv1d(2, 2, 3), torch.nn.ReLU()).eval()
    >>> fast = co.compile(net, torch.zeros(1, 2))
    >>> [fast.forward_step(torch.ones(1, 2)) is None for _ in range(3)]
    [True, True, False]
    """
    if not isinstance(frame, Tensor) or frame.ndim < 2:
        raise BadInput(f"frame: expected a tensor of shape (B, C, ...), got {frame!r:.60}")
    net = continual(net, frame)
    offline = type(type(net).__name__, (_Offline,), {})(net)
    with rehearsal(net):
        clip = example_clip(
            offline, frame, net.receptive_field + math.ceil(_timing.first_step(net))
        )
        program = api.compile(offline, clip, time_dim=2, chunk=1)
        with torch.no_grad():
            first_step = math.floor(offline.run(clip.clone()).tag[0])
    if program._interface.model.outputs[0].time_axis != 2:
        raise Unsupported(
            "the network must keep time on axis 2; for attention, use embed_dim_second"
        )
    compiled = Compiled(program, net, first_step)
    _check_against_steps(compiled, net, clip)
    return compiled
