"""The backend on this machine: it writes actions to shared memory, and waits for the workers."""

import math
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv.engine import setup
from vecenv.engine.closing import closed_error
from vecenv.engine.description import own_mode
from vecenv.engine.ledger import Ledger
from vecenv.engine.link import Command, Link
from vecenv.engine.orders import Orders
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import EngineConfig, Submission, WorkerInfo
from vecenv.engine.replies import Replies
from vecenv.engine.supervisor import Supervisor
from vecenv.errors import VecEnvError
from vecenv.monitor.observer import Meter, Observer
from vecenv.monitor.stats import Stats
from vecenv.shm import transfer
from vecenv.shm.buffers import HOME
from vecenv.shm.channel import FINISHED, STEP
from vecenv.shm.messages import Report
from vecenv.shm.results import ResultReader, Results
from vecenv.system.clock import running_time
from vecenv.system.processes import at_fork
from vecenv.system.semaphores import fence
from vecenv.system.signals import deferred_interrupts

_CHECK_SECONDS = 0.05  # How often a waiting parent checks its workers' health.

_new = tuple.__new__  # Builds a NamedTuple in half the time of its constructor, which is Python.
_open: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Dispatcher:
    """A `Backend`. See that class for what each method promises."""

    def __init__(self, group: setup.Group, config: EngineConfig, ledger: Ledger) -> None:
        self._group, self._config, self._ledger = group, config, ledger
        self._processes = processes = group if isinstance(group, Processes) else None
        self.in_process = processes is None
        self._links: Sequence[Link] = group.links
        self._process_links = processes.links if processes else []
        self._broadcast = processes.broadcast if processes else None
        self._slots = ledger.slots
        self._envs, self._everyone = group.site.envs, ledger.slots.everyone
        self._size = len(self._envs)
        self._whole_batch = self._everyone if config.batch_size == self._size else None
        """All the ids, in a stream whose every batch has all the envs."""
        self._replies = replies = Replies(group, config, ledger)
        self._absorb = replies.absorb
        self._supervisor = Supervisor(processes, replies, config, ledger) if processes else None
        self._orders = Orders(group.links, self.in_process)
        self._meter = Meter(lambda: [link.reading() for link in group.links], self.in_process)
        self._observer: Observer | None = None
        self._lends = False
        """Whether observations are large enough to be lent to the caller, in spare banks."""
        self._bank = HOME
        """Where the observations of the latest batch are."""
        self._next_check = 0.0
        self._woken = False
        self._owner = os.getpid()
        self._lock = threading.RLock()  # One thread may close while another replaces a worker.
        # At exit this runs before multiprocessing joins its children, which atexit cannot promise.
        # It does nothing in a forked child.
        self._finalizer = multiprocessing.util.Finalize(
            self, _close, (group, ledger, self._lock), exitpriority=20
        )

    @property
    def workers(self) -> list[WorkerInfo]:
        if not self._processes:
            return []
        start = self._processes.origin.method, self._processes.origin.reason
        return [WorkerInfo(k.pid, k.cpus, k.envs, k.kind, k.restarts, *start) for k in self._links]

    @property
    def processes(self) -> list[BaseProcess]:
        return self._processes.processes if self._processes else []

    def build(self) -> list[Report]:
        if self._processes:
            with self._lock, deferred_interrupts():
                self._require_open()
                self._processes.start()
        for link in self._links:
            link.post(setup.build_command(self._group, link, self._config, self._ledger))
        self.wait(None)
        return [report for _, report in sorted(self._replies.reports.items())]

    def attach(
        self,
        observation_space: Space,
        action_space: Space,
        last_good: transfer.RowCopy | None = None,
    ) -> None:
        """With `last_good`, these workers take over from those of a Ray node that was lost."""
        group, config, replies = self._group, self._config, self._replies
        mode = own_mode(replies.reports[0].metadata) if config.hosted else config.autoreset_mode
        spaces = observation_space, action_space
        buffers = setup.allocate(group, config, len(self._everyone), spaces, mode)
        replies.reader = ResultReader(buffers, self._ledger.unpickle_part)
        if self._broadcast:
            self._broadcast.board = buffers.board.words
        if last_good is not None:
            transfer.unpack(replies.reader, last_good)
        for link in self._links:
            link.post(setup.attach_command(link, replies.reader))
        self.wait(None)
        replies.running, self._lends = True, buffers.plan.spare_banks > 0
        self._meter.start(buffers.timings.view(buffers.dense.memory))
        node = group.site.node
        self._observer = Observer(self._meter, group.waiter, str(node) if node else None)
        _open.add(self)

    def prepare(self, submission: Submission, actions: Any = None) -> None:
        reader, envs = self._replies.reader, submission.envs
        if submission.kind == "step":
            is_whole = envs is None or envs is self._whole_batch
            if self._lends:
                submission.bank = reader.loans.free_bank()
            if is_whole and reader.buffers.actions.rewrite(actions):
                self._meter.steps += self._size
            else:
                self._prepare_step(submission, actions)
            return
        # Work that was abandoned may have piled up in a worker's rings.
        self._wait([link for link in self._process_links if not link.has_room()], None)
        if submission.kind == "call":
            submission.posts = self._orders.call(submission)
            if submission.content.purpose == "rollout":
                self._meter.steps += self._size * submission.content.number
        else:
            submission.bank = reader.loans.free_bank()
            submission.posts = self._orders.reset(submission)

    def _prepare_step(self, submission: Submission, actions: Any) -> None:
        """For a step of some envs, or with actions in another form than the last step's."""
        buffers, envs = self._replies.reader.buffers, submission.envs
        rows = slice(self._envs.start, self._envs.stop) if envs is None else envs
        count = self._size if envs is None else len(envs)
        overflow = buffers.actions.write(actions, rows, count, check_shape=envs is not None)
        # Where no env is wanted before the others, a stream is answered as a batch is.
        if in_pieces := envs is not None and not count == self._size == self._config.batch_size:
            buffers.tickets[envs] = submission.ticket
        if in_pieces or overflow:
            submission.posts = self._orders.step(submission, in_pieces)
        if overflow:
            ids = self._envs if envs is None else envs.tolist()
            submission.posts = self._orders.with_actions(submission.posts, overflow, ids)
        self._meter.steps += count

    def send(self, submission: Submission) -> None:
        if submission.kind != "call":
            self._bank = submission.bank
        if submission.posts is not None:
            for link, command in submission.posts:
                link.post(command)
        elif self._broadcast is None or not self._broadcast.post(self._process_links, submission):
            command = _new(Command, (STEP, submission.ticket, submission.bank, None, None))
            for link in self._links:
                link.post(command)

    def wait(self, timeout: float | None, call: Submission | None = None) -> bool:
        meter, broadcast, start = self._meter, self._broadcast, monotonic()
        if start > meter.next_review:
            self._review()
        try:
            if broadcast is None:  # With no workers, each command ran when it was posted.
                return self._links[0].receive(self._absorb, 0.0)
            if timeout is None and broadcast.receive(
                self._process_links, self._slots, _CHECK_SECONDS
            ):
                return True
            return self._wait([link for link, _ in call.posts] if call else self._links, timeout)
        except (AttributeError, IndexError, ValueError):
            self._require_open()  # Another thread may have taken the channels away.
            raise
        finally:
            waited = monotonic() - start
            meter.waited += waited
            if call:
                meter.waited_for_calls += waited

    def _wait(self, links: Sequence[Link], timeout: float | None) -> bool:
        """Take in replies until these links have answered everything, or the time has run out."""
        deadline, seconds = math.inf, _CHECK_SECONDS
        if timeout is not None:
            deadline, seconds = running_time() + timeout, min(timeout, seconds)
        for link in links:
            while not link.receive(self._absorb, seconds):
                # By the clock, since steady replies from one worker must not hide a dead one.
                if not seconds or monotonic() > self._next_check:
                    self._check_workers()
                if not seconds:
                    return all(link.receive(self._absorb, 0.0) for link in links)
                if timeout is not None:
                    seconds = max(0.0, min(seconds, deadline - running_time()))
        return True

    def poll(self, missing: int, timeout: float | None) -> None:
        start = monotonic()
        if missing and self._processes:
            self._sleep_until_finished(self._processes, missing, timeout)
            self._meter.waited += monotonic() - start
        try:
            for link in self._links:
                link.drain(self._absorb)
        except (AttributeError, ValueError):
            self._require_open()
            raise
        # By the clock, since the other workers can keep the stream going while one is dead.
        if start > self._next_check:
            self._check_workers()

    def _sleep_until_finished(self, group: Processes, count: int, timeout: float | None) -> None:
        """Sleep until `count` more envs have finished, on any workers. May return early."""
        board, wakes = self._replies.reader.buffers.board, group.wakes
        while wakes.count() != wakes.count():  # Use up the wake-ups for earlier batches.
            pass
        target = count + sum([link.finished for link in group.links])
        board.ask(target)
        fence()  # Either a worker sees the target, or its count is seen here.
        if not self._woken and sum([link.words[FINISHED] for link in group.links]) < target:
            # No spinning: a yield to a worker with a queue of work would cost a time slice.
            wakes.block(_CHECK_SECONDS if timeout is None else min(_CHECK_SECONDS, timeout))
        self._woken = False
        board.ask(0)

    def wake(self) -> None:
        """From any thread: make the current or next `poll` return at once."""
        self._woken = True
        if self._processes:
            self._processes.wake()

    def _check_workers(self) -> None:
        self._next_check = monotonic() + _CHECK_SECONDS
        with self._lock:
            self._require_open()
            if self._supervisor:
                self._supervisor.check_workers()
        if monotonic() > self._meter.next_review:
            self._review()

    def _require_open(self) -> None:
        if self._ledger.fatal is closed_error:
            raise closed_error() from None

    def _review(self) -> None:
        """The chores of a few times a second: freeing memory, and watching for stalls."""
        with self._lock:
            self._require_open()
            for link in self._process_links:
                link.channel.to_worker.trim(link.answered)
        if self._observer:
            self._observer.review()

    def read(self, envs: np.ndarray | None) -> Results:
        rows = None if envs is self._everyone else envs
        return self._replies.reader.read(rows, self._bank, self._config.copy)

    def pack(self, envs: np.ndarray) -> transfer.RowCopy:
        """In place of `read`, for results that go on to another machine."""
        return transfer.pack_results(self._replies.reader, envs)

    def stats(self) -> Stats:
        assert self._observer is not None
        return self._observer.stats()

    def close(self, timeout: float | None = None) -> None:
        _open.discard(self)
        if self._observer:
            self._observer.close()
        if self._finalizer.still_active() and os.getpid() == self._owner:
            _close(self._group, self._ledger, self._lock, timeout)
            self._finalizer.cancel()
        # Shared memory is unmapped when the last view of it goes.
        vars(self._replies).pop("reader", None)
        if self._broadcast:
            self._broadcast.disconnect(self._process_links)


def _close(
    group: setup.Group, ledger: Ledger, lock: AbstractContextManager, timeout: float | None = None
) -> None:
    with lock:
        ledger.fatal = closed_error
        group.close(timeout)


def _disown_in_child() -> None:
    for dispatcher in list(_open):
        dispatcher._finalizer.cancel()
        dispatcher._ledger.fatal = lambda: VecEnvError(
            "These envs belong to the process that created them, and this is a fork of it."
        )
    _open.clear()


at_fork(after_in_child=_disown_in_child)
