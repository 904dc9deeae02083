"""Whether another process is alive, and whether it can ever wake."""

import os
import platform

import psutil

from vecenv.system.clock import running_time

# The number of Linux's futex system call, and its two waits with the flag that keeps them private
# to one process. A multiprocessing lock waits without that flag, and another process may free it.
_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221}.get(platform.machine())
_PRIVATE_WAITS = (0x80, 0x89)
_CLOCK_FLAG = 0x100
_SECONDS_BETWEEN_READINGS = 0.5


def is_alive(process: psutil.Process) -> bool:
    """Whether a process still runs. A zombie does not."""
    try:
        # A zombie leader may have threads that are still running.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def is_alive_and_older(pid: int) -> bool:
    """Whether `pid` is alive and older than this process, and so is no reused pid."""
    try:
        process = psutil.Process(pid)
        return is_alive(process) and process.create_time() <= psutil.Process().create_time()
    except psutil.Error:
        return False


class DeadlockDetector:
    """Finds that every thread of a process waits, with no timeout, for another of its threads.

    A fork ends up so when it waits for a thread that it did not inherit. Only Linux tells.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._next_reading = running_time() + _SECONDS_BETWEEN_READINGS
        self._waits: list[str] | None = None
        self._verdict = False

    def is_deadlocked(self) -> bool:
        """Call this often. It is true once two readings show that no thread has run between."""
        if running_time() >= self._next_reading:
            self._next_reading = running_time() + _SECONDS_BETWEEN_READINGS
            before, self._waits = self._waits, _endless_waits(self._pid)
            self._verdict = before is not None and before == self._waits
        return self._verdict


def _endless_waits(pid: int) -> list[str] | None:
    """Each thread's wait and its count of wake-ups, or None if any thread may wake by itself."""
    waits = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/syscall") as file:
                call = file.read()
            number, _, operation, _, timeout = (int(word, 0) for word in call.split()[:5])
            if number != _FUTEX or operation & ~_CLOCK_FLAG not in _PRIVATE_WAITS or timeout:
                return None
            with open(f"/proc/{pid}/task/{thread}/status", errors="replace") as file:
                waits += [call, *(line for line in file if "ctxt_switches" in line)]
    except (OSError, ValueError):  # A thread that is in no system call has no such numbers.
        return None
    return waits
