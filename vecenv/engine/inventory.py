"""Removes the files of runs whose processes were all killed at once, as by a scheduler.

Each run lists its files in an inventory in /dev/shm, and locks it. The system frees a lock when its
holders have died, in whichever container they were, so the next run can tell a dead run's list.
"""

import contextlib
import glob
import json
import os
import sys
from collections.abc import Sequence
from typing import BinaryIO

from vecenv.engine.sweep import MARKER_PREFIX, new_marker, remove
from vecenv.system.files import SHM_DIR, map_descriptor

_SUFFIX = ".inventory"


class Inventory:
    """This run's list of files. Making one first removes the files of dead runs.

    Without a usable /dev/shm, it does nothing.
    """

    def __init__(self) -> None:
        self.own_paths: list[str] = []
        """The path of the list itself, if there is one."""
        self._held = contextlib.ExitStack()
        self._file: BinaryIO | None = None
        for path in glob.glob(f"{SHM_DIR}/{MARKER_PREFIX}*{_SUFFIX}") if SHM_DIR else ():
            with contextlib.suppress(OSError, ValueError):  # It is locked, or another user's.
                _clear_up_after(path)
        if SHM_DIR:
            with contextlib.suppress(OSError):  # The first segment's error will say what is wrong.
                self._open(f"{SHM_DIR}/{new_marker()}{_SUFFIX}")

    def _open(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._file = file = self._held.enter_context(open(descriptor, "r+b", 0))  # noqa: SIM115
        self.own_paths.append(path)
        self._held.callback(remove, [path])
        _lock(file)
        self.add([path])
        # Tools that tidy /dev/shm take a file that no process has mapped for abandoned.
        self._mapping = map_descriptor(descriptor, 1)

    def add(self, paths: Sequence[str]) -> None:
        if self._file and paths:
            with contextlib.suppress(OSError):  # /dev/shm is full.
                self._file.write(json.dumps(paths).encode() + b"\n")

    def close(self) -> None:
        self._file = self._mapping = None
        self._held.close()


def _clear_up_after(path: str) -> None:
    # Not through a link or a pipe that another user has put there.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        about = os.fstat(file.fileno())
        if about.st_uid == os.geteuid() and about.st_size:  # An empty one is not yet locked.
            _lock(file)
            lines = file.read().split(b"\n")[:-1]
            remove(each for line in reversed(lines) for each in json.loads(line))


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
