"""What the command says on stderr."""

import sys

from tickwise.runtime.explain import printable


def one_line(name: object) -> str:
    """A name from a file or a model, which must neither steer the terminal nor start a line."""
    return printable(str(name)).replace("\n", "\\n")


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{one_line(error.filename)}: {error.strerror}" if error.filename else error.strerror
    return printable(str(error))


def complain(text: str) -> None:
    print(f"tickwise: {printable(text)}", file=sys.stderr)


def warn(name: object, text: str) -> None:
    complain(f"warning: {one_line(name)}: {text}")
