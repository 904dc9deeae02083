"""Warns, in the parent, when envs slow down, get stuck, or would be faster with more workers."""

import math
import os
import sys
import warnings
from collections.abc import Callable
from time import monotonic, thread_time
from typing import NamedTuple

from vecenv.monitor.diagnosis import Case, explain, find_cause, is_held_back, workers_to_overlap
from vecenv.monitor.pace import SLOWER, Pace, Throughput, Track
from vecenv.monitor.readings import Readings
from vecenv.system.cpus import read_topology
from vecenv.system.usage import Usage, read_one, read_usage

PATIENCE_SECONDS = 3.0
"""How long a trouble must last before it is reported."""

# Looks are skipped when they have used more than this share of the time. They may save a little up
# for the reading of every worker's processes.
_TIME_SHARE = 0.005
_SAVINGS_SECONDS = 0.1
_MOSTLY = 2 / 3
_WITNESSES = 4  # How many workers are watched to see whether the envs mostly wait.


class StallWarning(RuntimeWarning):
    """Envs are slower than they were, or than they could be.

    It is issued when, for 3 seconds, a worker is at least 3 times slower than its own past, or one
    step does not end. A worker that has had short slow spells before gets up to 12 seconds, and a
    step is not overdue until it has taken 3 times its usual time. One event gives one warning. The
    same worker is not reported again for 30 seconds, and that time doubles with each report.

    These give no warning: a slow reset or call, a pause in the caller or of the whole machine, and
    a slowdown of a worker that steps for less than a quarter of the time, unless it is starved.

    Only Linux tells "starved" from "waiting". A simulator that is not a child of its env looks
    "waiting" even when it computes.
    """

    env_ids: tuple[int, ...] = ()
    causes: tuple[str, ...] = ()
    """Any of "computing", "waiting", "starved" and "stopped"; or "serialised", for envs that have
    always mostly waited and share a worker."""


class Mark(NamedTuple):
    """One worker's counters at some moment."""

    seconds: float
    busy_seconds: float
    stepping: float
    counted: float
    usage: Usage


