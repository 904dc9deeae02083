"""Lets a run go on after its files in /dev/shm were deleted, as systemd does at a logout.

Processes that have mapped a file notice nothing. A new worker reaches the file through a descriptor
that the trainer, which is its parent or its parent's parent, has kept.
"""

import contextlib
import ctypes
import glob
import multiprocessing.synchronize
import os
from collections.abc import Iterable
from typing import Any

from vecenv.system.files import SHM_DIR, map_file


def reachable(path: str) -> str:
    """A path to a shared file, even a deleted one that this process or its trainer has open."""
    if not os.path.exists(path):
        deleted = f"{os.path.realpath(path)} (deleted)"
        import psutil  # Workers otherwise have no use for it.

        for pid in (os.getpid(), *(each.pid for each in psutil.Process().parents()[:2])):
            for link in glob.glob(f"/proc/{pid}/fd/*"):
                with contextlib.suppress(OSError):
                    if os.readlink(link) == deleted:
                        return link
    return path


def recreate_if_missing(paths: Iterable[str]) -> None:
    """Put back deleted files, empty, so that multiprocessing can remove them without an error."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def semaphore_path(name: str) -> str:
    """The file behind a named semaphore, on Linux."""
    return f"{SHM_DIR}/sem.{name.lstrip('/')}"


class Semaphore(multiprocessing.synchronize.Semaphore):
    """A semaphore that a new process can open for as long as its file is `reachable`."""

    def __setstate__(self, state: tuple[int, int, int, str]) -> None:
        restore: Any = super().__setstate__  # type: ignore[misc]
        try:
            restore(state)
        except FileNotFoundError:
            _, kind, most, name = state
            path = reachable(semaphore_path(name))
            self._memory = map_file(path, os.path.getsize(path))
            # One without a name is known by its address, as it is in a fork.
            restore((ctypes.addressof(self._memory), kind, most, None))
