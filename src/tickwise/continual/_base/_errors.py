"""tickwise's errors, which are also the AssertionError that users of `continual` catch."""

from tickwise.errors import BadInput, NotStreamable


class BadArgument(BadInput, AssertionError):
    pass


class CannotStep(NotStreamable, AssertionError):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadArgument(message)
