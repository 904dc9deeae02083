"""Finds and ends everything that descends from some workers, and removes their files."""

import contextlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Mapping

import psutil

from vecenv.simulators import SIMULATORS
from vecenv.system.clock import running_time
from vecenv.system.files import unlink
from vecenv.system.health import is_alive
from vecenv.system.processes import is_detached, markers_held, process_group, reserve_pid

MARKER_PREFIX = "vecenv_"
GUARDIAN_MODULE = "vecenv.engine.guardian"
_MARKER = re.compile(f"{MARKER_PREFIX}[0-9a-f]{{20}}", re.IGNORECASE)


def new_marker(engine: str | None = None) -> str:
    """A unique name for an engine or, given the `engine`'s, for one of its workers or segments."""
    return engine + secrets.token_hex(4) if engine else MARKER_PREFIX + secrets.token_hex(6)


def markers_in(variables: Iterable[str]) -> list[str]:
    """The workers' markers among these names, which Windows turns to upper case."""
    return [name.lower() for name in variables if _MARKER.fullmatch(name)]


class Leader:
    """Identifies a worker's process, whose pid is also its group's and may be reused later.

    Args:
        born: The worker's starting time. Without it, the pid must still be the worker's.
    """

    def __init__(self, pid: int, born: float | None = None) -> None:
        self.pid, self.born = pid, 0.0
        self._process: psutil.Process | None = None
        self._reserved = False
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if born in (None, process.create_time()):
                self._process, self.born = process, process.create_time()
                self._reserved = reserve_pid(pid, self)

    def is_stopped(self) -> bool:
        """Whether a signal or a debugger has stopped the worker."""
        with contextlib.suppress(psutil.Error):
            stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return self._process is not None and self._process.status() in stopped
        return False

    def holds_pid(self) -> bool:
        """Whether the pid is still the worker's, as it is while the worker is a zombie."""
        return self._reserved or (self._process is not None and self._process.is_running())


class Sweep:
    """Finds the descendants of some workers, and ends them.

    Once a worker is dead its children have no parent to be traced by. They are known by its process
    group or, if they left that, by its marker: a variable that survives exec, and a descriptor that
    survives fork.

    Args:
        workers: By marker, each worker's process, if that is known.
        since: A time before which no descendant started.
        session: The workers' session, if daemons that have left it are to be spared.
    """

    def __init__(
        self, workers: Mapping[str, Leader | None], since: float, session: int | None = None
    ) -> None:
        self._markers = tuple(workers)
        self._leaders = [leader for leader in workers.values() if leader]
        self._since, self._session = since, session
        self._found: set[psutil.Process] = set()
        self._files: set[str] = set()

    def find(self) -> list[psutil.Process]:
        """The workers and descendants that are alive. Also call this before ending a worker."""
        table = _Table(self._since)
        held = {leader.pid: leader.born for leader in self._leaders if leader.holds_pid()}
        traced = table.descendants(held) | table.trees(held)
        others = (process for pid, process in table.processes.items() if pid not in traced)
        known = (each.pid for each in others if each in self._found or self._marks(each))
        family = traced | table.trees(known)
        # Once its worker has gone, a group is the same one only if a known process is still in it.
        groups = {table.groups[pid] for pid in family} & {leader.pid for leader in self._leaders}
        groups.update(held)
        family |= table.trees(pid for pid, group in table.groups.items() if group in groups)
        for pid in family:
            with contextlib.suppress(psutil.Error, OSError):
                if self._session is None or not is_detached(pid, self._session, pid not in traced):
                    self._note(table.processes[pid])
        return [process for process in self._found if is_alive(process)]

    def _marks(self, process: psutil.Process) -> bool:
        marks = markers_held(process.pid, MARKER_PREFIX)
        with contextlib.suppress(psutil.Error, OSError):
            marks.update(markers_in(process.environ()))
        return any(mark.startswith(self._markers) for mark in marks)

    def _note(self, process: psutil.Process) -> None:
        # The guardian of a vector env inside an env must live to clear up after that one.
        if not any(GUARDIAN_MODULE in word for word in process.cmdline()):
            self._found.add(process)
            for simulator in SIMULATORS:
                self._files.update(simulator.files_of_process(process))

    def resume(self) -> list[psutil.Process]:
        """`find` the processes, and wake any that is stopped, so that it can end in good order."""
        alive = self.find()
        for process in alive:
            with contextlib.suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    process.resume()
        return alive

    def finish(self, paths: Iterable[str]) -> None:
        """Kill processes until none is found, as one may fork meanwhile. Then remove the files."""
        deadline = running_time() + 0.5
        while alive := self.find():
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            if running_time() > deadline:
                break
            time.sleep(0.002)
        remove([*self._files, *paths])


class _Table:
    """The other processes that have started since some time, by pid."""

    def __init__(self, since: float) -> None:
        self.processes: dict[int, psutil.Process] = {}
        self.groups: dict[int, int | None] = {}
        self._children: dict[int, list[psutil.Process]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.create_time() >= since and pid != os.getpid():
                    parent, self.groups[pid] = process.ppid(), process_group(pid)
                    self.processes[pid] = process
                    self._children.setdefault(parent, []).append(process)

    def descendants(self, born: Mapping[int, float]) -> set[int]:
        """The descendants of some processes, given by pid with their starting times."""
        found, parents = set(), list(born.items())
        for parent, since in parents:
            for child in self._children.get(parent, ()):
                # On Windows an orphan keeps its parent's pid, which a newer process may have.
                if child.pid not in found and child.create_time() >= since:
                    found.add(child.pid)
                    parents.append((child.pid, child.create_time()))
        return found

    def trees(self, pids: Iterable[int]) -> set[int]:
        """These processes and their descendants."""
        born = {pid: self.processes[pid].create_time() for pid in pids if pid in self.processes}
        return self.descendants(born).union(born)


def remove(paths: Iterable[str]) -> None:
    """Remove files, folders, segments and semaphores, as far as they exist."""
    for path in paths:
        if os.path.isdir(path):
            shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            unlink(path)
