"""Starts a cluster's nodes, takes in their answers, and replaces those that are lost."""

import copy
import dataclasses
import functools
import warnings
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import ray
from gymnasium import Space

from vecenv.engine.ledger import Ledger
from vecenv.engine.orders import share_of
from vecenv.engine.placement import Site
from vecenv.engine.protocol import EngineConfig
from vecenv.engine.remedies import logger
from vecenv.engine.reports import add_advice, name_range
from vecenv.engine.restarting import RestartPolicy
from vecenv.errors import VecEnvError, WorkerLost
from vecenv.monitor.stalls import callers_level
from vecenv.pickling import Sealed, dumps
from vecenv.ray import losses
from vecenv.ray.actions import Actions
from vecenv.ray.actor import unpacked
from vecenv.ray.hosts import Surroundings, share_cpus
from vecenv.ray.link import ASK_STATS, NodeLink
from vecenv.ray.messages import Answer, NodeAttach, Start
from vecenv.ray.request import Request
from vecenv.ray.reservation import Reservation, node_resources
from vecenv.shm.buffers import Buffers, Plan
from vecenv.shm.messages import Recipe, Report
from vecenv.shm.results import ResultReader
from vecenv.shm.segment import Segment
from vecenv.shm.transfer import pack_last_good, unpack_results
from vecenv.system.clock import running_time
from vecenv.system.signals import deferred_interrupts

POLL_SECONDS = 0.09  # Short enough for `running_time` to count all of it.
_QUIET_SECONDS = 0.5  # A node that has owed an answer for this long is watched.
_LAUNCH_SECONDS = 60.0  # For Ray to start an actor in a bundle that is already reserved.


class ScriptCopy(NamedTuple):
    """All that nodes get of the script, as it was when the envs were built."""

    recipe: Recipe
    surroundings: Surroundings


