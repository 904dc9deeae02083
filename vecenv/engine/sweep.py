"""Finds and ends everything that descends from some workers, and removes their files."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Mapping

import psutil

from vecenv.simulators import SIMULATORS
from vecenv.system.processes import holds_marker, process_group

MARKER_PREFIX = "vecenv_"
GUARDIAN_MODULE = "vecenv.engine.guardian"


class Leader:
    """A worker's pid, which is also its process group. A stranger may get it after the worker."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return self._process is not None and self._process.status() in stopped
        return False

    def pid_was_reused(self) -> bool:
        exists = self._process is not None and self._process.is_running()  # As a zombie, too.
        return not exists and psutil.pid_exists(self.pid)


class Sweep:
    """`workers` maps each worker's marker to its process. No descendant is older than `since`.

    Once a worker is dead its children have no parent to be traced by. They are known by its process
    group or, if they left that, by its marker: a variable that survives exec, and a descriptor that
    survives fork.
    """

    def __init__(self, workers: Mapping[str, Leader | None], since: float) -> None:
        self._markers = set(workers)
        self._groups = {w.pid for w in workers.values() if w and not w.pid_was_reused()}
        self._since = since
        self._found: set[psutil.Process] = set()
        self._files: set[str] = set()

    def look(self) -> list[psutil.Process]:
        """Note the processes that are alive now. Call this before ending a worker, too."""
        children: dict[int, list[psutil.Process]] = {}
        family = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.create_time() >= self._since and pid != os.getpid():
                    if self._belongs(process):
                        family.append(process)
                    else:
                        children.setdefault(process.ppid(), []).append(process)
        for process in family:
            family += children.pop(process.pid, [])
        for process in family:
            with contextlib.suppress(psutil.Error):
                # The guardian of a vector env inside an env must live to clear up after that one.
                if not any(GUARDIAN_MODULE in word for word in process.cmdline()):
                    self._found.add(process)
                    for simulator in SIMULATORS:
                        self._files.update(simulator.files_of_process(process))
        return [process for process in self._found if is_alive(process)]

    def _belongs(self, process: psutil.Process) -> bool:
        if process.pid in self._groups or process_group(process.pid) in self._groups:
            return True
        marks = holds_marker(process.pid, MARKER_PREFIX)
        with contextlib.suppress(psutil.Error, OSError):
            marks.update(process.environ())
        return not self._markers.isdisjoint(marks)

    def resume(self) -> list[psutil.Process]:
        """`look`, and wake those that were stopped, so that they can end in good order."""
        alive = self.look()
        for process in alive:
            with contextlib.suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    process.resume()
        return alive

    def finish(self, paths: Iterable[str]) -> None:
        """Kill what is left, until a look finds nothing: a process may fork as it is killed."""
        deadline = time.monotonic() + 0.5
        while alive := self.look():
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            if time.monotonic() > deadline:
                break
            time.sleep(0.002)
        orphaned = [path for each in SIMULATORS for path in each.orphaned_files(self._since)]
        remove([*self._files, *paths, *orphaned])


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        if os.path.isdir(path):
            shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(path)


def is_alive(process: psutil.Process) -> bool:
    try:
        # A zombie leader may have threads that are still running.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False
