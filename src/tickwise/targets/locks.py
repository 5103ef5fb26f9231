"""Locks that a fork waits for, so that no child inherits a call that is half done."""

import os
import threading
import weakref

_ALL: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_REGISTRY = threading.RLock()
_held: "list[threading.RLock]" = []


def new_lock() -> "threading.RLock":
    """It is reentrant, so that Ctrl-C just after `acquire` cannot hang its thread.

    A thread that holds one must neither take nor make another.
    """
    lock = threading.RLock()
    with _REGISTRY:
        _ALL.add(lock)
    return lock


def _take_all() -> None:
    _REGISTRY.acquire()
    for lock in list(_ALL):
        lock.acquire()
        _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _REGISTRY.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