class NodeSupervisor:
    """`reader` and `actions` exist from `attach` on."""

    reader: ResultReader
    actions: Actions

    def __init__(
        self, request: Request, script: ScriptCopy, config: EngineConfig, ledger: Ledger
    ) -> None:
        self._config, self._options, self._ledger = config, config.options, ledger
        self._recipe, self._surroundings = script
        num_envs = len(script.recipe.factories)
        size = request.settle(node_resources(), num_envs, config.options)
        shares = request.share_out(*size, num_envs, config.options)
        self.links = [NodeLink(index, share) for index, share in enumerate(shares)]
        self._policy = RestartPolicy(len(shares), config.options, ledger)
        self.reservation = Reservation(request, *size)
        self.waited = self.listened = 0.0
        """The seconds spent waiting for answers, and the time of the latest wait."""
        self._running = False
        self._reports: list[Report] = []

    def start(self) -> list[Report]:
        self.reservation.acquire()
        for link in self.links:
            link.connect(self.reservation.launch(link.index))
        while not all(link.found for link in self.links):
            self.listen(None)
        self._send_start(self.links)
        while not all(link.running for link in self.links):
            self.listen(None)
        return sorted(self._reports, key=lambda report: min(report.spaces))

    def attach(self, observation_space: Space, action_space: Space) -> None:
        """The caller keeps the same arrays as a node, in private memory, and reads them alike."""
        self._spaces, self.actions = (observation_space, action_space), Actions(action_space)
        mode, backup = self._config.autoreset_mode, self._options.restart_limit > 0
        buffers = Buffers(Plan(len(self._recipe.factories), 0, *self._spaces, mode, backup))
        buffers.attach(
            Segment(None, buffers.layout.size), Segment(None, buffers.sparse_layout.size)
        )
        self.reader = ResultReader(buffers, self._ledger.unpickle_part)
        for link in self.links:
            link.send(dumps(NodeAttach(*self._spaces, None)))
        while any(link.answers for link in self.links):
            self.listen(None)
        self._running, self.waited = True, 0.0

    def release(self) -> None:
        vars(self).pop("reader", None)

    def _send_start(self, links: list[NodeLink]) -> None:
        taken: dict[str, set[int]] = {}
        for other in self.links:
            if other.cpus:
                taken.setdefault(other.host.machine, set()).update(other.cpus)
        newcomers = [(link.host, len(link.share.workers)) for link in links]
        shares = share_cpus(newcomers, self._options.affinity, taken)
        for link, cpus in zip(links, shares, strict=True):
            link.cpus = cpus
            options = dataclasses.replace(link.share.options, affinity=cpus)
            names = {env: name for report in self._reports for env, name in report.names.items()}
            start = Start(
                len(self._recipe.factories),
                Site(link.envs, link.share.workers.start, link.host.location),
                self._config._replace(options=options),
                self._recipe._replace(factories=share_of(self._recipe.factories, link.envs)),
                self._surroundings,
                [worker.restarts for worker in link.workers],
                share_of(names, link.envs),
                share_of(self._ledger.seeds, link.envs),
                share_of(self._ledger.settings, link.envs),
            )
            orders = [dumps(start)]
            if self._running:
                orders.append(
                    dumps(NodeAttach(*self._spaces, pack_last_good(self.reader, link.envs)))
                )
            link.send(*orders)

    def _unanswered(self, link: NodeLink) -> list[Sealed]:
        """The orders that a replacement must be given."""
        orders = {link.call[0].ticket: link.call[1]} if link.call else {}
        orders |= link.items
        for ticket in set(link.tickets.tolist()) - {0}:
            (rows,) = (link.tickets == ticket).nonzero()
            envs = (rows + link.envs.start).tolist()
            orders[ticket] = self.actions.narrowed(link.orders[rows[0]], envs)
        return [orders[ticket] for ticket in sorted(orders)] + (
            [ASK_STATS] if link.owes_stats else []
        )

    def require_connection(self) -> None:
        if self._ledger.fatal:
            raise self._ledger.fatal()
        if not self.reservation.connected:
            raise VecEnvError(
                "These envs ended with ray.shutdown(), or belong to the process that created them "
                "and this is a fork of it."
            )

    def listen(self, timeout: float | None) -> None:
        """Take in an answer from each node that has one, after waiting a while for the first."""
        # Asked only now, since the next step has usually done the asking by this time.
        if unasked := [link for link in self.links if link.busy and not link.answers]:
            with deferred_interrupts():
                for link in unasked:
                    link.send()
        heads = {link.answers[0]: link for link in self.links if link.answers}
        start, seconds = monotonic(), POLL_SECONDS if timeout is None else timeout
        ready: list[Any] = []
        if heads:
            wanted = 1 if seconds > 0 else len(heads)
            ready, _ = ray.wait([*heads], num_returns=wanted, timeout=min(seconds, POLL_SECONDS))
        self.listened = monotonic()
        self.waited += self.listened - start
        notices: list[str | Warning] = []
        try:
            with deferred_interrupts():
                for reference in ready:
                    self._take(heads.pop(reference), notices)
                for link in heads.values():
                    if running_time() - link.since > _QUIET_SECONDS:
                        self._watch(link)
        finally:  # Last, since a filter may turn a warning into an exception.
            for notice in notices:
                if isinstance(notice, Warning):
                    warnings.warn(notice, stacklevel=callers_level())
                else:
                    logger.warning("%s", notice)

    def _take(self, link: NodeLink, notices: list[str | Warning]) -> None:
        try:
            answer = ray.get(link.answers.popleft())
            link.since = running_time()
            if not link.found:
                link.host, link.found = answer, True
                if self._running:
                    self._send_start([link])
                return
            answer = unpacked(answer)
        except Exception as cause:
            if not losses.is_loss(cause):
                problem = f"The node of {name_range(link.envs)} cannot go on: {cause}"
                self._ledger.give_up(functools.partial(VecEnvError, problem))
            if link.found or not self._running:
                self._replace(link, losses.crash(link, cause))
            else:
                self._launch_again(link)
            return
        notices += answer.notices
        self._absorb(link, answer)

    def _absorb(self, link: NodeLink, answer: Answer) -> None:
        ledger = self._ledger
        if answer.fatal is not None:
            ledger.give_up(answer.fatal)
        link.busy, link.workers = answer.busy, answer.workers or link.workers
        if answer.copied is not None and answer.answered is not None:
            envs, tickets = answer.answered
            unpack_results(self.reader, answer.copied, envs)
            link.note_answered(envs, tickets)
            ledger.slots.arrive(envs, tickets, perf_counter())
        for failure, ticket in answer.failures:
            ledger.fail(failure, ticket)
        if answer.returns and link.call and answer.returns[0] == link.call[0].ticket:
            ledger.note_returns(link.call[0].content, answer.returns[1])
            link.call = None
        for number, returned in answer.items.items():
            ledger.items[number] = returned
            del link.items[number]
        if answer.stats is not None:
            link.stats, link.owes_stats = answer.stats, False
        if answer.reports is not None:
            self._reports += answer.reports
            link.running = True
            if self._running and (orders := self._unanswered(link)):
                link.send(*orders)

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
        silence = running_time() - link.since
        if silence > limit and not ray.wait([link.answers[0]], timeout=0)[0]:
            self._replace(link, losses.timeout(link, silence))

    def _require_launch(self, link: NodeLink) -> None:
        reservation, waited = self.reservation, running_time() - link.since
        if waited > reservation.timeout and link.loss and not reservation.is_whole():
            error = link.loss
            add_advice(error, f"It could not be rebuilt. {reservation.shortfall(1)}")
            self._ledger.give_up(functools.partial(copy.copy, error))
        if waited > reservation.timeout + _LAUNCH_SECONDS:
            problem = f"Ray did not start an actor in {waited:.0f} s. Its logs may say why."
            self._ledger.give_up(functools.partial(VecEnvError, problem))

    def _launch_again(self, link: NodeLink) -> None:
        """Until Ray learns of a node's death it sends replacements there, which is no new loss."""
        since = link.since
        link.kill()
        link.connect(self.reservation.launch(link.index))
        link.since = since
        self._require_launch(link)

    def _replace(self, link: NodeLink, error: WorkerLost) -> None:
        link.kill()
        if not self._running:
            self._ledger.give_up(functools.partial(copy.copy, error))
        steps, link.results = link.results // len(link.envs), 0
        restart = self._policy.grant(link.index, "The node", error, steps)
        # It takes no pause: Ray needs seconds to start an actor.
        logger.warning("Rebuilding the node (%s): %s", restart._replace(pause=0.0), error)
        link.workers = [worker._replace(restarts=worker.restarts + 1) for worker in link.workers]
        link.loss = error
        link.connect(self.reservation.launch(link.index))
