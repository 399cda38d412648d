"""Facts about the running process: whether it has forked, and who is calling."""

import os
import sys
from types import FrameType
from typing import Any


class Forks:
    """`count` changes in a forked child. Reading it is cheaper than asking for the process id."""

    count = 0
    # The parent's files, threads and locks: a child must neither use nor finalize them.
    inherited: list[Any] = []  # noqa: RUF012


def _note_fork() -> None:
    Forks.count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def called_from(module_prefix: str) -> bool:
    """For the two libraries that would otherwise lose data silently, and offer no hook."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(module_prefix):
            return True
        frame = frame.f_back
    return False