class StallMonitor:
    """`node` names the machine, where it is one of several."""

    def __init__(self, read: Callable[[], Readings], node: str | None = None) -> None:
        self._read, self._node = read, node
        first = read()
        self._pace = Pace(first, PATIENCE_SECONDS)
        self._throughput = Throughput(first, PATIENCE_SECONDS)
        self._num_envs = sum(len(worker.env_ids) for worker in first.workers)
        self.origins = self._mark(self._pace.tracks)
        """By pid, where each worker stood when its envs were ready."""
        self._onsets: dict[int, Mark] = {}
        """The same for when it was first suspected."""
        self._long_waits: dict[int, Mark] = {}
        """The same for when the caller's waits became long."""
        self._caller_origin = self._caller_onset = read_one(os.getpid())
        self._quiet: dict[int, tuple[float, float]] = {}
        """By worker, since when and for how long it must be well before it is reported again."""
        self._warned_of_start = False
        self._witnesses: dict[int, Mark] | None = {}
        self._credit, self._credited = _SAVINGS_SECONDS, monotonic()

    def look(self) -> None:
        now = monotonic()
        self._credit = min(self._credit + (now - self._credited) * _TIME_SHARE, _SAVINGS_SECONDS)
        self._credited = now
        if self._credit < 0:
            return
        began = thread_time()
        readings = self._read()
        self._pace.update(readings)
        self._throughput.update(readings)
        self._note_replacements()
        cases = self._find_stalls() or self._find_starvation()
        warning = self._report(cases) if cases else self._find_serialised_waits()
        warning = warning or self._find_blocked_start()
        self._credit -= thread_time() - began
        if warning:  # Last, since a filter may turn it into an exception.
            if self._node:
                warning.args = (f"On {self._node}: {warning}",)
            warnings.warn(warning, stacklevel=callers_level())

    def _mark(self, tracks: list[Track]) -> dict[int, Mark]:
        usage, seconds = read_usage([track.worker.pid for track in tracks]), self._pace.seconds
        return {
            pid: Mark(seconds, track.worker.busy_seconds, track.stepping, track.counted, used)
            for track, (pid, used) in zip(tracks, usage.items(), strict=True)
        }

    def _note_replacements(self) -> None:
        tracks = self._pace.tracks
        new = [t for t in tracks if t.worker.pid not in self.origins and t.worker.busy_seconds]
        self.origins.update(self._mark(new))

    def _find_stalls(self) -> dict[int, Case]:
        pace = self._pace
        lasted = {}
        for k, track in enumerate(pace.tracks):
            # A long reset or call is no stall, unless the worker turns out to be stopped.
            if (seconds := max(pace.lasted(k), track.still)) < pace.patience / 6:
                self._onsets.pop(track.worker.pid, None)
            elif not self._is_quiet(k):
                lasted[k] = seconds
        stalled = [k for k in lasted if pace.lasted(k)]
        new = [pace.tracks[k] for k in stalled if pace.tracks[k].worker.pid not in self._onsets]
        # The cause is read from how the counters move, so a warning comes a look later at least.
        watched = [k for k in stalled if pace.tracks[k].worker.pid in self._onsets]
        self._onsets.update(self._mark(new))
        due = any(map(pace.is_due, watched))
        silent = [k for k in lasted if k not in stalled and lasted[k] >= pace.patience]
        # Those that are not quite due are included: one event should give one warning.
        suspects = (watched if due else []) + silent
        marks = self._mark([pace.tracks[k] for k in suspects])
        cases = {k: self._case(k, marks[pace.tracks[k].worker.pid]) for k in suspects}
        return {k: case for k, case in cases.items() if k not in silent or case.used.stopped}

    def _find_starvation(self) -> dict[int, Case]:
        pace, throughput, onsets = self._pace, self._throughput, self._long_waits
        if throughput.slow <= pace.patience / 3:  # That may be one long reset.
            self._long_waits = {}
        elif not onsets:
            self._long_waits, self._caller_onset = self._mark(pace.tracks), read_one(os.getpid())
        # Slow steps, if those are what it is, tell more, and get a while to be confirmed.
        if not onsets or throughput.slow < pace.patience * (2 if self._onsets else 1):
            return {}
        cases, marks = {}, self._mark(pace.tracks)
        onset = self._caller_onset
        caller = onset.since(self._caller_origin), read_one(os.getpid()).since(onset)
        for k, track in enumerate(pace.tracks):
            now = marks[track.worker.pid]
            earlier, used, elapsed = self._compare(track, onsets.get(track.worker.pid, now), now)
            slowdown = throughput.slowdown(track.worker.env_ids, self._num_envs)
            costly = elapsed and slowdown.after >= SLOWER * slowdown.before
            # It may be the caller that gets no CPU when the results are ready.
            held = is_held_back(earlier, used, elapsed) or is_held_back(*caller, elapsed)
            if costly and held and not self._is_quiet(k):
                cases[k] = Case(slowdown, "starved", used, elapsed)
        throughput.accept()
        return cases

    def _report(self, cases: dict[int, Case]) -> StallWarning:
        pace = self._pace
        self._throughput.accept()
        for k in cases:
            pace.accept(k)
            _, quiet = self._quiet.get(k, (0.0, 5 * pace.patience))
            self._quiet[k] = pace.seconds, 2 * quiet
        self._witnesses = None
        warning = StallWarning(explain(list(cases.values()), read_topology().quota))
        envs = (env for case in cases.values() for env in case.slowdown.envs.tolist())
        warning.env_ids = tuple(sorted(envs))
        warning.causes = tuple(sorted({case.cause for case in cases.values()}))
        return warning

    def _is_quiet(self, k: int) -> bool:
        since, quiet = self._quiet.get(k, (-math.inf, 0.0))
        if self._pace.seconds - since >= quiet:
            return False
        if self._pace.tracks[k].still >= self._pace.patience:
            self._quiet[k] = self._pace.seconds, quiet
        return True

    def _case(self, k: int, now: Mark) -> Case:
        track, slowdown = self._pace.tracks[k], self._pace.slowdown(k)
        onset = self._onsets.get(track.worker.pid, now)
        earlier, used, elapsed = self._compare(track, onset, now)
        seconds = elapsed if slowdown.stuck else min(now.stepping - onset.stepping, elapsed)
        if track.worker.pid == os.getpid():  # Between steps, the CPU time was the caller's own.
            used = used.since(Usage(elapsed - seconds))
        return Case(slowdown, find_cause(slowdown, earlier, used, seconds), used, seconds)

    def _compare(self, track: Track, onset: Mark, now: Mark) -> tuple[Usage, Usage, float]:
        """What a worker used before the onset and since, and how long ago that was."""
        earlier = onset.usage.since(self.origins.get(track.worker.pid, onset).usage)
        return earlier, now.usage.since(onset.usage), now.seconds - onset.seconds

    def _find_blocked_start(self) -> StallWarning | None:
        """A first reset that idles may be waiting for the envs that are queued behind it."""
        for track in () if self._warned_of_start else self._pace.tracks:
            pid, envs, _, busy_seconds, operation, env, *_ = track.worker
            if track.still < self._pace.patience or operation != "reset" or busy_seconds:
                continue
            if env is None or env == envs[-1] or pid not in self.origins:
                continue
            used = read_usage([pid])[pid].since(self.origins[pid].usage)
            if used.cpu_seconds + used.queued_seconds < track.still / 10:
                self._warned_of_start = True
                remedy = "raise num_workers" if self._node else f"pass num_workers={self._num_envs}"
                warning = StallWarning(
                    f"env {env} has waited {track.still:.0f} s in its first reset with an idle "
                    f"CPU, and env {env + 1} is queued behind it in the same process. If the envs "
                    f"wait for each other, {remedy} to give each its own."
                )
                warning.env_ids, warning.causes = tuple(envs), ("serialised",)
                return warning
        return None

    def _find_serialised_waits(self) -> StallWarning | None:
        """Decide once, from the first few seconds of ordinary steps."""
        pace, marks = self._pace, self._witnesses
        if marks is None:
            return None
        tracks = [track for track in pace.tracks if len(track.worker.env_ids) > 1]
        tracks = tracks[:: math.ceil(len(tracks) / _WITNESSES) or 1]
        if not tracks or any(track.slow >= pace.patience / 6 for track in tracks):
            self._witnesses = {} if tracks else None
            return None
        if any(track.worker.pid not in marks for track in tracks):
            if all(track.past for track in tracks):
                self._witnesses = self._mark(tracks)
            return None
        counted = [track.counted - marks[track.worker.pid].counted for track in tracks]
        if max(counted) < pace.patience:
            return None
        self._witnesses = None
        now = self._mark(tracks)
        used = [now[pid].usage.since(mark.usage) for pid, mark in marks.items()]
        cpu = sum(each.cpu_seconds for each in used) / sum(counted)
        waiting = 1 - cpu - sum(each.queued_seconds for each in used) / sum(counted)
        workers = workers_to_overlap(self._num_envs, read_topology().usable_cores, cpu)
        if waiting < _MOSTLY or workers <= len(pace.tracks):
            return None
        remedy = "Raise num_workers" if self._node else f"Pass num_workers={workers}"
        warning = StallWarning(
            f"The envs spend {waiting:.0%} of each step waiting with an idle CPU, and those that "
            f"share a process wait in turn. {remedy} to overlap the waits."
        )
        warning.env_ids = tuple(env for track in pace.tracks for env in track.worker.env_ids)
        warning.causes = ("serialised",)
        return warning


def callers_level() -> int:
    """The `stacklevel` of the first frame outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "vecenv":
        frame, level = frame.f_back, level + 1
    return level
