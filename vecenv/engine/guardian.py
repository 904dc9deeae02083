"""A small process that clears up after a parent that was killed.

A worker cannot do this itself: an env stuck in native code holds the GIL. The guardian has a
session of its own, so a signal to the parent's whole process group does not reach it.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

import psutil

from vecenv.engine.inventory import Inventory
from vecenv.engine.sweep import GUARDIAN_MODULE, Leader, Sweep, markers_in, new_marker
from vecenv.system.clock import running_time
from vecenv.system.health import is_alive
from vecenv.system.processes import parent_may_be
from vecenv.system.signals import ask_to_end
from vecenv.system.spawning import start_detached

_GRACE_SECONDS = 1.0
_YIELD_SECONDS = 1.0  # Its imports would take a core from the workers while they start.


class Guardian:
    """Starts the guardian process, and tells it what to clear up.

    The files are also listed in an `Inventory`, in case the guardian is killed with the parent.

    Args:
        session: The workers' session, if daemons that have left it are to be spared.
    """

    def __init__(self, session: int | None) -> None:
        self._inventory = Inventory()
        code = (
            f"import sys, time; time.sleep({_YIELD_SECONDS}); sys.path[:] = sys.argv[1:]; "
            f"import {GUARDIAN_MODULE} as guardian; guardian.main({os.getpid()}, {session})"
        )
        self._process = start_detached(
            ["-c", code, *map(str, sys.path)],
            {name: value for name, value in os.environ.items() if not markers_in([name])},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
        )
        self.watch(new_marker(), paths=self._inventory.own_paths)

    @property
    def born(self) -> float:
        """The guardian's starting time by psutil's clock, which is before any worker's."""
        try:
            return psutil.Process(self._process.pid).create_time()
        except psutil.Error:
            return 0.0

    def watch(self, marker: str, leader: Leader | None = None, paths: Iterable[str] = ()) -> None:
        """List a worker's process and some files under a marker, to be ended and removed."""
        paths = list(paths)
        self._inventory.add(paths)
        self._tell([marker, leader and (leader.pid, leader.born), paths])

    def forget(self, marker: str) -> None:
        """Drop all that is listed under a marker, which the parent has cleared up itself."""
        self._tell([marker, None, None])

    def _tell(self, message: list) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # Someone killed it. The run can go on.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def dismiss(self) -> None:
        """End the guardian, once nothing is left to clear up."""
        self._process.kill()
        self._process.communicate()
        self._inventory.close()


@contextlib.contextmanager
def guarding(paths: Sequence[str]) -> Iterator[None]:
    """Have these files removed if this process dies inside the `with` block."""
    with contextlib.ExitStack() as held:
        if paths:
            guardian = Guardian(None)
            held.callback(guardian.dismiss)
            guardian.watch(new_marker(), paths=paths)
        yield


def main(parent: int, session: int | None) -> None:
    """The guardian process: when the parent dies, end its workers and remove their files."""
    workers: dict[str, Leader | None] = {}
    files: dict[str, list[str]] = {}
    reader = threading.Thread(target=_listen, args=(workers, files), daemon=True)
    reader.start()
    # The pipe stays open while a fork of the parent holds it, so the parent is watched as well.
    while reader.is_alive() and parent_may_be(parent):
        reader.join(0.25)
    reader.join(0.5)  # For what the parent wrote before it died.

    known = workers.copy()
    sweep = Sweep(known, psutil.Process().create_time(), session)
    pids = {leader.pid for leader in known.values() if leader}
    leaders = [process for process in sweep.resume() if process.pid in pids]
    for process in leaders:
        ask_to_end(process.pid)
    deadline = running_time() + _GRACE_SECONDS
    while any(map(is_alive, leaders)) and running_time() < deadline:
        time.sleep(0.02)
    sweep.finish(path for paths in files.copy().values() for path in paths)
    os._exit(0)  # The reader may still be blocked on its pipe.


def _listen(workers: dict[str, Leader | None], files: dict[str, list[str]]) -> None:
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):
            return
        marker, leader, paths = json.loads(line)
        if paths is None:
            workers.pop(marker, None)
            files.pop(marker, None)
        else:
            workers[marker] = Leader(*leader) if leader else workers.get(marker)
            files.setdefault(marker, []).extend(paths)
