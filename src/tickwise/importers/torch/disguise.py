"""Lets the user's own code take the path that it takes when it is not being traced."""

import contextlib
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from tickwise.importers.torch.blame import is_users, users_line

_QUESTIONS = ("is_compiling", "is_exporting")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


class Disguise:
    """Installed packages get the true answer, since many can only be traced with it."""

    def __init__(self) -> None:
        self.asked_at = ""

    @contextlib.contextmanager
    def worn(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for name in _QUESTIONS:
                answer = self._answering(getattr(torch.compiler, name))
                patches.enter_context(mock.patch.object(torch.compiler, name, answer))
            yield

    def _answering(self, truth: Callable[[], bool]) -> Callable[[], bool]:
        def answer() -> bool:
            file = sys._getframe(1).f_code.co_filename
            if not is_users(file) or file.startswith(_INSTALLED) or not truth():
                return truth()
            self.asked_at = users_line(traceback.extract_stack(sys._getframe(1), limit=1))
            return False

        return answer
