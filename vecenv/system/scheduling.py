"""Which CPUs a process runs on, and giving one up."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable

# Windows pins only within a group of 64 CPUs.
CAN_PIN = hasattr(os, "sched_setaffinity") or (
    sys.platform == "win32" and (os.cpu_count() or 1) <= 64
)

yield_cpu: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


def pin(cpus: Iterable[int]) -> None:
    """Restrict this thread, and those that it starts, to these CPUs, where the system can."""
    if sys.platform == "win32" and CAN_PIN:
        import psutil

        psutil.Process().cpu_affinity(list(cpus))
    elif CAN_PIN:
        os.sched_setaffinity(0, cpus)


def pin_threads(cpus: Iterable[int]) -> None:
    """`pin` every thread that this process has."""
    import psutil  # Not at the top: workers import this module, and have no use for it.

    if not hasattr(os, "sched_setaffinity"):
        pin(cpus)
        return
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):  # It has just ended.
            os.sched_setaffinity(thread.id, cpus)
