"""Finds the cause of a slowdown in a worker's use of the CPU, and puts it into words."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from vecenv.monitor.pace import Slowdown
from vecenv.system import usage
from vecenv.system.usage import Usage

Cause = Literal["stopped", "starved", "waiting", "computing"]
_NAMED_RUNS = 8
_STARVED_FOR_SURE = 8.0


class Case(NamedTuple):
    """One slow worker."""

    slowdown: Slowdown
    cause: Cause
    used: Usage
    """What it has used during `seconds` of being slow."""
    seconds: float


def find_cause(slowdown: Slowdown, earlier: Usage, used: Usage, seconds: float) -> Cause:
    """`earlier` is what the worker used while all was well."""
    if used.stopped:
        return "stopped"
    wanted = used.cpu_seconds + used.queued_seconds
    if used.runnable and not wanted:  # A wait for a CPU is counted only when it ends.
        return "starved"
    if wanted < seconds / 2:
        return "waiting"
    # The slowdown is the growth in work times the growth in contention. The larger is the cause,
    # so that a machine which was always crowded does not get the blame.
    growth = _contention(used) / _contention(earlier)
    factor = slowdown.after / slowdown.before if slowdown.before > 0 else math.inf
    return "starved" if growth >= min(math.sqrt(factor), _STARVED_FOR_SURE) else "computing"


def is_held_back(earlier: Usage, used: Usage, seconds: float) -> bool:
    """Whether a process now spends much of all its time, in steps or not, in line for a CPU."""
    return used.queued_seconds >= seconds / 5 and _contention(used) >= 1.5 * _contention(earlier)


def _contention(used: Usage) -> float:
    return 1 + used.queued_seconds / max(used.cpu_seconds, 0.02)  # CPU time comes in ticks.


def explain(cases: Sequence[Case], quota: float) -> str:
    """One paragraph for each kind of case, so that many workers with one trouble get just one."""
    groups: dict[tuple[Cause, bool], list[Case]] = {}
    for case in cases:
        groups.setdefault((case.cause, case.slowdown.stuck), []).append(case)
    return "\n".join(
        f"{_symptom([case.slowdown for case in group])} {_reason(cause, group, quota)}"
        for (cause, _), group in groups.items()
    )


def _symptom(slowdowns: list[Slowdown]) -> str:
    envs = [env for slowdown in slowdowns for env in slowdown.envs.tolist()]
    before = float(np.median([slowdown.before for slowdown in slowdowns]))
    after = float(np.median([slowdown.after for slowdown in slowdowns]))
    who, each = name_envs(envs), " each" if len(envs) > 1 else ""
    if slowdowns[0].stuck:
        past = f", down from {_rate(before)} steps a second{each}" if before > 0 else ""
        return f"{who} made no progress for {after:.1f} s{past}."
    past = f" from {_rate(before)}" if before > 0 else ""
    return f"{who} slowed{past} to {_rate(after)} steps a second{each}."


def _reason(cause: Cause, cases: list[Case], quota: float) -> str:
    seconds = max(sum(case.seconds for case in cases), 1e-9)
    cpu = sum(case.used.cpu_seconds for case in cases) / seconds
    share = f"{cpu:.0%} of a CPU, child processes included"
    if cause == "stopped":
        pid = cases[0].used.stopped
        return f"Cause: stopped, by a signal or a debugger. `kill -CONT {pid}` resumes the process."
    if cause == "computing":
        return f"Cause: computing more ({share}). Profile the env itself, with num_workers=0."
    if cause == "starved":
        limit = f", or by the quota of {quota:g} CPUs" if math.isfinite(quota) else ""
        return (
            f"Cause: starved by other processes{limit} (ready to run, but given only {share}). "
            "Look in `top` for what else runs, or give each job its own CPUs with affinity=."
        )
    doubt = "" if usage.COUNTS_QUEUEING else " On this system, a lack of free CPUs looks the same."
    return (
        f"Cause: waiting with an idle CPU ({share}). Look for an external simulator that is slow, "
        f"or one that the OS or the display throttles. Envs that wait for each other need "
        f"num_workers equal to their number.{doubt}"
    )


def workers_to_overlap(num_envs: int, cores: int, cpu_share: float) -> int:
    """The fewest workers, evenly loaded, that fill the cores if each uses this share of one."""
    envs_each = max(1, int(num_envs * cpu_share / cores))
    return math.ceil(num_envs / envs_each)


def name_envs(envs: Iterable[int]) -> str:
    """Such as "env 3", or "env 1, env 2 and envs 8-15"."""
    names: list[str] = []
    hidden = 0
    for _, pairs in itertools.groupby(enumerate(sorted(envs)), lambda pair: pair[1] - pair[0]):
        run = [env for _, env in pairs]
        if len(names) >= _NAMED_RUNS:
            hidden += len(run)
        else:
            names += [f"envs {run[0]}-{run[-1]}"] if len(run) > 4 else [f"env {e}" for e in run]
    names += [f"{hidden} more"] if hidden else []
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _rate(seconds: float) -> str:
    return f"{1 / seconds:,.0f}" if seconds < 0.1 else f"{1 / seconds:.2g}"
