"""What the operating system knows about a worker, together with the processes its envs started."""

import contextlib
import os
from collections.abc import Collection
from typing import NamedTuple

import psutil

from vecenv.system.signals import deferred_interrupts

# Linux counts how long each thread was ready to run and had no CPU.
COUNTS_QUEUEING = os.path.exists("/proc/self/schedstat")


class Usage(NamedTuple):
    """What a process, or a family of processes, has used so far."""

    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    """Seconds spent ready to run but without a CPU, or 0 where the system does not count them."""
    memory: int = 0
    """Resident bytes. Pages that several processes share count for each."""
    stopped: int | None = None
    """The pid of a process that is stopped, if any is."""
    runnable: bool = False

    def since(self, earlier: "Usage") -> "Usage":
        """This usage, with the seconds counted from an `earlier` reading."""
        # A thread that ends takes its counts with it.
        return self._replace(
            cpu_seconds=max(0.0, self.cpu_seconds - earlier.cpu_seconds),
            queued_seconds=max(0.0, self.queued_seconds - earlier.queued_seconds),
        )


@deferred_interrupts()  # psutil would take a handler's TimeoutError for a process that has gone.
def read_usage(pids: Collection[int]) -> dict[int, Usage]:
    """The totals of each process and its descendants. This scans the process table once."""
    children: dict[int, list[int]] = {}
    for process in psutil.Process().children(recursive=True) if pids else ():
        with contextlib.suppress(psutil.Error):
            children.setdefault(process.ppid(), []).append(process.pid)
    totals = {}
    for pid in pids:
        family = [pid]
        for member in family:
            family += children.pop(member, [])
        cpu, queued, memory, stopped, runnable = zip(*map(read_one, family), strict=True)
        first_stopped = next(filter(None, stopped), None)
        totals[pid] = Usage(sum(cpu), sum(queued), sum(memory), first_stopped, any(runnable))
    return totals


@deferred_interrupts()
def read_one(pid: int) -> Usage:
    """The usage of one process without its descendants. It is all zeros if the process is gone."""
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            times, status, memory = process.cpu_times(), process.status(), process.memory_info()
    except psutil.Error:
        return Usage()
    return Usage(
        times.user + times.system + times.children_user + times.children_system,
        _queued_seconds(pid),
        memory.rss,
        pid if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else None,
        status == psutil.STATUS_RUNNING,
    )


def _queued_seconds(pid: int) -> float:
    nanoseconds = 0
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/schedstat"
            with contextlib.suppress(OSError, IndexError), open(path, "rb", 0) as file:
                nanoseconds += int(file.read(100).split()[1])
    return nanoseconds / 1e9
