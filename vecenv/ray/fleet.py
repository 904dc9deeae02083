"""Starts an engine's nodes, takes in their replies, and deals with those that are lost."""

from __future__ import annotations

import copy
import dataclasses
import multiprocessing.util
import warnings
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import numpy as np
import ray
from gymnasium.vector import AutoresetMode

from vecenv.engine.description import ObservationMode, describe
from vecenv.engine.options import Options
from vecenv.engine.ownership import Slots
from vecenv.engine.reports import add_advice
from vecenv.engine.supervisor import logger
from vecenv.errors import VecEnvError, WorkerLost
from vecenv.monitor.stalls import _callers_level
from vecenv.pickling import Sealed, dumps
from vecenv.ray import losses
from vecenv.ray.actor import unpacked
from vecenv.ray.hosts import Surroundings, share_cpus
from vecenv.ray.link import NodeLink, close_all
from vecenv.ray.messages import Legacy, Reply, Start
from vecenv.ray.request import Request
from vecenv.ray.reservation import Reservation, node_resources
from vecenv.ray.store import Store
from vecenv.shm.failures import Failure
from vecenv.shm.messages import Recipe, Report
from vecenv.shm.widths import WORD
from vecenv.system.signals import deferred_interrupts
from vecenv.workers import registry
from vecenv.workers.kinds import kind_of

POLL_SECONDS = 0.5
_LAUNCH_SECONDS = 60.0  # For Ray to start an actor in a bundle that is already reserved.


