"""Runs the caller's orders on a node's dispatcher, and decides when there is enough to answer."""

import logging
import warnings
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from vecenv.engine.dispatcher import Dispatcher
from vecenv.engine.ledger import Ledger
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import Submission, WorkerInfo
from vecenv.engine.supervisor import logger
from vecenv.monitor.stalls import StallWarning
from vecenv.pickling import seal
from vecenv.ray.messages import Answer, Order, Parcel, Start
from vecenv.shm.messages import Report
from vecenv.shm.records import Infos
from vecenv.shm.spaces import SpaceTree
from vecenv.shm.widths import WORD
from vecenv.system.cpus import pin_threads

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
        self.ledger = Ledger(start.site.envs.stop, options)
        self._group = Processes(start.site, options, start.recipe, options.context or "spawn")
        # Results are always picked by id, so nothing is to be lent or held back for a batch.
        self.dispatcher = Dispatcher(self._group, start.config._replace(batch_size=0), self.ledger)
        self._start, self._interrupted = start, interrupted
        self._slots, self._all = self.ledger.slots, np.array(start.site.envs)
        self._pending: Submission | None = None
        """The batch or call that is under way."""
        self._ship_by = 0.0
        self._workers: list[WorkerInfo] = []
        self._schemas: set[int] = set()

    def build(self) -> list[Report]:
        handover = self._start.handover
        if handover:  # Each worker then acts as the replacement of a crashed one.
            self.ledger.seeds, self.ledger.settings = handover.seeds, handover.settings
            for link, restarts in zip(self._group.links, handover.restarts, strict=True):
                link.restarts, link.names = restarts, handover.names
        reports = self.dispatcher.build()
        # The caller compares the spaces, of all nodes at once.
        spaces = handover.spaces if handover else reports[0].spaces[self._start.site.envs.start]
        self.dispatcher.attach(*spaces, handover.last_good if handover else None)
        self._tree = SpaceTree(spaces[0])
        if isinstance(cpus := self._start.config.options.affinity, list):
            pin_threads(cpus)  # Or Ray's threads would run on the cores of other actors' workers.
        return reports

    def submit(self, order: Order) -> None:
        kind, ticket, ids, content = order
        envs = None if ids is None else np.array(ids)
        submission = Submission(kind, ticket, None if kind == "step" else content, envs)
        if not self._slots.in_flight():
            self._ship_by = monotonic() + _LINGER_SECONDS
        self.dispatcher.prepare(submission, content)
        self.ledger.enter(submission)
        self.dispatcher.send(submission)
        self._pending = submission if envs is None else None

    @property
    def _busy(self) -> bool:
        return self._pending is not None or self._slots.in_flight() > 0

    def fill(self, answer: Answer) -> None:
        """Wait until there is something to say, or the next message has come."""
        deadline = monotonic() + HEARTBEAT_SECONDS
        while self._busy and answer.stats is None:
            pending = self._pending
            done = self._try_pending(pending, answer) if pending else self._try_stream(answer)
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
        else:
            self._pack(self._all, np.full(len(self._all), pending.ticket, WORD), answer)
        return True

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
        observations, rewards, terminated, truncated, infos, final = self.dispatcher.read(envs)
        if final is not None:
            sealed = [*map(seal, final.observations)]
            final = final._replace(observations=sealed, infos=self._packed(final.infos, answer))
        tree, ids = self._tree, envs.tolist()
        opaque = self.dispatcher.sealed_observations(ids if tree.opaque else [])
        arrays = {leaf.path: leaf.pick(observations) for leaf in tree.arrays}
        answer.parcel = Parcel(
            envs, tickets, arrays, [leaf.path for leaf in tree.opaque], opaque,
            rewards, terminated, truncated, self._packed(infos, answer), final,
        )  # fmt: skip
        if self.ledger.failures:
            failures = self.ledger.take_failures(envs)
            answer.failures = [(each, tickets.item(ids.index(each.env))) for each in failures]

    def _packed(self, infos: Infos, answer: Answer) -> Infos:
        """Each schema is sent only once: it takes longer to pickle than the columns."""
        groups = []
        for group in infos.groups:
            schema_id: Any = group.schema.id
            if schema_id not in self._schemas:
                self._schemas.add(schema_id)
                answer.schemas.append(group.schema)
            groups.append(group._replace(schema=schema_id))
        loose: Any = {row: seal(info) for row, info in infos.loose.items()}
        return Infos(infos.size, groups, loose)
