"""The caller's end of the connection to one node."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

import ray

from vecenv.engine.protocol import WorkerInfo
from vecenv.errors import WorkerLost
from vecenv.monitor.stats import Stats
from vecenv.ray.hosts import Host
from vecenv.ray.request import Share
from vecenv.ray.reservation import Reservation

_CLOSE_SECONDS_PER_ENV = 4.0  # An env's time to close, and then to be terminated.
_CLOSE_MARGIN_SECONDS = 5.0


class NodeInfo(NamedTuple):
    """One entry of `envs.nodes`."""

    node_id: str
    """As in `ray.nodes()`."""
    address: str
    env_ids: range
    actor: Any
    pid: int


class NodeLink:
    """Lasts as long as the engine, through any replacements of its actor."""

    def __init__(self, index: int, share: Share) -> None:
        self.index, self.share, self.envs = index, share, share.envs
        self.actor: Any = None
        self.host: Host
        self.cpus: list[int] | None = None
        self.workers: list[WorkerInfo] = []
        self.broken: set[int] = set()
        self.call: tuple[int, bytes] | None = None
        """The ticket and command of the call that it has yet to answer."""
        self.stats: Stats | None = None
        self.owes_stats = False
        self.loss: WorkerLost | None = None
        """What became of its previous actor."""

    def connect(self, actor: Any) -> None:
        self.actor = actor
        self.replies: deque[Any] = deque([actor.survey.remote()])
        self.since = monotonic()
        """When the next reply began to be due."""
        self.found = self.running = self.busy = False
        self.cpus = None
        self._sent = 0

    def send(self, *commands: bytes) -> None:
        """With no command, this only asks for results."""
        if not self.replies:
            self.since = monotonic()
        self.replies.append(self.actor.exchange.remote(self._sent, *commands))
        self._sent += 1

    def kill(self) -> None:
        """The node's guardian then ends the workers, and removes their files."""
        actor, self.actor = self.actor, None
        if actor is not None:
            self.replies.clear()
            ray.kill(actor)


def close_all(
    links: Sequence[NodeLink], reservation: Reservation, timeout: float | None = None
) -> None:
    if not reservation.connected:
        return
    try:
        running = [link for link in links if link.actor is not None and link.running]
        if running:
            longest = _CLOSE_SECONDS_PER_ENV * max(len(link.envs) for link in running)
            seconds = _CLOSE_MARGIN_SECONDS + (longest if timeout is None else timeout)
            with contextlib.suppress(ray.exceptions.RayError):
                closing = [link.actor.close.remote(timeout) for link in running]
                ray.wait(closing, num_returns=len(closing), timeout=seconds)
    finally:
        for link in links:
            link.kill()
        reservation.release()
