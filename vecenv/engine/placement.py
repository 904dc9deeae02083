"""Plans which envs, CPUs and GPU each worker gets."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vecenv.shm.failures import Location
from vecenv.simulators import SIMULATORS
from vecenv.system.cpus import Cpu, Topology
from vecenv.system.gpus import index_of_gpu


class Assignment(NamedTuple):
    envs: range
    cpus: tuple[int, ...] | None
    """None leaves the worker unpinned."""


class Site(NamedTuple):
    """The part of a batch that runs on one machine. Only on a cluster is that less than all."""

    envs: range
    first_worker: int = 0
    node: Location | None = None


class Placement(NamedTuple):
    assignments: list[Assignment]
    spin: bool
    """Whether every worker has a CPU to spare for spinning."""


def split(count: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, the longer first."""
    size, extra = divmod(count, parts)
    bounds = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def place(
    topology: Topology,
    num_envs: int,
    num_workers: int | None = None,
    affinity: str | Sequence[int] | None = "auto",
) -> Placement:
    """Share all the CPUs out, one set per worker, so that two jobs never pile onto the same few.

    Each worker gets a physical core before any two share one. Workers are spread over the NUMA
    nodes, and each keeps to one node or to whole nodes. A cgroup quota limits the default count: 3
    workers for 2.5 CPUs. Under a quota, or with more workers than CPUs, none spins, and none is
    pinned except to a list given as `affinity`.
    """
    chosen = affinity is not None and not isinstance(affinity, str)
    if chosen:
        topology = _narrowed(topology, affinity)  # type: ignore[arg-type]
    cpus = sorted(topology.cpus)
    workers = min(num_envs, num_workers or topology.usable_cores)
    crowded = workers > len(cpus)
    throttled = topology.quota < len(cpus)
    sets: Sequence[tuple[int, ...] | None]
    if chosen and crowded:
        sets = [_ids(cpus)] * workers
    elif chosen or (affinity == "auto" and topology.can_pin and not crowded and not throttled):
        sets = [_ids(share) for share in _share(cpus, workers, 0)]
    else:
        sets = [None] * workers
    return Placement(
        list(map(Assignment, split(num_envs, workers), sets)), not (crowded or throttled)
    )


def _narrowed(topology: Topology, affinity: Sequence[int]) -> Topology:
    allowed = [cpu.id for cpu in topology.cpus]
    if not topology.can_pin:
        raise ValueError("This system cannot pin processes to CPUs; pass affinity=None.")
    if forbidden := sorted(set(affinity) - set(allowed)):
        raise ValueError(
            f"affinity names CPU {forbidden[0]}, but this process may only use {sorted(allowed)}."
        )
    return topology._replace(cpus=tuple(cpu for cpu in topology.cpus if cpu.id in affinity))


def _share(cpus: list[Cpu], workers: int, level: int) -> list[list[Cpu]]:
    """Keep NUMA nodes (level 0), then cores (1), whole while there are enough of them."""
    groups = [list(group) for _, group in itertools.groupby(cpus, lambda cpu: cpu[level])]
    cores = [len({cpu.core for cpu in group}) for group in groups]
    # A mask may leave only a sliver of a node. A worker confined to that would hold up the rest.
    if level == 0 and 2 * min(cores) < min(max(cores), sum(cores) // workers):
        return _share(cpus, workers, 1)
    if workers <= len(groups):
        return [[cpu for g in part for cpu in groups[g]] for part in split(len(groups), workers)]
    counts = [1] * len(groups)
    for _ in range(workers - len(groups)):
        open_groups = [g for g, group in enumerate(groups) if counts[g] < len(group)]
        counts[min(open_groups, key=lambda g: (counts[g] + 1) / cores[g])] += 1
    return [
        share
        for group, count in zip(groups, counts, strict=True)
        for share in _share(group, count, level + 1)
    ]


def _ids(cpus: list[Cpu]) -> tuple[int, ...]:
    return tuple(sorted(cpu.id for cpu in cpus))


def with_device(environ: Mapping[str, str], device: int) -> dict[str, str]:
    """The variables of a worker that is to use one GPU, numbered as the parent sees them."""
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    visible = None if listed is None else [n.strip() for n in listed.split(",") if n.strip()]
    if visible is not None and (device >= len(visible) or visible[device] == "-1"):
        raise ValueError(
            f"devices names GPU {device}, but CUDA_VISIBLE_DEVICES is {listed!r}. "
            "GPUs are numbered from 0 within that list."
        )
    name = str(device) if visible is None else visible[device]
    renderers = [each.device_variable for each in SIMULATORS if each.device_variable]
    own = {key: value for key, value in environ.items() if key not in renderers}
    # Renderers take only numbers, which MuJoCo looks up in CUDA's list. So that gets one too.
    if name.startswith("GPU-"):
        if index := index_of_gpu(name):
            name, own["CUDA_DEVICE_ORDER"] = index, "PCI_BUS_ID"
        else:
            warnings.warn(
                f"nvidia-smi gives no number for {name}, so devices= applies only to CUDA, and "
                "envs may render on another GPU. List numbers in CUDA_VISIBLE_DEVICES.",
                RuntimeWarning,
                stacklevel=2,
            )
    return (
        own
        | dict.fromkeys(renderers if name.isdigit() else (), name)
        | {"CUDA_VISIBLE_DEVICES": name}
    )
