"""Runs the caller's orders on a node's dispatcher, and decides when there is enough to answer."""

import logging
import warnings
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from vecenv.engine.dispatcher import Dispatcher
from vecenv.engine.launch import Surroundings
from vecenv.engine.ledger import Ledger
from vecenv.engine.origin import Origin
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import Submission, WorkerInfo
from vecenv.engine.remedies import logger
from vecenv.mirror.snapshot import unpack_on_a_node
from vecenv.monitor.stalls import StallWarning
from vecenv.ray.messages import Answer, Order, Start
from vecenv.shm.widths import WORD
from vecenv.system.scheduling import pin_threads

HEARTBEAT_SECONDS = 1.0
"""A node answers this often even with nothing to say, so that silence means trouble."""

# A message costs milliseconds of CPU, so finished envs wait this long for company.
_LINGER_SECONDS = 0.05


class Notices(logging.Handler):
    """Keeps the engine's log and stall warnings for the caller. The actor's process is ours."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[str | Warning] = []
        logger.addHandler(self)
        logger.propagate = False
        warnings.simplefilter("always", StallWarning)
        self._show, warnings.showwarning = warnings.showwarning, self._keep_stalls

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.append(record.getMessage())

    def _keep_stalls(self, message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, StallWarning):
            self.kept.append(message)
        else:
            self._show(message, *details, **more)


class Service:
    """Envs keep their ids, so every error, warning and recording has the caller's numbers."""

    def __init__(self, start: Start, interrupted: Callable[[], bool]) -> None:
        start.surroundings.adopt()
        options = start.config.options
        self.notices = Notices()
        self.ledger = Ledger(start.num_envs, options)
        self.ledger.seeds, self.ledger.settings = start.seeds, start.settings
        self._origin = Origin("spawn", "it runs on Ray", unpack_on_a_node(start.recipe))
        group = Processes(start.site, options, self._origin, Surroundings.now())
        for link, restarts in zip(group.links, start.restarts, strict=False):
            link.restarts, link.names = restarts, start.names  # As if it had crashed.
        # Results are always picked by id, so nothing is to be lent or held back for a batch.
        self.dispatcher = Dispatcher(group, start.config._replace(batch_size=0), self.ledger)
        if isinstance(options.affinity, list):
            pin_threads(options.affinity)  # Or Ray's would run on other actors' workers' cores.
        self._start, self._interrupted = start, interrupted
        self._slots, self._all = self.ledger.slots, np.array(start.site.envs)
        self._pending: Submission | None = None
        """The batch or call that is under way."""
        self._items: set[int] = set()
        """The numbers of the items that are under way."""
        self._ship_by = 0.0
        self._workers: list[WorkerInfo] = []

    def submit(self, order: Order) -> None:
        kind, ticket, ids, content = order
        envs = None if ids is None else np.array(ids)
        submission = Submission(kind, ticket, None if kind == "step" else content, envs)
        if not self._slots.in_flight():
            self._ship_by = monotonic() + _LINGER_SECONDS
        if kind == "step":
            self._start.config.remedies.close()
        self.dispatcher.prepare(submission, content)
        self.ledger.enter(submission)
        self.dispatcher.send(submission)
        if kind == "call" and content.purpose == "item":
            self._items.add(content.number)
        else:
            self._pending = submission if envs is None else None

    def close(self, timeout: float | None) -> None:
        try:
            self.dispatcher.close(timeout)
        finally:
            self._origin.close()

    @property
    def _busy(self) -> bool:
        return bool(self._pending or self._items or self._slots.in_flight())

    def fill(self, answer: Answer) -> None:
        """Wait until there is something to say, or the next message has come."""
        deadline = monotonic() + HEARTBEAT_SECONDS
        while self._busy and answer.stats is None:
            if self._pending:
                done = self._try_pending(self._pending, answer)
            else:
                done = self._try_items(answer) if self._items else self._try_stream(answer)
            if done or self.notices.kept or self._interrupted() or monotonic() > deadline:
                break
        answer.busy = self._busy
        answer.notices, self.notices.kept = self.notices.kept, []
        if (workers := self.dispatcher.workers) != self._workers:
            answer.workers = self._workers = workers

    def _try_pending(self, pending: Submission, answer: Answer) -> bool:
        call = pending if pending.kind == "call" else None
        if not self.dispatcher.wait(_LINGER_SECONDS, call):
            return False
        self._pending = None
        if call:
            answer.returns = call.ticket, self.ledger.take_returns(call.content.calls)
        if is_rollout := call and call.content.purpose == "rollout":
            self._start.config.remedies.close()
        if is_rollout or not call:  # A node that takes over starts from a rollout's last rows.
            self._pack(self._all, np.full(len(self._all), pending.ticket, WORD), answer)
        return True

    def _try_items(self, answer: Answer) -> bool:
        if not self.ledger.items:
            self.dispatcher.poll(1, _LINGER_SECONDS)
        answer.items, self.ledger.items = self.ledger.items, {}
        self._items -= answer.items.keys()
        return bool(answer.items)

    def _try_stream(self, answer: Answer) -> bool:
        slots, everything = self._slots, len(self._slots.everyone) + 1
        wanted = min(self._start.config.batch_size or everything, slots.in_flight())
        ready = slots.first_ready(everything)
        if len(ready) < wanted:
            left = self._ship_by - monotonic()
            if left <= 0:  # The time is up, unless there is nothing to send.
                self.dispatcher.poll(0, 0)
                ready = slots.first_ready(everything)
            if left > 0 or not len(ready):
                self.dispatcher.poll(wanted - len(ready), left if left > 0 else _LINGER_SECONDS)
            ready = slots.first_ready(everything)
        if len(ready) < wanted and not (len(ready) and monotonic() >= self._ship_by):
            return False
        self._pack(ready, slots.tickets_of(ready), answer)
        slots.release(ready)
        self._ship_by = monotonic() + _LINGER_SECONDS
        return True

    def _pack(self, envs: np.ndarray, tickets: np.ndarray, answer: Answer) -> None:
        answer.copied, answer.answered = self.dispatcher.pack(envs), (envs, tickets)
        for failure in self.ledger.take_failures(envs):
            answer.failures.append((failure, tickets.item(envs.tolist().index(failure.env))))
