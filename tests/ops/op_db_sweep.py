"""Judges cases of `op_db`. Tracing is the cost, so one module holds many of them."""

import re

import torch
from torch import nn

import tickwise as tw
from tests.ops.op_db_cases import LENGTHS
from tests.support.law import assert_equal
from tickwise.torch_private import is_known

_INTERNAL = "please report it"  # a refusal that stands for an exception inside tickwise


class _Part(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, frames, *inputs):
        results = self.case(*inputs)
        return results if self.case.on_time else [y.expand(frames, *y.shape) for y in results]


def _narrows_the_length(inputs, axes):
    sizes = [x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None]
    return any(isinstance(n, torch.SymInt) and is_known(n <= 4 * LENGTHS[0]) for n in sizes)


class _Batch(nn.Module):
    """Its first input only gives the length. A blocker names the part that it lies in.

    A part that spoils the trace for the others is reported to `set_aside`, to be judged alone.
    """

    def __init__(self, cases, set_aside):
        super().__init__()
        self.parts, self.set_aside = nn.ModuleList(map(_Part, cases)), set_aside

    def forward(self, clock, *inputs):
        rest, frames, results, spoilers = iter(inputs), clock.shape[0], [], []
        for at, part in enumerate(self.parts):
            own = [next(rest) for _ in part.case.live]
            try:
                results.append(part(frames, *own))
                if len(self.parts) > 1 and _narrows_the_length(own, part.case.live.values()):
                    spoilers.append(at)
            except Exception:
                if len(self.parts) == 1:
                    raise
                spoilers.append(at)
        if spoilers and isinstance(frames, torch.SymInt):
            self.set_aside(spoilers)
            raise RuntimeError("this trace is of no use")
        return results


def _with_wide_integers(case, inputs):
    """From the dtype's whole range, where a detour through a float or a narrower type shows."""
    first, *rest = inputs
    if first.is_floating_point() or first.dtype == torch.bool:
        return inputs
    limits, seeded = torch.iinfo(first.dtype), torch.Generator().manual_seed(case.number)
    wide = torch.randint(limits.min, limits.max, first.shape, generator=seeded, dtype=first.dtype)
    results = case.offline([wide, *rest])
    is_exact = results is not None and not any(y.is_floating_point() for y in results)
    return [wide, *rest] if is_exact else inputs


def _streamed(program, inputs, axes):
    """For each part, the pieces of each of its outputs."""
    stream = program.stream(*(x for x, axis in zip(inputs, axes, strict=True) if axis is None))
    timed = [x.split(11, axis) for x, axis in zip(inputs, axes, strict=True) if axis is not None]
    pushes = [*(stream.push(*chunks) for chunks in zip(*timed, strict=True)), stream.flush()]
    return [list(zip(*part, strict=True)) for part in zip(*pushes, strict=True)]


def _joined(pieces):
    shapes = zip(*(piece.shape for piece in pieces), strict=True)
    return torch.cat(pieces, next(axis for axis, sizes in enumerate(shapes) if len({*sizes}) > 1))


def _compare(cases, backend, set_aside):
    """Why each case is wrong, by its position."""
    model, wrong, program = _Batch(cases, set_aside).eval(), {}, None
    axes = [0, *(axis for case in cases for axis in case.live.values())]
    for frames in LENGTHS:
        own = [case.inputs(frames) for case in cases]
        if program is not None:
            own = list(map(_with_wide_integers, cases, own))
        inputs = [torch.zeros(frames), *(x for tensors in own for x in tensors)]
        program = program or tw.compile(
            model, tuple(inputs), time_dim=axes, backend=backend, max_length=max(LENGTHS)
        )
        expected = model(*(x.clone() for x in inputs))
        for at, found in enumerate(_streamed(program, inputs, axes)):
            try:
                for pieces, y in zip(found, expected[at], strict=True):
                    assert_equal(_joined(pieces), y)
            except AssertionError as error:
                wrong[at] = " ".join(str(error).split())
    return wrong


def judge(cases, backend):
    """Yields each case, its outcome (right, refused, wrong or crashed), and the reason."""
    if not cases:
        return
    alone = set()
    try:
        wrong = _compare(cases, backend, alone.update)
    except Exception as error:
        blockers = re.findall(r"- parts\.(\d+) (.*)", str(error))
        blamed = {int(at): why for at, why in sorted(blockers, key=lambda b: _INTERNAL in b[1])}
        if len(cases) == 1 and not blamed:
            blamed = {0: str(error) if isinstance(error, tw.Error) else f"{error!r}, {_INTERNAL}"}
    else:
        for at, case in enumerate(cases):
            yield case, "wrong" if at in wrong else "right", wrong.get(at, "")
        return
    for at, why in blamed.items():
        yield cases[at], "crashed" if _INTERNAL in why else "refused", why
    rest = [case for at, case in enumerate(cases) if at not in {*blamed, *alone}]
    half = len(rest) if blamed or alone else len(rest) // 2
    for group in (*([cases[at]] for at in alone - {*blamed}), rest[:half], rest[half:]):
        yield from judge(group, backend)
