"""Which CPUs a process runs on, and giving one up."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

CAN_PIN = hasattr(os, "sched_setaffinity")

yield_cpu: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


def pin(cpus: Iterable[int]) -> None:
    if CAN_PIN:
        os.sched_setaffinity(0, cpus)


def pin_threads(cpus: Iterable[int]) -> None:
    """`pin`, for the threads that this process already has, too."""
    import psutil  # Not at the top: workers import this module, and have no use for it.

    for thread in psutil.Process().threads() if CAN_PIN else ():
        with contextlib.suppress(OSError):  # It has just ended.
            os.sched_setaffinity(thread.id, cpus)
