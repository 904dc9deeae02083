"""Finds the cause of slow steps in a worker's use of the CPU, and puts it into words."""

import itertools
import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Literal, NamedTuple

from vecenv.monitor.readings import Readings, Spent, read_spent
from vecenv.system import usage
from vecenv.system.cpus import read_topology
from vecenv.system.usage import Usage

Cause = Literal["stopped", "starved", "waiting", "computing"]
_NAMED_RUNS = 8


class StallWarning(RuntimeWarning):
    """Envs are slower than they were, or than they could be.

    It is issued when a worker's steps have taken at least 3 times their normal time for 3 seconds
    and for six steps, or when one step has taken that long and not ended. One event gives one
    warning. The same worker is not reported again for 30 seconds, which double with each report.

    These give no warning: a slow reset or call, a pause in the caller or of the whole machine, and
    a slowdown of a worker that steps for less than a quarter of the time, unless it is starved.

    Only Linux tells "starved" from "waiting". A simulator that is not a child of its env looks
    "waiting" even when it computes.
    """

    env_ids: tuple[int, ...] = ()
    causes: tuple[str, ...] = ()
    """Any of "computing", "waiting", "starved" and "stopped"; or "serialised", for envs that have
    always mostly waited and share a worker."""


class Stall(NamedTuple):
    """The slow envs of one worker."""

    envs: list[int]
    before: float
    """The envs' normal seconds a step, or 0 if that is unknown."""
    after: float
    """The envs' seconds a step now, or the time so far of a step that is stuck."""
    stuck: bool
    cause: Cause
    used: Usage
    """What the worker used during `seconds` of being slow."""
    seconds: float


def find_cause(before: float, after: float, earlier: Usage, used: Usage, seconds: float) -> Cause:
    """Why steps went from `before` to `after` seconds.

    `earlier` is what the worker used while all was well, and `used` is what it used during
    `seconds` of slow steps.
    """
    if used.stopped:
        return "stopped"
    wanted = used.cpu_seconds + used.queued_seconds
    if used.runnable and not wanted:  # A wait for a CPU is counted only when it ends.
        return "starved"
    if wanted < seconds / 2:
        return "waiting"
    # The slowdown is the growth in work times the growth in contention. The larger is the cause,
    # so that a machine which was always crowded does not get the blame. Eightfold always is.
    growth = contention(used) / contention(earlier)
    slowdown = after / before if before else math.inf
    return "starved" if growth >= min(math.sqrt(slowdown), 8) else "computing"


def contention(used: Usage) -> float:
    """The factor by which waiting for a CPU has stretched the CPU time."""
    return 1 + used.queued_seconds / max(used.cpu_seconds, 0.02)  # CPU time comes in ticks.


def explain(stalls: Sequence[Stall]) -> StallWarning | None:
    """One warning for all the stalls, with a paragraph for each kind of them."""
    if not stalls:
        return None
    groups: dict[tuple[Cause, bool], list[Stall]] = {}
    for stall in stalls:
        groups.setdefault((stall.cause, stall.stuck), []).append(stall)
    paragraphs = (f"{_symptom(g)} {_reason(cause, g)}" for (cause, _), g in groups.items())
    warning = StallWarning("\n".join(paragraphs))
    warning.env_ids = tuple(sorted(env for stall in stalls for env in stall.envs))
    warning.causes = tuple(sorted({stall.cause for stall in stalls}))
    return warning


def _symptom(stalls: list[Stall]) -> str:
    envs = [env for stall in stalls for env in stall.envs]
    before, after = median(s.before for s in stalls), median(s.after for s in stalls)
    who, each = name_envs(envs), " each" if len(envs) > 1 else ""
    if stalls[0].stuck:
        past = f", down from {_rate(before)} steps a second{each}" if before else ""
        return f"{who} made no progress for {after:.1f} s{past}."
    past = f" from {_rate(before)}" if before else ""
    return f"{who} slowed{past} to {_rate(after)} steps a second{each}."


def _reason(cause: Cause, stalls: list[Stall]) -> str:
    seconds = max(sum(stall.seconds for stall in stalls), 1e-9)
    cpu = sum(stall.used.cpu_seconds for stall in stalls) / seconds
    share = f"{cpu:.0%} of a CPU, child processes included"
    if cause == "stopped":
        pid = stalls[0].used.stopped
        return f"Cause: stopped, by a signal or a debugger. `kill -CONT {pid}` resumes the process."
    if cause == "computing":
        return f"Cause: computing more ({share}). Profile the env itself, with num_workers=0."
    if cause == "starved":
        quota = read_topology().quota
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


class SerialWaits:
    """Decides once, early in a run, whether envs that share a worker mostly wait in turn.

    The envs must do so in two periods of `seconds` of stepping, so that no single pause decides.
    """

    def __init__(self, seconds: float, on_cluster: bool) -> None:
        self._seconds, self._on_cluster = seconds, on_cluster
        self._periods_left = 2
        self._start: list[Spent] = []

    def stop(self) -> None:
        """Give no advice in this run."""
        self._periods_left = 0

    def check(self, now: Readings) -> StallWarning | None:
        """The advice to use more workers, if it has become due."""
        if not self._periods_left:
            return None
        num_envs = sum(len(worker.env_ids) for worker in now.workers)
        if num_envs == len(now.workers) or any(worker.restarts for worker in now.workers):
            self.stop()
            return None
        if not self._start:  # The first steps are left out, since they may hold a warm-up.
            self._start = read_spent(now) if now.timed_steps.any() else []
            return None
        pairs = zip(now.workers, self._start, strict=True)
        if max(w.busy_seconds - start.busy_seconds for w, start in pairs) < self._seconds:
            return None
        starts, self._start = self._start, read_spent(now)
        period = [end.since(start) for start, end in zip(starts, self._start, strict=True)]
        stepping = sum(spent.stepping_seconds for spent in period)
        if stepping < self._seconds / 2:  # The time went on resets.
            return None
        cpu = sum(spent.usage.cpu_seconds for spent in period) / stepping
        waiting = 1 - cpu - sum(spent.usage.queued_seconds for spent in period) / stepping
        workers = workers_to_overlap(num_envs, read_topology().usable_cores, cpu)
        if waiting < 2 / 3 or workers <= len(now.workers):
            self.stop()
            return None
        self._periods_left -= 1
        if self._periods_left:
            return None
        remedy = "Raise num_workers" if self._on_cluster else f"Pass num_workers={workers}"
        warning = StallWarning(
            f"The envs spend {waiting:.0%} of each step waiting with an idle CPU, and those that "
            f"share a process wait in turn. {remedy} to overlap the waits."
        )
        warning.env_ids = tuple(env for worker in now.workers for env in worker.env_ids)
        warning.causes = ("serialised",)
        return warning


def workers_to_overlap(num_envs: int, cores: int, cpu_share: float) -> int:
    """The fewest workers, evenly loaded, that fill the cores if each uses `cpu_share` of one."""
    envs_each = max(1, int(num_envs * cpu_share / cores))
    return math.ceil(num_envs / envs_each)


def name_envs(envs: Iterable[int]) -> str:
    """Env ids in words, such as "env 3" or "env 1, env 2 and envs 8-15"."""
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
