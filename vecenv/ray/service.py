"""Runs the caller's commands on a node's engine, and decides when there is enough to reply."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from vecenv.engine.protocol import WorkerInfo
from vecenv.monitor.stalls import StallWarning
from vecenv.ray.messages import AskStats, Call, Command, Reply, Reset, Start, Step
from vecenv.ray.shard import Shard
from vecenv.shm.records import Infos
from vecenv.shm.widths import WORD
from vecenv.system.cpus import pin_threads

HEARTBEAT_SECONDS = 1.0
"""A node replies this often even with nothing to say, so that silence means trouble."""

# A message costs milliseconds of CPU, so finished envs wait this long for company.
_LINGER_SECONDS = 0.05


class Service:
    def __init__(self, job: Start, interrupted: Callable[[], bool]) -> None:
        job.surroundings.adopt()
        self.shard = Shard(job, interrupted)
        if isinstance(cpus := job.share.options.affinity, list):
            pin_threads(cpus)  # Or Ray's threads would run on the cores of other actors' workers.
        self._interrupted = interrupted
        self._batch_size = job.batch_size
        self._all = np.array(job.share.envs)
        self._tickets = np.zeros(job.share.envs.stop, WORD)
        """The caller's ticket for each env in the stream, and 0 for the others."""
        self._awaited: Reset | Step | Call | None = None
        """The batch or call that is under way."""
        self._ship_by = 0.0
        self._workers: list[WorkerInfo] = []
        self._schemas: set[int] = set()
        # The actor's process is ours. Its stall warnings go to the caller, whose filters apply.
        warnings.simplefilter("always", StallWarning)
        self._show, warnings.showwarning = warnings.showwarning, self._pass_on

    def _pass_on(self, message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, StallWarning):
            self.shard.note_stall(message)
        else:
            self._show(message, *details, **more)

    def run(self, command: Command, reply: Reply) -> None:
        shard = self.shard
        match command:
            case Step(_, None, actions, _):
                shard.step_batch(actions)
                self._awaited = command
            case Step(ticket, ids, actions, together):
                envs = np.array(ids)
                shard.step(actions, envs, together)
                self._enter_stream(envs, ticket)
            case Reset(ticket, arguments, stream):
                opened = {
                    env: (seed, None if options is None else options.for_worker())
                    for env, (seed, options) in arguments.items()
                }
                shard.reset(opened, stream)
                self._awaited = command
                if stream:
                    self._enter_stream(np.array(list(arguments)), ticket)
            case Call(_, calls, setting):
                shard.call({env: call.for_worker() for env, call in calls.items()}, setting)
                self._awaited = command
            case AskStats():
                reply.stats = shard.stats()

    def _enter_stream(self, envs: np.ndarray, ticket: int) -> None:
        if not self._tickets.any():
            self._ship_by = monotonic() + _LINGER_SECONDS
        self._tickets[envs] = ticket
        self._awaited = None

    @property
    def _busy(self) -> bool:
        return self._awaited is not None or bool(self._tickets.any())

    def fill(self, reply: Reply) -> None:
        """Wait until there is something to say, or the next message has come."""
        shard, deadline = self.shard, monotonic() + HEARTBEAT_SECONDS
        while self._busy and reply.stats is None:
            done = self._try_stream(reply) if self._awaited is None else self._try_awaited(reply)
            if done or shard.notices or self._interrupted() or monotonic() > deadline:
                break
        reply.busy = self._busy
        reply.notices, shard.notices = shard.notices, []
        reply.settings, shard.new_settings = shard.new_settings, {}
        if (workers := shard.workers) != self._workers:
            reply.workers = self._workers = workers

    def _try_awaited(self, reply: Reply) -> bool:
        assert self._awaited is not None
        if not self.shard.wait(_LINGER_SECONDS):
            return False
        command, self._awaited = self._awaited, None
        if isinstance(command, Call):
            reply.returns = command.ticket, self.shard.take_returns()
        else:
            self._pack(self._all, np.full(len(self._all), command.ticket, WORD), reply)
        return True

    def _try_stream(self, reply: Reply) -> bool:
        shard, everything = self.shard, len(self._tickets) + 1
        wanted = min(self._batch_size, int(np.count_nonzero(self._tickets)))
        ready = shard.slots.first_ready(everything)
        if len(ready) < wanted:
            left = self._ship_by - monotonic()
            if left <= 0:  # The time is up, unless there is nothing to send.
                shard.advance(0, 0)
                ready = shard.slots.first_ready(everything)
            if left > 0 or not len(ready):
                shard.advance(wanted - len(ready), left if left > 0 else _LINGER_SECONDS)
            ready = shard.slots.first_ready(everything)
        if len(ready) < wanted and not (len(ready) and monotonic() >= self._ship_by):
            return False
        self._pack(ready, self._tickets[ready], reply)
        self._tickets[ready] = 0
        self._ship_by = monotonic() + _LINGER_SECONDS
        return True

    def _pack(self, envs: np.ndarray, tickets: np.ndarray, reply: Reply) -> None:
        self.shard.pack(envs, tickets, reply)
        assert reply.parcel is not None
        self._abbreviate(reply.parcel.infos, reply)
        if reply.parcel.final is not None:
            self._abbreviate(reply.parcel.final.infos, reply)

    def _abbreviate(self, infos: Infos, reply: Reply) -> None:
        """Send each schema only once: it takes longer to pickle than the columns."""
        for k, group in enumerate(infos.groups):
            schema_id: Any = group.schema.id
            if schema_id not in self._schemas:
                self._schemas.add(schema_id)
                reply.schemas.append(group.schema)
            infos.groups[k] = group._replace(schema=schema_id)
