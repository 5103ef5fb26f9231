"""Writes that leave the old file or the whole new one, never a part."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from tickwise.errors import BadInput


def write(path: str | os.PathLike[str], data: bytes) -> None:
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device is not replaced
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".tickwise-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as cause:
        raise OSError(cause.errno, cause.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_generated(folder: str | os.PathLike[str], files: Mapping[str, str], mark: str) -> None:
    """Only a file with `mark` in its first line is replaced; any other is the user's own."""
    paths = {Path(folder, name): text for name, text in files.items()}
    for path in filter(Path.exists, paths):
        with path.open("rb") as file:
            if mark.encode() not in file.readline(200):
                raise BadInput(
                    f"{os.fspath(path)!r} exists, and tickwise did not write it; "
                    "move it, or choose another folder"
                )
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, text in paths.items():
        write(path, text.encode())
