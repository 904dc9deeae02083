"""What this process may use: its CPUs, how they are grouped, and its cgroup's quota."""

import contextlib
import ctypes
import math
import os
import platform
import socket
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vecenv.system.files import text_of
from vecenv.system.scheduling import CAN_PIN

BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
"""With any of these, an OpenMP runtime pins the thread that loads it."""


class Cpu(NamedTuple):
    """One logical CPU: its NUMA node, its core, and the system's number for it."""

    node: int
    core: int
    """A number that SMT siblings have in common."""
    id: int


class Topology(NamedTuple):
    """The CPUs that this process may use."""

    cpus: tuple[Cpu, ...]
    quota: float = math.inf
    """The cgroup's limit on CPU time, in CPUs."""
    can_pin: bool = True

    @property
    def usable_cores(self) -> int:
        """How many CPUs this process can keep busy."""
        return math.ceil(min(len(self.cpus), self.quota))


def allowed_cpus() -> list[int]:
    """The CPUs that this process may run on, or could until OpenMP pinned it."""
    if not CAN_PIN:
        return list(range(os.cpu_count() or 1))
    places = _openmp_places() if any(name in os.environ for name in BINDING_VARIABLES) else []
    current = set(_affinity())
    return sorted(current.union(*places) if current in places else current)


def _affinity() -> Iterable[int]:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().cpu_affinity()
    return os.sched_getaffinity(0)


def _openmp_places() -> list[set[int]]:
    """The sets of CPUs among which the loaded runtimes share their threads out."""
    import threadpoolctl

    places = []
    for found in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        with contextlib.suppress(AttributeError):  # From before OpenMP 4.5.
            runtime = found.dynlib
            for place in range(runtime.omp_get_num_places()):
                cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, cpus)
                places.append(set(cpus))
    return places


def machine_id() -> str:
    """An id that is equal for processes on one machine, even in different containers."""
    return text_of("/proc/sys/kernel/random/boot_id") or socket.gethostname()


def processor_name() -> str:
    """The model of the processor, for benchmark reports."""
    names = (line for line in text_of("/proc/cpuinfo").splitlines() if "model name" in line)
    return next(names, "").partition(":")[2].strip() or platform.processor()


def read_topology(root: Path = Path("/")) -> Topology:
    """Read the usable CPUs and the quota from the /sys and /proc under `root`."""
    cpus = tuple(_read_cpu(root, cpu) for cpu in allowed_cpus())
    return Topology(cpus, min(_quotas(root), default=math.inf), CAN_PIN)


def _read_cpu(root: Path, cpu: int) -> Cpu:
    folder = root / f"sys/devices/system/cpu/cpu{cpu}"
    node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
    siblings = text_of(folder / "topology/thread_siblings_list").replace("-", ",")
    return Cpu(node, int(siblings.split(",")[0] or cpu), cpu)


def _quotas(root: Path) -> Iterator[float]:
    for folder in cgroups("cpu", root):
        first_version = [text_of(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        with contextlib.suppress(ValueError):  # No such file, or "max".
            quota, period = map(int, text_of(folder / "cpu.max").split() or first_version)
            if quota > 0:
                yield quota / period


def cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders of this process's cgroup and of each above it, in cgroup v1 or v2."""
    mounts = root / "sys/fs/cgroup"
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # "cpu" is usually, but not always, there as a link to "cpu,cpuacct".
        is_linked = controllers and (mounts / controller).is_dir()
        mount = mounts / (controller if is_linked else controllers)
        # A container may see its current group as the root of the mount, which comes last.
        group = PurePosixPath(path.lstrip("/"))
        yield from (mount / level for level in (group, *group.parents))
