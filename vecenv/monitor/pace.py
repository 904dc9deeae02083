"""Tells from a series of readings which workers have become slow or stuck. It reads no clock."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from vecenv.monitor.readings import Readings, WorkerReading

SLOWER = 3.0
"""How many times its usual time a worker must take to count as slow."""

_PAST_LOOKS = 64
_FADE = 0.999
_GREATEST_RISE = 0.4  # As a logarithm.
_LEAST_STEPS = 8  # Fewer timed steps than this are not a past to compare with.
# Cheap steps run several times slower on the cold caches that a long policy leaves, at no real
# cost. So a worker counts as slow only if it spends this share of the time stepping.
_LEAST_SHARE = 0.25


class Slowdown(NamedTuple):
    envs: np.ndarray
    """The envs that account for it."""
    before: float
    """Their seconds a step, or NaN if they have no past."""
    after: float
    """The same now. For a step that has not ended, its time so far."""
    stuck: bool


@dataclasses.dataclass
class Track:
    """One worker process. Of any one interval or step, only a third of the patience counts, so
    that a pause in the caller, or of the whole machine, is never enough for an alarm."""

    worker: WorkerReading
    stepping: float = 0.0
    """Seconds spent in steps."""
    finished: float = 0.0
    """Those of them in commands that have ended."""
    counted: float = 0.0
    """Those of them that count."""
    slow: float = 0.0
    """Counted seconds of stepping since it became slow."""
    slow_span: float = 0.0
    """Counted seconds on the clock since it became slow."""
    spell: float = 0.0
    """The longest such time that ended by itself. It fades over some minutes."""
    still: float = 0.0
    """Counted seconds for which it has had work and not moved on."""
    past: collections.deque[float] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_PAST_LOOKS)
    )
    """Its mean step time at earlier looks."""
    usual: float = float("inf")


def _usual_of(past: collections.deque[float]) -> float:
    """The upper quartile: slow spells that are common are part of what is usual."""
    return sorted(past)[3 * len(past) // 4]


class Throughput:
    """How long the caller waits for each step.

    A cheap env on a crowded CPU loses its time before a step begins, where no step timer sees it.
    Much else lengthens the waits too, so this is only ever a reason to look for starvation.
    """

    def __init__(self, first: Readings, patience: float) -> None:
        self.slow = 0.0
        """Counted seconds of waiting since the waits became long."""
        self._most = patience / 3
        self._last = self._onset = first.seconds, first.engine_seconds, first.steps
        self._resetting = float(first.reset_seconds.sum())
        self._waits: collections.deque[float] = collections.deque(maxlen=_PAST_LOOKS)
        self._paces: collections.deque[float] = collections.deque(maxlen=_PAST_LOOKS)

    def update(self, now: Readings) -> None:
        seconds, waited = now.seconds - self._last[0], now.engine_seconds - self._last[1]
        if not (steps := now.steps - self._last[2]):
            return
        self._last = now.seconds, now.engine_seconds, now.steps
        earlier, self._resetting = self._resetting, float(now.reset_seconds.sum())
        if self._resetting - earlier > waited / 2:
            return
        matters = len(self._waits) > 2 and waited >= _LEAST_SHARE * seconds
        if matters and waited / steps >= SLOWER * _usual_of(self._waits):
            self.slow += min(waited, self._most)
            return
        self.slow, self._onset = 0.0, self._last
        self._waits.append(waited / steps)
        self._paces.append(seconds / steps)

    def slowdown(self, envs: range, num_envs: int) -> Slowdown:
        after = (self._last[0] - self._onset[0]) / (self._last[2] - self._onset[2])
        before = float(np.median(self._paces))
        return Slowdown(np.array(envs), before * num_envs, after * num_envs, False)

    def accept(self) -> None:
        self.slow = 0.0
        self._waits.clear()
        self._paces.clear()


class Pace:
    """How long each worker's envs take for a step."""

    def __init__(self, first: Readings, patience: float) -> None:
        self.patience = patience
        self.tracks = [Track(worker) for worker in first.workers]
        self.seconds = first.seconds
        self._starts = [worker.env_ids.start for worker in first.workers]
        # On a cluster's node, some rows belong to the envs of other nodes.
        self._sizes = np.diff([0, *self._starts[1:], len(first.timed_steps)])
        self._step_seconds = np.array(first.step_seconds, float)
        self._steps = np.array(first.timed_steps, float)
        self._reset_seconds = np.add.reduceat(first.reset_seconds, self._starts)
        # For each env: its latest step time, which stands until it is timed again; the mean of the
        # logarithms of earlier ones, which an outlier hardly moves; and the number of those.
        self._latest, self._log_usual, self._looks = np.zeros((3, len(self._steps)))

    def update(self, now: Readings) -> None:
        most = self.patience / 3
        interval, self.seconds = min(now.seconds - self.seconds, most), now.seconds
        seconds, steps = now.step_seconds - self._step_seconds, now.timed_steps - self._steps
        # A worker may be between its two stores. What is left out now is counted next time.
        timed = (steps > 0) & (seconds > 0)
        seconds, steps = seconds * timed, steps * timed
        self._step_seconds += seconds
        self._steps += steps
        np.divide(seconds, steps, out=self._latest, where=timed)
        resetting = np.add.reduceat(now.reset_seconds, self._starts)
        resets, self._reset_seconds = (resetting - self._reset_seconds).tolist(), resetting
        fresh, total, latest, known = (
            np.add.reduceat(column, self._starts).tolist()
            for column in (seconds, self._steps, self._latest, np.sign(self._latest))
        )
        for k, worker in enumerate(now.workers):
            track = self.tracks[k]
            if worker.pid != track.worker.pid:
                track = self.tracks[k] = Track(worker)
            before, track.worker = track.worker, worker
            moved = worker.progress is None or worker.progress != before.progress
            track.still = 0.0 if moved or worker is before else track.still + interval
            # Busy time is exact but comes as a command ends; timed steps come one by one.
            track.finished += worker.busy_seconds - before.busy_seconds - resets[k]
            stepping = max(track.finished - track.stepping, fresh[k])
            track.stepping += stepping
            track.counted += min(stepping, most)
            if fresh[k]:
                self._judge(track, latest[k] / known[k], min(stepping, most), total[k])
            track.slow_span = track.slow_span + interval if track.slow else 0.0
            if track.slow_span > self.patience and track.slow < _LEAST_SHARE * track.slow_span:
                self.accept(k)
        ordinary = np.repeat([not track.slow for track in self.tracks], self._sizes)
        self._remember(np.flatnonzero(timed & ordinary))

    def _judge(self, track: Track, pace: float, stepping: float, timed_steps: float) -> None:
        if pace >= SLOWER * track.usual:
            track.slow += stepping
            return
        track.slow, track.spell = 0.0, max(track.slow, _FADE * track.spell)
        track.past.append(pace)
        if len(track.past) > 1 and timed_steps >= _LEAST_STEPS:
            track.usual = _usual_of(track.past)

    def _remember(self, envs: np.ndarray) -> None:
        looks = self._looks[envs]
        # The second look replaces the first, which may hold a warm-up.
        change = np.log(self._latest[envs]) - self._log_usual[envs]
        # After that a rise is damped: it may be the start of a slowdown.
        np.minimum(change, _GREATEST_RISE, out=change, where=looks > 1)
        self._log_usual[envs] += change / looks.clip(1, _PAST_LOOKS)
        self._looks[envs] = looks + 1

    def lasted(self, k: int) -> float:
        """For how long worker `k` has been slow, or overdue. 0 if it is neither."""
        track = self.tracks[k]
        return max(track.slow, track.still if self._is_overdue(track) else 0.0)

    def is_due(self, k: int) -> bool:
        """A worker that has slow spells will have several in a row by chance, and gets longer."""
        track = self.tracks[k]
        if track.still >= self.patience and self._is_overdue(track):
            return True
        return track.slow >= self.patience + 3 * min(track.spell, self.patience)

    def _is_overdue(self, track: Track) -> bool:
        if not track.still or track.worker.operation != "step":
            return False
        # Without a past of its own, an env is held to that of the slowest other one.
        usual = self._usual(self._running(track))
        if np.isnan(usual):
            usual = self._latest.max() or self.patience
        # A slice that steps as a whole takes the time of all its envs at once.
        return bool(track.still >= SLOWER * usual * len(self._running(track)))

    def _running(self, track: Track) -> np.ndarray:
        worker = track.worker
        if worker.env_id is None:
            return np.arange(worker.env_ids.start, worker.env_ids.stop)
        return np.array([worker.env_id])

    def _usual(self, envs: np.ndarray) -> float:
        known = envs[self._looks[envs] > 0]
        return float(np.exp(self._log_usual[known]).mean()) if len(known) else float("nan")

    def slowdown(self, k: int) -> Slowdown:
        track = self.tracks[k]
        if track.still > track.slow:
            envs = self._running(track)
            return Slowdown(envs, self._usual(envs), track.still, True)
        envs = np.arange(track.worker.env_ids.start, track.worker.env_ids.stop)
        usual = np.where(self._looks[envs] > 0, np.exp(self._log_usual[envs]), 0.0)
        added = self._latest[envs] - usual
        envs = envs[(added >= usual) & (added >= added.max() / 10) | (added == added.max())]
        return Slowdown(envs, self._usual(envs), float(self._latest[envs].mean()), False)

    def accept(self, k: int) -> None:
        """Take worker `k`'s present pace for its usual one."""
        track = self.tracks[k]
        track.past.clear()
        track.usual, track.slow, track.slow_span = float("inf"), 0.0, 0.0
        self._looks[track.worker.env_ids.start : track.worker.env_ids.stop] = 0
