"""Reads and replaces the local variables of a running function."""

import ctypes
import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from tickwise.importers.torch.reach import ABSENT, Path, Slot, globals_of

_SEE_ALL = {"locals", "vars", "eval", "exec"}
_ADDS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_STATEMENT_ENDS = ("STORE", "POP_TOP", "RETURN", "RAISE", "BEFORE_WITH")
_REPORTS = set(
    """print pprint write debug info warn warning error critical record_function range_push nvtx
    set_description set_postfix add_scalar""".split()
)
_NO_NEXT = ("RETURN", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def instruction(frame: FrameType) -> str:
    """The name of the one that it is running."""
    return _instructions(frame.f_code)[0][_place(frame.f_code, frame.f_lasti)].opname


def assign(frame: FrameType, name: str, value: Any) -> None:
    """As a debugger does. A variable cannot be unbound again."""
    if value is not ABSENT:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def read_in_loop(frame: FrameType) -> set[str]:
    """The variables that a function may still read, as it starts a round of a loop."""
    return _live(frame.f_code, frame.f_lasti)


def read_after_loop(frame: FrameType) -> set[str]:
    """Also by its callers, through its arguments."""
    code = frame.f_code
    end = _instructions(code)[0][_place(code, frame.f_lasti)].argval
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {*_live(code, end), *filter(str.isidentifier, arguments)}


def roots(frame: FrameType, names: set[str]) -> Iterator[tuple[Path, Slot]]:
    yield from own(frame, names)
    yield from globals_of(frame.f_code, frame.f_globals)


def own(frame: FrameType, names: Iterable[str]) -> Iterator[tuple[Path, Slot]]:
    values = frame.f_locals
    for name in sorted(names):
        put = functools.partial(assign, frame, name)
        yield (name,), Slot(name, values.get(name, ABSENT), put, is_attribute=True)


def only_reports(frame: FrameType) -> bool:
    """Whether the statement that it is running prints, logs or raises."""
    found, at = _instructions(frame.f_code)[0], _place(frame.f_code, frame.f_lasti)
    ends = [i for i, step in enumerate(found) if step.opname.startswith(_STATEMENT_ENDS)]
    first, last = max(i for i in (0, *ends) if i < at), min(i for i in ends if i >= at)
    names = {step.argval for step in found[first:at] if step.opcode in dis.hasname}
    return bool(names & _REPORTS) or found[last].opname.startswith("RAISE")


def catches(frame: FrameType, error: type[Exception], since: int) -> bool:
    """Whether it is in a `try` or a `suppress` for this error, which began after that offset."""
    code, names = frame.f_code, {kind.__name__ for kind in error.__mro__}
    (found, places), offset, seen = _instructions(code), frame.f_lasti, set()
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    while (inner := [h for h in handlers if h.start <= offset < h.end]) and offset not in seen:
        seen.add(offset)
        if any(h.target == inner[0].target and h.start <= since < h.end for h in handlers):
            return False
        at = places[offset := inner[0].target] + 1
        if found[at].opname == "WITH_EXCEPT_START" and "suppress" in code.co_names:
            return bool(names & {*code.co_names})
        rest = [*itertools.takewhile(lambda step: step.opname != "RERAISE", found[at:])]
        if found[at].opname == "POP_TOP" or any(str(step.argval) in names for step in rest):
            return True
    return False


@functools.lru_cache(256)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    found = [*dis.get_instructions(code)]
    return found, {each.offset: at for at, each in enumerate(found)}


def _place(code: CodeType, offset: int) -> int:
    places = _instructions(code)[1]
    return next(places[at] for at in range(offset, -1, -1) if at in places)


@functools.lru_cache(256)
def _live(code: CodeType, offset: int) -> set[str]:
    names = code.co_varnames
    read = names if _SEE_ALL & {*code.co_names} else filter(_reader(code, offset), names)
    return {*(name for name in read if name.isidentifier()), *code.co_cellvars, *code.co_freevars}


def _reader(code: CodeType, offset: int) -> Any:
    found, places = _instructions(code)
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def is_read(name: str) -> bool:
        waiting, seen = [_place(code, offset)], set()
        while waiting:
            if (at := waiting.pop()) in seen or at == len(found):
                continue
            seen.add(at)
            step = found[at]
            waiting += [places[h.target] for h in handlers if h.start <= step.offset < h.end]
            use = next((verb for verb, used in _uses(step) if used == name), None)
            if use == "LOAD":
                return True
            if use is None:
                waiting += [places[step.argval]] if step.opcode in dis.hasjrel else []
                waiting += [] if step.opname.startswith(_NO_NEXT) else [at + 1]
        return False

    return is_read


def _uses(step: dis.Instruction) -> Iterator[tuple[str, str]]:
    """One instruction may do two things, as `STORE_FAST_LOAD_FAST` does."""
    verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return itertools.islice(zip(verbs, names, strict=False), 2 * ("_FAST" in step.opname))


def builds_a_list(frame: FrameType) -> bool:
    """Whether the loop that it is running is a comprehension."""
    found, places = _instructions(frame.f_code)
    at = _place(frame.f_code, frame.f_lasti)
    end = places[found[at].argval]
    jumps = (index for index in range(at, end) if found[index].opname == "JUMP_BACKWARD")
    heads = {found[at].offset, found[at - 1].offset}
    lasts = (
        found[i - 1 - (found[i - 1].opname == "EXTENDED_ARG")]
        for i in jumps
        if found[i].argval in heads
    )
    return frame.f_code.co_name.endswith("comp>") or any(x.opname in _ADDS for x in lasts)
