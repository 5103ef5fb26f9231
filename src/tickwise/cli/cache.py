"""`tickwise cache`."""

from collections.abc import Collection

from tickwise.cli.messages import one_line
from tickwise.targets.cpu import cache


def _amount(entries: Collection[cache.Usage]) -> str:
    megabytes = sum(entry.nbytes for entry in entries) / 1e6
    return f"{len(entries)} build{'s' * (len(entries) != 1)}, {megabytes:.1f} MB"


def info() -> None:
    """Show where the cache is, and how full."""
    amount = _amount(cache.usage(folder := cache.folder()).values())
    print(f"{one_line(folder)}: {amount} of at most {cache.most_bytes() / 1e6:g} MB")


def clear() -> None:
    """Delete every build. Running programs are not affected."""
    entries = cache.usage(folder := cache.folder()).values()
    for entry in entries:
        cache.remove(entry)
    print(f"{one_line(folder)}: removed {_amount(entries)}")
