"""How much more memory, and how many more processes, the system will give."""

import contextlib
import math
import re
from collections.abc import Iterator

import psutil

from vecenv.system.cpus import cgroups
from vecenv.system.files import text_of


def spare_memory() -> float:
    """The bytes that all processes together can still take. It errs on the high side."""
    # Not psutil's reading, which raises or warns where the system lacks counters for paging.
    swap = re.search(r"SwapFree:\s*(\d+) kB", text_of("/proc/meminfo"))
    if swap is None:  # Other systems than Linux enlarge their swap files as needed.
        return math.inf
    limits = [*_numbers("memory", "memory.max"), *_numbers("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *limits]) + 1024 * int(swap[1])


def spare_address_space() -> float:
    """The bytes that this process can still map under `ulimit -v`."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return math.inf
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return math.inf if limit == psutil.RLIM_INFINITY else limit - process.memory_info().vms


def spare_processes() -> float:
    """The container's limit on processes and threads, without counting those that it has."""
    return min(_numbers("pids", "pids.max"), default=math.inf)


def _numbers(controller: str, name: str) -> Iterator[int]:
    for folder in cgroups(controller):
        with contextlib.suppress(ValueError):  # No such file, or "max".
            yield int(text_of(folder / name))
