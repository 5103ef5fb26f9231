"""MODEL as `package.module:factory` or `file.py:factory`."""

import contextlib
import importlib
import importlib.util
import operator
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tickwise import torch_files
from tickwise.errors import BadInput
from tickwise.ir.model import leaves


def printing_aside() -> contextlib.AbstractContextManager[Any]:
    """What a model's code prints must not mix with samples or JSON on stdout."""
    return contextlib.redirect_stdout(sys.stderr)


def _import(location: str) -> ModuleType:
    path = Path(location)
    if path.suffix != ".py":
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(location)
    sys.path.insert(0, str(path.resolve(strict=True).parent))
    name = path.stem if path.stem not in sys.modules else f"_tickwise_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call(spec: str) -> tuple[Any, Any]:
    """The model, and its example or None."""
    if os.path.isfile(spec) and (other := torch_files.described(spec)):
        raise BadInput(f"cannot use {spec}: {other}.")
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise BadInput(
            "MODEL: expected FILE.tick, FILE.onnx, FILE.nam, package.module:factory or "
            "file.py:factory, "
            f"got {spec!r}"
        )
    try:
        import torch

        with printing_aside():
            factory = operator.attrgetter(name)(_import(location))
            made = factory if isinstance(factory, torch.nn.Module) else factory()
    except Exception as cause:  # the user's code can raise anything
        raise BadInput(f"could not load {spec}: {type(cause).__name__}: {cause}") from cause
    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise BadInput(f"{spec} returned {type(model).__name__}; expected an nn.Module")
    return model, example


def first_accepted(
    model: Any, candidates: Sequence[tuple[np.ndarray, int]]
) -> tuple[np.ndarray, int] | None:
    """The first of some examples, each with its time axis, that the model takes."""
    import torch

    from tickwise.importers.torch.rehearsal import rehearsal

    module = model if isinstance(model, torch.nn.Module) else model.module()
    for example, time_dim in candidates:
        with contextlib.suppress(Exception), printing_aside(), torch.no_grad(), rehearsal(module):
            if leaves(module(torch.tensor(example))):
                return example, time_dim
    return None
