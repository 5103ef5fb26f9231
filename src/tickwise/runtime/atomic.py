"""Writes that leave the old file or the whole new one, never a part."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path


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
