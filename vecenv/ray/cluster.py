"""The backend on a Ray cluster: it sends each node its part of a submission."""

import contextlib
import multiprocessing.util
import warnings
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

import numpy as np
import ray
from gymnasium import Space

from vecenv.engine.ledger import Ledger
from vecenv.engine.orders import share_of
from vecenv.engine.protocol import EngineConfig, Submission, WorkerInfo
from vecenv.monitor.stalls import callers_level
from vecenv.monitor.stats import Stats
from vecenv.pickling import Sealed, dumps
from vecenv.ray.link import ASK_STATS, MAX_CALLS, NodeInfo, NodeLink
from vecenv.ray.messages import Order
from vecenv.ray.request import Request
from vecenv.ray.reservation import Reservation
from vecenv.ray.supervisor import POLL_SECONDS, NodeSupervisor, ScriptCopy
from vecenv.shm.buffers import HOME
from vecenv.shm.messages import Call, Report
from vecenv.shm.results import Results
from vecenv.system.clock import running_time
from vecenv.system.signals import deferred_interrupts

_FRESH_SECONDS = 0.003  # So soon after listening, a poll that needs no result skips Ray.
_SILENCE_SECONDS = 5.0  # Of a node that is closing, before it is killed.


class Cluster:
    """A `Backend`. See that class for what each method promises."""

    in_process = False

    def __init__(
        self, request: Request, script: ScriptCopy, config: EngineConfig, ledger: Ledger
    ) -> None:
        self._supervisor = supervisor = NodeSupervisor(request, script, config, ledger)
        self._links, self._all = supervisor.links, ledger.slots.everyone
        self._owners = np.repeat(range(len(self._links)), [len(k.envs) for k in self._links])
        self._copy = config.copy
        self._sent_ticket = 0
        self._ready_at = 0.0
        self._finalizer = multiprocessing.util.Finalize(
            self, _close_all, (self._links, supervisor.reservation), exitpriority=20
        )

    @property
    def workers(self) -> list[WorkerInfo]:
        return [worker for link in self._links for worker in link.workers]

    @property
    def nodes(self) -> list[NodeInfo]:
        return [NodeInfo(*k.host.location, k.envs, k.actor, k.host.pid) for k in self._links]

    @property
    def processes(self) -> list[BaseProcess]:
        """None of the workers is a child of this process."""
        return []

    def build(self) -> list[Report]:
        return self._supervisor.start()

    def attach(self, observation_space: Space, action_space: Space) -> None:
        self._supervisor.attach(observation_space, action_space)
        self._ready_at = monotonic()

    def prepare(self, submission: Submission, actions: Any = None) -> None:
        """Each post is a node, the envs that are to answer, and an order."""
        self._supervisor.require_connection()
        kind, ticket, envs = submission.kind, submission.ticket, submission.envs
        posts: list[tuple[NodeLink, np.ndarray | None, Sealed]] = []
        if kind == "step":
            chosen = self._all if envs is None else envs
            leaves = self._supervisor.actions.checked(actions, len(chosen), envs is not None)
            owners = self._owners[chosen]
            for index in set(owners.tolist()):
                (rows,) = (owners == index).nonzero()
                ids = None if envs is None else envs[rows].tolist()
                order = self._supervisor.actions.order(ticket, ids, leaves, rows)
                posts.append((self._links[index], chosen[rows], order))
        elif kind == "reset":
            for link in self._links:
                own = share_of(submission.content, link.envs)
                if own or envs is None:
                    ids = None if envs is None else list(own)
                    order = dumps(Order(kind, ticket, ids, own))
                    posts.append((link, np.array(ids or link.envs), order))
        else:
            call: Call = submission.content
            for link in self._links:
                if own := share_of(call.calls, link.envs):
                    order = dumps(Order(kind, ticket, None, call._replace(calls=own)))
                    posts.append((link, None, order))
        self._make_room([link for link, _, _ in posts])
        submission.posts = posts

    def _make_room(self, links: Sequence[NodeLink]) -> None:
        while any(len(link.answers) >= MAX_CALLS for link in links):
            self._supervisor.listen(None)

    def send(self, submission: Submission) -> None:
        with deferred_interrupts():
            if submission.ticket == self._sent_ticket:
                return
            self._sent_ticket = submission.ticket
            for link in self._links:
                link.call = None  # One that an exception left unanswered is no longer waited for.
            for link, envs, order in submission.posts:
                link.post(submission, envs, order)

    def wait(self, timeout: float | None, call: Submission | None = None) -> bool:
        def answered() -> bool:
            return not any(link.call if call else link.tickets.any() for link in self._links)

        self._supervisor.require_connection()
        deadline = None if timeout is None else running_time() + timeout
        while not answered():
            left = None if deadline is None else max(deadline - running_time(), 0.0)
            self._supervisor.listen(left)
            if left == 0:
                return answered()
        return True

    def poll(self, missing: int, timeout: float | None) -> None:
        self._supervisor.require_connection()
        if missing:
            self._supervisor.listen(timeout)
        elif monotonic() - self._supervisor.listened > _FRESH_SECONDS:
            self._supervisor.listen(0)

    def read(self, envs: np.ndarray | None) -> Results:
        return self._supervisor.reader.read(envs, HOME, self._copy)

    def stats(self) -> Stats:
        """This takes a round trip to each node."""
        self._supervisor.require_connection()
        seconds, waited = monotonic() - self._ready_at, self._supervisor.waited
        self._make_room(self._links)
        with deferred_interrupts():
            for link in self._links:
                link.owes_stats = True
                if link.running:
                    link.send(ASK_STATS)
        while any(link.owes_stats for link in self._links):
            self._supervisor.listen(None)
        parts = [(link.stats, link.envs) for link in self._links if link.stats]
        step_seconds, reset_seconds, resets = (
            np.concatenate([getattr(stats, name)[envs] for stats, envs in parts])
            for name in ("step_seconds", "reset_seconds", "resets")
        )
        workers = [worker for stats, _ in parts for worker in stats.workers]
        return Stats(seconds, 1 - waited / seconds, step_seconds, reset_seconds, resets, workers)

    def close(self, timeout: float | None = None) -> None:
        if self._finalizer.still_active():
            _close_all(self._links, self._supervisor.reservation, timeout)
            self._finalizer.cancel()
        self._supervisor.release()


def _close_all(
    links: Sequence[NodeLink], reservation: Reservation, timeout: float | None = None
) -> None:
    """A node times its own envs' closing, and is waited for as long as it shows signs of life."""
    if not reservation.connected:
        return
    cut_short = []
    done: list[Any]
    try:
        closing = {k.actor.close.remote(timeout): k.actor for k in links if k.actor and k.running}
        while closing:
            pings = {result: actor.survey.remote() for result, actor in closing.items()}
            done, deadline = [], running_time() + _SILENCE_SECONDS
            while len(done) < len(closing) and running_time() < deadline:
                done, _ = ray.wait([*closing], num_returns=len(closing), timeout=POLL_SECONDS)
            for result in done:
                with contextlib.suppress(ray.exceptions.RayError):
                    cut_short += ray.get(result)
            alive, _ = ray.wait([*pings.values()], num_returns=len(pings), timeout=0)
            closing = {
                r: actor for r, actor in closing.items() if r not in done and pings[r] in alive
            }
    finally:
        for link in links:
            link.kill()
        reservation.release()
    for warning in cut_short:
        warnings.warn(warning, stacklevel=callers_level())
