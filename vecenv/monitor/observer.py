"""Watches an engine at work: for `stats()`, for stall warnings, and to adapt how it waits."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from vecenv.engine.link import Link
from vecenv.monitor.openmp import OpenMPTruce
from vecenv.monitor.readings import Readings, read_worker
from vecenv.monitor.stalls import Monitor
from vecenv.monitor.stats import Stats, summarise
from vecenv.shm.channel import BUSY_NS, SERVED
from vecenv.shm.waiting import Waiter

_REVIEW_SECONDS = 0.25


class Observer:
    """The dispatcher adds to `waited` and `steps`, and calls `review` after `next_review`."""

    def __init__(
        self, links: list[Link], pid: Callable[[Link], int], waiter: Waiter, local: bool
    ) -> None:
        self.waited, self.steps, self.next_review = 0.0, 0, math.inf
        self._links, self._pid, self._waiter, self._local = links, pid, waiter, local
        self._steps_seen = 0
        paused = weakref.WeakMethod(self._paused)
        self._truce = OpenMPTruce(0 if local else len(links), lambda: (paused() or bool)())
        self._busy, self._served = 0.0, 0

    def start(self, timings: np.ndarray) -> None:
        self._timings = timings
        self._ready_at = monotonic()
        this: Any = weakref.proxy(self)
        self._monitor = Monitor(lambda: this.readings())
        self.next_review = self._ready_at

    def review(self) -> None:
        self.next_review = monotonic() + _REVIEW_SECONDS
        busy = max(link.words[BUSY_NS] for link in self._links) / 1e9
        served = self._links[0].words[SERVED]
        if served > self._served:
            each = max(0, busy - self._busy) / (served - self._served)
            self._waiter.expect(each)
            self._truce.review(each)
        self._busy, self._served = busy, served
        self._monitor.look()

    def _paused(self) -> bool:
        """Whether no step came since it was last asked. If so, the next step gets a review."""
        seen, self._steps_seen = self._steps_seen, self.steps
        if paused := seen == self._steps_seen:
            self.next_review = 0.0
        return paused

    def stats(self) -> Stats:
        return summarise(self.readings(), self._monitor.origins)

    def readings(self) -> Readings:
        workers = [read_worker(link, self._pid(link)) for link in self._links]
        waited = sum(worker.busy_seconds for worker in workers) if self._local else self.waited
        step_seconds, timed_steps, reset_seconds, resets = self._timings.T.copy()
        elapsed = monotonic() - self._ready_at
        return Readings(
            elapsed, waited, step_seconds, timed_steps, reset_seconds, resets, workers, self.steps
        )

    def close(self) -> None:
        self._truce.end()
        self._timings = np.empty((0, 4))  # Lets the shared mapping go.
