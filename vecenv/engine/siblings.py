"""Finds an env that may be waiting, as it is built or first reset, for one queued behind it.

The players of one match do that: each waits until all have joined.
"""

import warnings
from collections.abc import Sequence

from vecenv.engine.link import Link
from vecenv.engine.reports import name_moment
from vecenv.monitor.stalls import StallWarning, callers_level
from vecenv.shm import channel as ch
from vecenv.system.clock import running_time
from vecenv.system.usage import Usage, read_usage

_SETTLING_SECONDS = 1.0  # Most envs are done by then, and their usage is never read.
_PATIENCE_SECONDS = 4.0
_IDLE_SHARE = 0.2  # Of one CPU. A loop that polls uses a little.


class WaitsForSiblings:
    """Detects such a wait, and reports it at most once. Call `find` often."""

    def __init__(self) -> None:
        self._notes: list[int] = []
        self._since = 0.0
        self._usage: dict[int, Usage] | None = None
        self._over = False

    def find(self, links: Sequence[Link]) -> str | None:
        """A description of the wait, once no worker has moved on or used a CPU for some seconds."""
        if self._over:
            return None
        notes, now = [link.words[ch.ACTIVITY] for link in links], running_time()
        if notes != self._notes:
            self._notes, self._since, self._usage = notes, now, None
        activities = list(map(ch.read_activity, notes))
        self._over = any(operation == ch.STEP for operation, _ in activities)
        queued = (
            (operation, env)
            for link, (operation, env) in zip(links, activities, strict=True)
            if operation in (ch.BUILD, ch.RESET) and env in link.envs[:-1]
        )
        waited = now - self._since
        if not (first := next(queued, None)) or waited < _SETTLING_SECONDS:
            return None
        if self._usage is not None and waited < _SETTLING_SECONDS + _PATIENCE_SECONDS:
            return None
        before, self._usage = self._usage, read_usage([link.pid for link in links])
        if before is None:
            return None
        used = (usage.since(before[pid]) for pid, usage in self._usage.items() if pid in before)
        if any(u.cpu_seconds + u.queued_seconds > _IDLE_SHARE * _PATIENCE_SECONDS for u in used):
            self._since, self._usage = now, None
            return None
        self._over = True
        operation, env = first
        moment = name_moment(ch.OPERATION_NAMES[operation])
        return f"env {env} has waited {waited:.0f} s {moment}, with other envs queued behind it"


def warn_of_wait(wait: str) -> None:
    """Warn of a wait that `find` described, where the envs cannot be given a process each."""
    message = f"{wait}. If it waits for those, pass num_workers equal to the number of envs."
    warnings.warn(StallWarning(message), stacklevel=callers_level())
