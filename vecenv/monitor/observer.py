"""Watches an engine at work: for `stats()`, for stall warnings, and to adapt how it waits."""

import math
from collections.abc import Callable
from time import monotonic

import numpy as np

from vecenv.monitor.openmp import PROBE_SECONDS, OpenMPThreads
from vecenv.monitor.readings import Readings, WorkerReading
from vecenv.monitor.stalls import StallMonitor
from vecenv.monitor.stats import Stats, summarise
from vecenv.shm.waiting import Waiter

_REVIEW_SECONDS = 0.25


class Meter:
    """The caller's counters, and access to the workers'.

    The engine adds to `steps`, to `waited` for every wait, and also to `waited_for_calls` if the
    wait was not for a reset or step. It calls `Observer.review` once `next_review` has passed.
    """

    def __init__(self, read_workers: Callable[[], list[WorkerReading]], in_process: bool) -> None:
        self.read_workers, self.in_process = read_workers, in_process
        self.waited = self.waited_for_calls = 0.0
        self.steps, self.next_review = 0, math.inf
        self.timings = np.empty((0, 4))
        self._ready_at = 0.0
        self._steps_seen = 0

    def start(self, timings: np.ndarray) -> None:
        """Begin to count. `timings` is the shared array in which workers time each env."""
        self.timings = timings
        self.waited = self.waited_for_calls = 0.0
        self.next_review = self._ready_at = monotonic()

    def has_paused(self) -> bool:
        """Whether no step has come since the last call. If so, the next step gets a review."""
        seen, self._steps_seen = self._steps_seen, self.steps
        if paused := seen == self._steps_seen:
            self.next_review = 0.0
        return paused

    def read(self) -> Readings:
        workers = self.read_workers()
        waited, for_calls = self.waited, self.waited_for_calls
        if self.in_process:
            waited, for_calls = sum(worker.busy_seconds for worker in workers), 0.0
        step_seconds, timed_steps, reset_seconds, resets = self.timings.T.copy()
        timings = step_seconds, timed_steps, reset_seconds, resets
        elapsed = monotonic() - self._ready_at
        return Readings(elapsed, waited, *timings, workers, self.steps, for_calls)


class Observer:
    """Reviews a started `Meter` a few times a second, and turns its counters into `Stats`."""

    def __init__(self, meter: Meter, waiter: Waiter, node: str | None) -> None:
        self._meter, self._waiter = meter, waiter
        self._monitor = StallMonitor(meter.read, node)
        processes = 0 if meter.in_process else len(meter.read_workers())
        self._openmp = OpenMPThreads(processes, waiter, meter.has_paused)
        self._busy, self._served = 0.0, 0
        self._next_review = 0.0

    def review(self) -> None:
        """Adapt the waiting to the length of recent steps, and warn of any stall."""
        if self._openmp.probing_since:  # This call is only for the probe.
            self._meter.next_review = self._next_review
            self._openmp.end_probe()
            return
        self._meter.next_review = self._next_review = monotonic() + _REVIEW_SECONDS
        workers = self._meter.read_workers()
        busy, served = max(worker.busy_seconds for worker in workers), workers[0].served
        if served > self._served:
            each = max(0, busy - self._busy) / (served - self._served)
            self._waiter.expect(each)
            self._openmp.review(each, self._meter.waited)
            if self._openmp.probing_since:
                self._meter.next_review = self._openmp.probing_since + PROBE_SECONDS
        self._busy, self._served = busy, served
        self._monitor.check()

    def stats(self) -> Stats:
        origins = {watch.pid: watch.origin for watch in self._monitor.watches}
        return summarise(self._meter.read(), origins)

    def close(self) -> None:
        self._openmp.end()
        self._meter.timings = np.empty((0, 4))  # Lets the shared mapping go.
