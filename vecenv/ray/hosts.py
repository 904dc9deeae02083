"""The machines under the nodes: what they have, and what their workers get from the caller."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vecenv.engine.placement import place
from vecenv.engine.sweep import MARKER_PREFIX
from vecenv.shm.failures import Location
from vecenv.simulators import SIMULATORS
from vecenv.system.cpus import Topology

# These describe a machine, so a node keeps its own.
_OWN_VARIABLES = frozenset(
    {"PATH", "HOME", "USER", "LOGNAME", "HOSTNAME", "PWD", "TMPDIR", "DISPLAY", "XAUTHORITY"}
    | {"PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV"}
    | {simulator.device_variable for simulator in SIMULATORS}
)
_OWN_PREFIXES = ("RAY_", "LD_", "CONDA_", "XDG_", "SSH_", "SLURM_", "KUBERNETES_", MARKER_PREFIX)


class Host(NamedTuple):
    """Where an actor has landed."""

    location: Location
    pid: int
    machine: str
    """The same for nodes that share CPUs, even from different containers."""
    topology: Topology


class Surroundings(NamedTuple):
    environ: dict[str, str]
    cwd: str
    sys_path: list[str]

    @classmethod
    def of_this_process(cls) -> "Surroundings":
        environ = {
            name: value
            for name, value in os.environ.items()
            if name not in _OWN_VARIABLES
            and not name.startswith(_OWN_PREFIXES)
            and not name.endswith("_VISIBLE_DEVICES")
        }
        return cls(environ, os.getcwd(), [os.path.abspath(folder) for folder in sys.path])

    def adopt(self) -> None:
        """Take over as much as this machine has. Workers then inherit it."""
        os.environ.update(self.environ)
        with contextlib.suppress(OSError):
            os.chdir(self.cwd)
        sys.path[:] = dict.fromkeys([*filter(os.path.exists, self.sys_path), *sys.path])


def share_cpus(
    newcomers: Sequence[tuple[Host, int]],
    affinity: str | Sequence[int] | None,
    taken: Mapping[str, set[int]],
) -> list[list[int] | None]:
    """The CPUs of each actor, given its number of workers and what is pinned on each machine.

    With "auto", actors that cannot have a CPU to themselves for each worker are left unpinned.
    """
    shares: list[list[int] | None] = [None] * len(newcomers)
    if affinity is None:
        return shares
    taken = {machine: set(cpus) for machine, cpus in taken.items()}
    groups: dict[tuple[str, Topology], list[int]] = {}
    for k, (host, _) in enumerate(newcomers):
        groups.setdefault((host.machine, host.topology), []).append(k)
    for (machine, topology), members in groups.items():
        used = taken.setdefault(machine, set())
        counts = [newcomers[k][1] for k in members]
        for k, cpus in zip(members, _divide(topology, counts, affinity, used), strict=True):
            shares[k] = cpus or None
            used.update(cpus)
    return shares


def _divide(
    topology: Topology, counts: list[int], affinity: str | Sequence[int], used: set[int]
) -> list[list[int]]:
    if isinstance(affinity, str):
        topology = topology._replace(cpus=tuple(c for c in topology.cpus if c.id not in used))
    else:
        affinity = sorted(set(affinity) - used or set(affinity))
        if sum(counts) > len(affinity):  # Workers have to share CPUs, but actors may not have to.
            counts = [1] * len(counts)
    assignments = iter(place(topology, sum(counts), sum(counts), affinity).assignments)
    return [sorted({cpu for _ in range(n) for cpu in next(assignments).cpus or ()}) for n in counts]