class Fleet:
    """The part of the engine that faces the nodes."""

    def __init__(
        self, request: Request, env_fns: Sequence[Callable], options: Options, batch_size: int
    ) -> None:
        self.num_envs = len(env_fns)
        request.check(self.num_envs, options)
        self._factories, self._kind = _pickled(env_fns), kind_of(env_fns)
        self._registrations = registry.snapshot()
        self._surroundings = Surroundings.of_this_process()
        size = request.settle(node_resources(), self.num_envs, options)
        shares = request.share_out(*size, self.num_envs, options)
        self._links = [NodeLink(index, share) for index, share in enumerate(shares)]
        self._reservation = Reservation(request, *size)
        self._finalizer = multiprocessing.util.Finalize(
            self, close_all, (self._links, self._reservation), exitpriority=20
        )
        self._options, self._batch_size = options, batch_size
        self.slots = Slots(self.num_envs)
        self.pending: str | None = None
        self._running = False
        self._fatal: Callable[[], BaseException] | None = None
        self._tickets = np.zeros(self.num_envs, WORD)
        """Of the reset or step that each env has yet to answer, or 0."""
        self._reports: list[Report] = []
        self._failures: dict[int, Failure] = {}
        self._returns: dict[int, Sealed | Failure | WorkerLost] = {}
        self._seeds: dict[int, int] = {}
        self._settings: dict[int, dict[str, Sealed]] = {}
        self._waited = self._listened = 0.0

    def _start(self, observation_mode: ObservationMode, mode: AutoresetMode, copy: bool) -> None:
        self._mode, self._all_spaces = mode, observation_mode == "different"
        self._reservation.acquire()
        for link in self._links:
            link.connect(self._reservation.launch(link.index))
        while not all(link.found for link in self._links):
            self._listen(None)
        self._send_start(self._links)
        while not all(link.running for link in self._links):
            self._listen(None)
        self._reports.sort(key=lambda report: min(report.spaces))
        self.description = describe(self._reports, observation_mode)
        self._store = Store(self.description.single_observation_space, self.num_envs, copy)
        self._running, self._waited = True, 0.0

    def _send_start(self, links: list[NodeLink]) -> None:
        taken: dict[str, set[int]] = {}
        for other in self._links:
            if other.cpus:
                taken.setdefault(other.host.machine, set()).update(other.cpus)
        newcomers = [(link.host, len(link.share.workers)) for link in links]
        shares = share_cpus(newcomers, self._options.affinity, taken)
        for link, cpus in zip(links, shares, strict=True):
            link.cpus = cpus
            start = Start(
                link.share._replace(options=dataclasses.replace(link.share.options, affinity=cpus)),
                str(link.host),
                Recipe({env: self._factories[env] for env in link.envs}, self._registrations),
                self._kind,
                self._surroundings,
                self._mode,
                self._all_spaces,
                self._batch_size,
                self._legacy(link) if self._running else None,
            )
            link.send(dumps(start))

    def _legacy(self, link: NodeLink) -> Legacy:
        spaces = self.description.single_observation_space, self.description.single_action_space
        names = {env: name for report in self._reports for env, name in report.names.items()}
        return Legacy(
            Report({0: spaces}, {}, None, names, link.workers[0].kind),
            [worker.restarts for worker in link.workers],
            {env: self._seeds[env] for env in link.envs if env in self._seeds},
            {env: self._settings[env] for env in link.envs if env in self._settings},
            link.broken,
            *self._store.last_good(link.envs),
        )

    def _unanswered(self, link: NodeLink) -> list[bytes]:
        """The commands that a replacement must be given."""
        raise NotImplementedError

    def _check(self) -> None:
        if self._fatal:
            raise self._fatal()
        if not self._reservation.connected:
            raise VecEnvError(
                "These envs ended with ray.shutdown(), or belong to the process that created them "
                "and this is a fork of it."
            )

    def _listen(self, timeout: float | None) -> None:
        """Take in a reply from each node that has one, after waiting a while for the first."""
        # Asked only now, since the next step has usually done the asking by this time.
        if unasked := [link for link in self._links if link.busy and not link.replies]:
            with deferred_interrupts():
                for link in unasked:
                    link.send()
        heads = {link.replies[0]: link for link in self._links if link.replies}
        start, seconds = monotonic(), POLL_SECONDS if timeout is None else timeout
        ready: list[Any] = []
        if heads:
            wanted = 1 if seconds > 0 else len(heads)
            ready, _ = ray.wait([*heads], num_returns=wanted, timeout=min(seconds, POLL_SECONDS))
        self._listened = monotonic()
        self._waited += self._listened - start
        notices: list[str | Warning] = []
        try:
            with deferred_interrupts():
                for reference in ready:
                    self._take(heads.pop(reference), notices)
                for link in heads.values():
                    if start - link.since > POLL_SECONDS:
                        self._watch(link)
        finally:  # Last, since a filter may turn a warning into an exception.
            for notice in notices:
                if isinstance(notice, Warning):
                    warnings.warn(notice, stacklevel=_callers_level())
                else:
                    logger.warning("%s", notice)

    def _take(self, link: NodeLink, notices: list[str | Warning]) -> None:
        try:
            answer = ray.get(link.replies.popleft())
            link.since = monotonic()
            if not link.found:
                link.host, link.found = answer, True
                if self._running:
                    self._send_start([link])
                return
            reply = unpacked(answer)
        except Exception as cause:
            if not losses.is_loss(cause):
                problem = f"The node of {losses.hosted(link)} cannot go on: {cause}"
                self._give_up(lambda: VecEnvError(problem))
            if link.found or not self._running:
                self._bury(link, losses.crash(link, cause, self._operation(link)))
            else:
                self._launch_again(link)
            return
        notices += reply.notices
        self._absorb(link, reply)

    def _absorb(self, link: NodeLink, reply: Reply) -> None:
        if (fatal := reply.fatal) is not None:
            host = link.host
            self._give_up(lambda: losses.relayed(fatal, reply.traceback, host))
        link.busy, link.workers = reply.busy, reply.workers or link.workers
        self._settings.update(reply.settings)
        if (parcel := reply.parcel) is not None:
            self._store.put(parcel, reply.schemas)
            envs, tickets = parcel.envs, parcel.tickets
            self._tickets[envs[self._tickets[envs] == tickets]] = 0
            self.slots.arrive(envs, tickets, link.since)  # type: ignore[arg-type]
        if reply.broken is not None:
            for env in link.broken - reply.broken:
                self._failures.pop(env, None)
            self._failures.update({failure.env: failure for failure in reply.failures})
            link.broken = reply.broken
        if reply.returns and link.call and reply.returns[0] == link.call[0]:
            self._returns.update(reply.returns[1])
            link.call = None
        if reply.stats is not None:
            link.stats, link.owes_stats = reply.stats, False
        if reply.reports is not None:
            self._reports += reply.reports
            link.running = True
            if self._running and (commands := self._unanswered(link)):
                link.send(*commands)

    def _watch(self, link: NodeLink) -> None:
        """Ray reports a dead actor. One that is frozen, or has no room to start, is only silent."""
        if not link.found:
            self._require_launch(link)
            return
        limit = self._options.step_timeout if link.running else self._options.start_timeout
        if limit is None:
            return
        # While it starts, a node builds its envs one after another and sends no heartbeat.
        limit = (limit + losses.SILENCE_SECONDS) * (1 if link.running else len(link.envs) + 2)
        silence = monotonic() - link.since
        if silence > limit and not ray.wait([link.replies[0]], timeout=0)[0]:
            self._bury(link, losses.timeout(link, silence, self._operation(link)))

    def _require_launch(self, link: NodeLink) -> None:
        reservation, waited = self._reservation, monotonic() - link.since
        if waited > reservation.timeout and link.loss and not reservation.is_whole():
            error = link.loss
            add_advice(error, f"It could not be rebuilt. {reservation.shortfall(1)}")
            self._give_up(lambda: copy.copy(error))
        if waited > reservation.timeout + _LAUNCH_SECONDS:
            problem = f"Ray did not start an actor in {waited:.0f} s. Its logs may say why."
            self._give_up(lambda: VecEnvError(problem))

    def _launch_again(self, link: NodeLink) -> None:
        """Until Ray learns of a node's death it sends replacements there, which is no new loss."""
        since = link.since
        link.kill()
        link.connect(self._reservation.launch(link.index))
        link.since = since
        self._require_launch(link)

    def _operation(self, link: NodeLink) -> str:
        raise NotImplementedError

    def _bury(self, link: NodeLink, error: WorkerLost) -> None:
        link.kill()
        allowed = self._options.restarts
        restart = 1 + max((worker.restarts for worker in link.workers), default=0)
        if not self._running or restart > allowed:
            if self._running and self._options.on_failure == "restart":
                add_advice(error, f"Its workers have used up max_restarts={allowed}.")
            elif self._running:
                add_advice(error, 'Pass on_failure="restart" to carry on.')
            self._give_up(lambda: copy.copy(error))
        logger.warning("Rebuilding the node (restart %d of %d): %s", restart, allowed, error)
        link.workers = [worker._replace(restarts=worker.restarts + 1) for worker in link.workers]
        link.loss = error
        link.connect(self._reservation.launch(link.index))

    def _give_up(self, make_error: Callable[[], BaseException]) -> None:
        # A new error each time: a stored one would keep its traceback's frames, and so the front.
        self._fatal, self.pending = make_error, None
        raise make_error()


def _pickled(env_fns: Sequence[Callable]) -> list[bytes]:
    pickled: dict[int, bytes] = {}
    for env, env_fn in enumerate(env_fns):
        try:
            if id(env_fn) not in pickled:
                pickled[id(env_fn)] = dumps(env_fn)
        except Exception as error:
            raise ValueError(
                f"The factory of env {env} cannot be pickled ({error}), so it cannot reach its "
                "node. Create that object inside the factory."
            ) from error
    return [pickled[id(env_fn)] for env_fn in env_fns]
