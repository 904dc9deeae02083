"""A small process that clears up after a parent that was killed.

A worker cannot do this itself: an env stuck in native code holds the GIL. The guardian has a
session of its own, so a signal to the parent's whole process group does not reach it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable

import psutil

from vecenv.engine.sweep import GUARDIAN_MODULE, MARKER_PREFIX, Leader, Sweep, is_alive
from vecenv.system.signals import blocked_signals

_GRACE_SECONDS = 1.0
_YIELD_SECONDS = 1.0  # Its imports would take a core from the workers while they start.


class Guardian:
    """The parent's end. What is watched is listed under a marker, and forgotten by it."""

    def __init__(self) -> None:
        code = (
            f"import sys, time; time.sleep({_YIELD_SECONDS}); sys.path[:] = sys.argv[2:]; "
            f"import {GUARDIAN_MODULE} as guardian; guardian.main(int(sys.argv[1]))"
        )
        # They stay blocked: a scheduler signals every process of a job, and this one has work then.
        with blocked_signals():
            self._process = subprocess.Popen(
                [sys.executable, "-c", code, str(os.getpid()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
                env={k: v for k, v in os.environ.items() if not k.startswith(MARKER_PREFIX)},
            )

    @property
    def born(self) -> float:
        """A time before that of every worker, on the clock that psutil uses now."""
        try:
            return psutil.Process(self._process.pid).create_time()
        except psutil.Error:
            return 0.0

    def watch(self, marker: str, pid: int | None = None, paths: Iterable[str] = ()) -> None:
        self._tell([marker, pid, list(paths)])

    def forget(self, marker: str) -> None:
        self._tell([marker, None, None])

    def _tell(self, message: list) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # Someone killed it. The run can go on.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def main(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows blocks nothing.
    workers: dict[str, Leader | None] = {}
    files: dict[str, list[str]] = {}
    reader = threading.Thread(target=_listen, args=(workers, files), daemon=True)
    reader.start()
    # The pipe stays open while a fork of the parent holds it, so the parent is watched as well.
    while reader.is_alive() and (os.name == "nt" or os.getppid() == parent):
        reader.join(0.25)
    reader.join(0.1)

    known = workers.copy()
    sweep = Sweep(known, psutil.Process().create_time())
    pids = {leader.pid for leader in known.values() if leader}
    leaders = [process for process in sweep.resume() if process.pid in pids]
    for process in leaders:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(map(is_alive, leaders)) and time.monotonic() < deadline:
        time.sleep(0.02)
    sweep.finish(path for paths in files.copy().values() for path in paths)
    os._exit(0)  # The reader may still be blocked on its pipe.


def _listen(workers: dict[str, Leader | None], files: dict[str, list[str]]) -> None:
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):
            return
        marker, pid, paths = json.loads(line)
        if paths is None:
            workers.pop(marker, None)
            files.pop(marker, None)
        else:
            workers[marker] = Leader(pid) if pid else workers.get(marker)
            files.setdefault(marker, []).extend(paths)
