"""What Linux says about this process's own threads. Elsewhere the answers are empty or zero."""

import threading
from pathlib import Path

from vecenv.system.files import text_of
from vecenv.system.signals import deferred_interrupts

_FORKED_WITHOUT_EXEC = 0x40  # The kernel's PF_FORKNOEXEC.


@deferred_interrupts()  # Or a handler's TimeoutError would pass for a missing file.
def queued_seconds() -> float:
    """For how long the calling thread has been ready to run, and kept from a CPU."""
    fields = _fields(Path("/proc/thread-self/schedstat"))
    return int(fields[1]) / 1e9 if fields else 0.0


@deferred_interrupts()
def native_threads() -> dict[int, bool]:
    """For each thread that Python did not start, by its id: whether it is awake."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    tasks = [task for task in Path("/proc/self/task").glob("*") if task.name not in pythons]
    return {int(task.name): _fields(task / "stat")[:1] == ["R"] for task in tasks}


@deferred_interrupts()
def is_a_fork() -> bool:
    """Whether this process is a copy of another, whose libraries may count on threads it lacks."""
    fields = _fields(Path("/proc/self/stat"))
    return bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _fields(path: Path) -> list[str]:
    """A file's words, after the thread's name if it has one."""
    return text_of(path).rpartition(")")[2].split()
