"""Warns when a worker's steps become slow, or one of them does not end."""

import collections
import math
import os
import sys
import warnings
from collections.abc import Callable

import numpy as np

from vecenv.monitor.diagnosis import (
    SerialWaits,
    Stall,
    StallWarning,
    contention,
    explain,
    find_cause,
)
from vecenv.monitor.readings import Readings, Spent, WorkerReading, read_spent, rows
from vecenv.system.usage import Usage, read_one

__all__ = ["StallMonitor", "StallWarning", "callers_level"]

SLOWER = 3.0
"""How many times its normal time a step must take to count as slow."""
PATIENCE_SECONDS = 3.0
"""How long steps must stay slow before the warning. The cause is measured over the second half."""

# Cheap steps run several times slower on the cold caches that a long policy leaves, at no real
# cost. So slow steps are reported only if they take this share of the time.
_LEAST_SHARE = 0.25


class Watch:
    """The step times of one process's envs, and for how long they have been slow."""

    def __init__(self, pid: int, env_ids: range, origin: Spent) -> None:
        self.pid, self.env_ids = pid, env_ids
        self.origin = origin
        """What the process had spent when its envs were ready."""
        self.onset: Spent | None = None
        """What the process had spent when it came under suspicion."""
        self.latest = np.zeros(len(env_ids), np.float32)
        """Each env's latest step time, or 0 before its first."""
        self.slow_seconds = 0.0
        """How long the steps have been slow."""
        self.stuck_seconds = 0.0
        """How long the process has had work and made no progress."""
        self._past: collections.deque[tuple[float, np.ndarray]] = collections.deque(maxlen=32)
        """The mean of `latest`, and a copy of it, at the recent checks that found nothing slow."""
        self._timed_at = origin.seconds
        self._quiet_until, self._quiet_seconds = 0.0, 10 * PATIENCE_SECONDS

    def add_steps(self, now: float, seconds: np.ndarray, steps: np.ndarray) -> None:
        """Take in the `steps` that each env has had timed since the last check, and their time."""
        if not (timed := (steps > 0) & (seconds > 0)).any():
            return
        np.divide(seconds, steps, out=self.latest, where=timed)
        mean = float(self.latest.sum() / np.count_nonzero(self.latest))
        past = sorted(earlier for earlier, _ in self._past)
        # The upper quartile is the norm, so that slow steps which are common are part of it.
        if len(past) >= 3 and mean >= SLOWER * past[3 * len(past) // 4]:
            self.slow_seconds += _capped(now - self._timed_at)
        else:
            self.slow_seconds = 0.0
            self._past.append((mean, self.latest.copy()))
        self._timed_at = now

    def normal(self) -> np.ndarray:
        """Each env's median step time before the slowdown, or 0 if there is none."""
        return np.median([times for _, times in self._past] or [0 * self.latest], axis=0)

    def accept(self) -> None:
        """Take the present step times for the normal ones."""
        self._past.clear()
        self.slow_seconds, self.onset = 0.0, None

    def may_report(self, now: float) -> bool:
        """Whether the last report is long enough ago. If so, the next must wait twice as long."""
        if now < self._quiet_until:
            return False
        self._quiet_until, self._quiet_seconds = now + self._quiet_seconds, 2 * self._quiet_seconds
        return True


def _capped(seconds: float) -> float:
    """Limit the weight of one check, so that a pause or a few long steps raise no alarm."""
    return min(seconds, PATIENCE_SECONDS / 6)


class StallMonitor:
    """Applies the rule that `StallWarning` describes. Call `check` a few times a second.

    Args:
        read: Returns the engine's counters.
        node: The name of this machine, if it is one of several.
    """

    def __init__(self, read: Callable[[], Readings], node: str | None = None) -> None:
        self._read, self._node = read, node
        self._last = first = read()
        spent = read_spent(first)
        self.watches = [
            Watch(worker.pid, worker.env_ids, origin)
            for worker, origin in zip(first.workers, spent, strict=True)
        ]
        # A cheap env on a crowded CPU loses its time before a step begins, where no step timer sees
        # it. So the whole loop is watched too, as if it were one more worker with one env.
        self._loop = Watch(os.getpid(), range(1), _spent_by_all(first, spent))
        self._serial_waits = SerialWaits(PATIENCE_SECONDS / 2, on_cluster=node is not None)

    def check(self) -> None:
        """Read the counters, and issue a `StallWarning` if one is due."""
        now = self._read()
        self._update(now)
        stalls = self._find_stalls(now)
        suspicious = any(watch.onset for watch in self.watches)
        stalls = stalls or self._find_starved_loop(now, postpone=suspicious)
        if stalls:
            self._loop.accept()
            self._serial_waits.stop()
        warning = explain(stalls) or (None if suspicious else self._serial_waits.check(now))
        if warning:  # Last, since a filter may turn the warning into an exception.
            if self._node:
                warning.args = (f"On {self._node}: {warning}",)
            warnings.warn(warning, stacklevel=callers_level())

    def _update(self, now: Readings) -> None:
        last, self._last = self._last, now
        seconds, steps = now.step_seconds - last.step_seconds, now.timed_steps - last.timed_steps
        for k, (worker, before) in enumerate(zip(now.workers, last.workers, strict=True)):
            # A replacement's start ends with its first reset.
            if worker.pid != self.watches[k].pid and worker.busy_seconds:
                self.watches[k] = Watch(worker.pid, worker.env_ids, read_spent(now)[k])
            watch, envs = self.watches[k], rows(worker.env_ids)
            watch.add_steps(now.seconds, seconds[envs], steps[envs])
            if worker.progress and worker.progress == before.progress and worker.pid == watch.pid:
                watch.stuck_seconds += _capped(now.seconds - last.seconds)
            else:
                watch.stuck_seconds = 0.0
        loop = np.array([now.seconds - last.seconds]), np.array([now.steps - last.steps])
        self._loop.add_steps(now.seconds, *loop)

    def _find_stalls(self, now: Readings) -> list[Stall]:
        new: list[int] = []
        suspected: list[int] = []
        due: list[int] = []
        for k, watch in enumerate(self.watches):
            lasted = max(watch.slow_seconds, watch.stuck_seconds)
            if lasted < PATIENCE_SECONDS / 2:
                watch.onset = None
            elif watch.onset is None:
                new.append(k)
            else:
                measured = now.seconds - watch.onset.seconds >= PATIENCE_SECONDS / 3
                (due if measured and lasted >= PATIENCE_SECONDS else suspected).append(k)
        if not (new or due):
            return []
        spent = read_spent(now)
        for k in new:
            self.watches[k].onset = spent[k]
        stalls = [self._judge(self.watches[k], now.workers[k], spent[k]) for k in due]
        if any(stalls):  # One event should give one warning.
            stalls += [self._judge(self.watches[k], now.workers[k], spent[k]) for k in suspected]
        return [stall for stall in stalls if stall]

    def _judge(self, watch: Watch, worker: WorkerReading, now: Spent) -> Stall | None:
        """Describe a suspect's stall, or return None if it has none that should be reported."""
        onset = watch.onset or now
        recent, normal = now.since(onset), watch.normal()
        used, seconds, after = recent.usage, recent.seconds, watch.stuck_seconds
        if stuck := watch.stuck_seconds > watch.slow_seconds:
            watch.onset = now
            affected = np.array([worker.env_id in (env, None) for env in watch.env_ids])
            # An env with no past is held to the slowest of the others.
            slowest = max(other.latest.max() for other in self.watches) or PATIENCE_SECONDS
            expected = np.where(normal > 0, normal, slowest)[affected].sum()
            if not (used.stopped or (worker.operation == "step" and after >= SLOWER * expected)):
                return None
            watch.stuck_seconds = -math.inf  # Report this step only once.
            watch.accept()
        else:
            watch.accept()
            seconds = min(recent.stepping_seconds or seconds, seconds)
            if seconds < _LEAST_SHARE * recent.seconds:
                return None
            if watch.pid == os.getpid():  # Between steps, the CPU time was the caller's.
                used = used.since(Usage(recent.seconds - seconds))
            added = watch.latest - normal
            affected = (added >= np.maximum(normal, added.max() / 10)) | (added == added.max())
            after = float(watch.latest[affected].mean())
        if not watch.may_report(now.seconds):
            return None
        before = float(normal[affected].mean())
        cause = find_cause(before, after, onset.since(watch.origin).usage, used, seconds)
        envs = np.array(watch.env_ids)[affected].tolist()
        return Stall(envs, before, after, stuck, cause, used, seconds)

    def _find_starved_loop(self, now: Readings, postpone: bool) -> list[Stall]:
        """Much else slows the whole loop, such as learning, so only starvation is reported.

        `postpone` puts the verdict off while a worker is suspected, whose stall would tell more.
        """
        loop, onset = self._loop, self._loop.onset
        if loop.slow_seconds < PATIENCE_SECONDS / 2 or now.workers[0].pid == loop.pid:
            loop.onset = None
        elif onset is None:
            loop.onset = _spent_by_all(now, read_spent(now))
        elif loop.slow_seconds >= PATIENCE_SECONDS and not postpone:
            envs = [env for worker in now.workers for env in worker.env_ids]
            before, after = (len(envs) * float(each[0]) for each in (loop.normal(), loop.latest))
            recent = _spent_by_all(now, read_spent(now)).since(onset)
            used, waited = recent.usage, recent.busy_seconds
            loop.accept()
            growth = contention(used) / contention(onset.since(loop.origin).usage)
            starved = growth >= 2 and used.queued_seconds >= waited / 4
            if starved and waited >= _LEAST_SHARE * recent.seconds and loop.may_report(now.seconds):
                seconds = recent.seconds * len(now.workers)
                return [Stall(envs, before, after, False, "starved", used, seconds)]
        return []


def _spent_by_all(now: Readings, workers: list[Spent]) -> Spent:
    """The caller and the workers as one process, which is busy while the caller waits."""
    usages = [read_one(os.getpid()), *(spent.usage for spent in workers)]
    total = Usage(sum(u.cpu_seconds for u in usages), sum(u.queued_seconds for u in usages))
    return Spent(now.seconds, now.waited_seconds, usage=total)


def callers_level() -> int:
    """The `stacklevel` of the first frame outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "vecenv":
        frame, level = frame.f_back, level + 1
    return level
