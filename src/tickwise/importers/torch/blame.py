"""Points at the user's line behind a node, a guard or a failed trace."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tickwise.errors import CaptureError
from tickwise.importers.torch.watching import LOOP

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<")
LENGTH_FIX = (
    "Compute with the length as an integer, as in `F.pad(x, (0, -n % stride))`; "
    "avoid `if`, `range()` and fixed sizes on it"
)
_LOOP_FIX = (
    "write a loop over time as nn.RNN, GRU or LSTM, `cumsum`, `unfold` or an attention mask. "
    "For a loop over long blocks, give an example that fits in one"
)


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def users_place(stack: Sequence[Any]) -> tuple[str, str]:
    for frame in reversed(stack):
        if isinstance(frame, traceback.FrameSummary) and is_users(frame.filename):
            return _describe(frame.filename, frame.lineno, frame.line), frame.filename
    return "", ""


def _describe(filename: str, line: object, code: str | None) -> str:
    return f"{Path(filename).name}:{line}" + (f" `{code.strip()}`" if code else "")


def user_line(node: torch.fx.Node) -> str:
    """The innermost line of the user's code that made a node."""
    frames = re.findall(
        r'File "(.*)", line (\d+).*(?:\n {4}(.*))?', node.meta.get("stack_trace") or ""
    )
    return next((_describe(*frame) for frame in reversed(frames) if is_users(frame[0])), "")


def failure(model: torch.nn.Module, cause: Exception) -> Exception:
    paths = {id(module): path for path, module in model.named_modules()}
    place = type(model).__name__
    line = ""
    for frame, number in traceback.walk_tb(cause.__traceback__):
        place = paths.get(id(frame.f_locals.get("self"))) or place
        if is_users(frame.f_code.co_filename) and "contextlib" not in frame.f_code.co_filename:
            code = traceback.FrameSummary(frame.f_code.co_filename, number, "").line
            line = f" at {_describe(frame.f_code.co_filename, number, code)}"
    reason = (str(cause).strip().splitlines() or [""])[0][:300]
    if "numpy.object_" in reason:
        return CaptureError(
            f"{place} hands the length to NumPy{line}. Fix: use torch there, as in `torch.arange`."
        )
    if unknown := re.match(r"Found <class '(.*)'> in output", reason):
        return CaptureError(
            f"{place} returns a {unknown[1]}, which is no tensor. Fix: wrap it in a module that "
            "returns tensors alone, as in `model(x, use_cache=False).logits`."
        )
    if "DataDependent" in type(cause).__name__:
        return CaptureError(
            f"{place} decides in Python on a tensor's values{line}. "
            "Fix: use `torch.where` instead of `if`, and keep sizes as Python ints, not tensors."
        )
    return CaptureError(
        f"{place} could not be traced{line}: {type(cause).__name__}: {reason}. "
        "Fix: make sure that `model(example)` runs and that `torch.export` accepts the model."
    )


def frozen_length(name: str, line: str, fix: str) -> CaptureError:
    fix = _LOOP_FIX if LOOP.search(line) else f"check `time_dim`. {fix}"
    where = f" at {line}" * bool(line)
    return CaptureError(
        f"{name} only works for the example's length: the trace froze it{where}. Fix: {fix}."
    )
