"""Resets objects in a forked child, which has its parent's locks and claims but not its threads."""

import os
from typing import Protocol
from weakref import WeakSet


class Resettable(Protocol):
    """Something that must not carry all its state into a child process."""

    def after_fork(self) -> None:
        """Make new locks, and forget what other threads were doing."""


_registered: WeakSet[Resettable] = WeakSet()


def reset_after_fork(thing: Resettable) -> None:
    """For as long as `thing` lives, call its `after_fork` in every forked child."""
    _registered.add(thing)


def _reset_all() -> None:
    for thing in list(_registered):
        thing.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
