"""The backend on this machine: it writes actions to shared memory, and waits for the workers."""

import math
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv.engine.closing import closed_error
from vecenv.engine.in_process import InProcess
from vecenv.engine.ledger import Ledger
from vecenv.engine.link import Link
from vecenv.engine.lockstep import Lockstep
from vecenv.engine.orders import Orders
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import EngineConfig, Submission, WorkerInfo
from vecenv.engine.supervisor import Supervisor
from vecenv.errors import VecEnvError
from vecenv.monitor.observer import Meter, Observer
from vecenv.monitor.stats import Stats
from vecenv.shm import transfer
from vecenv.shm.buffers import HOME
from vecenv.shm.channel import FINISHED
from vecenv.shm.messages import Report
from vecenv.shm.results import Results
from vecenv.shm.waiting import Waiter
from vecenv.system.clock import running_time
from vecenv.system.processes import at_fork
from vecenv.system.semaphores import fence
from vecenv.system.signals import deferred_interrupts

POLL_SECONDS = 0.05
"""How long the parent sleeps between looks at its workers' health."""

_open: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Dispatcher:
    """A `Backend`, which documents the methods."""

    def __init__(self, group: Processes | InProcess, config: EngineConfig, ledger: Ledger) -> None:
        self.in_process = isinstance(group, InProcess)
        self._group, self._config, self._ledger = group, config, ledger
        self._links = links = group.links
        self._envs, self._everyone = group.site.envs, ledger.slots.everyone
        self._size = len(self._envs)
        self._whole = self._everyone if config.batch_size == self._size else None
        """The ids of a stream's usual step."""
        self._supervisor = Supervisor(group, config, ledger)
        self._absorb = self._supervisor.absorb
        self._orders = Orders(links, self.in_process)
        self._waiter = Waiter(group.spin)
        self._lockstep = lockstep = Lockstep(links, self._waiter, ledger.slots)
        if isinstance(group, InProcess):
            group.lockstep = lockstep
        self._meter = Meter(
            lambda: [link.reading(lockstep.sent_to(link)) for link in links], self.in_process
        )
        self._observer: Observer | None = None
        self._bank = HOME
        """Where the observations of the latest batch are."""
        self._next_look = 0.0
        self._woken = False
        self._owner = os.getpid()
        self._lock = threading.RLock()  # One thread may close while another replaces a worker.
        # At exit this runs before multiprocessing joins its children, which atexit cannot promise.
        # It does nothing in a forked child.
        self._finalizer = multiprocessing.util.Finalize(
            self, _close, (group, lockstep, ledger, self._lock), exitpriority=20
        )

    @property
    def workers(self) -> list[WorkerInfo]:
        if not isinstance(self._group, Processes):
            return []
        start = self._group.origin.method, self._group.origin.reason
        return [WorkerInfo(k.pid, k.cpus, k.envs, k.kind, k.restarts, *start) for k in self._links]

    @property
    def processes(self) -> list[BaseProcess]:
        return list(self._group.processes)

    def build(self) -> list[Report]:
        with self._lock, deferred_interrupts():
            self._require_open()
            self._group.start()
        for link in self._links:
            self._supervisor.post_build(link)
        self.wait(None)
        return [report for _, report in sorted(self._supervisor.reports.items())]

    def attach(
        self,
        observation_space: Space,
        action_space: Space,
        last_good: transfer.Parcel | None = None,
    ) -> None:
        """With `last_good`, these workers take over from others that were lost."""
        supervisor, node = self._supervisor, self._group.site.node
        supervisor.allocate(observation_space, action_space)
        if last_good is not None:
            transfer.unpack(supervisor.reader, last_good)
        self._lockstep.words = supervisor.reader.buffers.board.words
        for link in self._links:
            supervisor.post_attach(link)
        self.wait(None)
        supervisor.running = True
        buffers = supervisor.reader.buffers
        self._meter.start(buffers.timings.view(buffers.dense.memory))
        self._observer = Observer(self._meter, self._waiter, str(node) if node else None)
        _open.add(self)

    def prepare(self, submission: Submission, actions: Any = None) -> None:
        reader, envs = self._supervisor.reader, submission.envs
        if submission.kind != "step":
            self._lockstep.hand_back()
            # In the rare case that abandoned work has piled up to fill a worker's rings.
            self._wait([link for link in self._links if link.busy and not link.has_room()], None)
            if submission.kind == "call":
                submission.posts = self._orders.call(submission)
            else:
                submission.bank = reader.loans.free_bank()
                submission.posts = self._orders.reset(submission)
        elif (envs is None or envs is self._whole) and reader.buffers.actions.rewrite(actions):
            submission.bank = reader.loans.free_bank()  # That is all there is to a usual step.
            self._meter.steps += self._size
        else:
            self._prepare_step(submission, actions)

    def _prepare_step(self, submission: Submission, actions: Any) -> None:
        reader, envs = self._supervisor.reader, submission.envs
        rows = slice(self._envs.start, self._envs.stop) if envs is None else envs
        count = self._size if envs is None else len(envs)
        loose = reader.buffers.actions.write(actions, rows, count, check_shape=envs is not None)
        submission.bank = reader.loans.free_bank()
        # Where none of the envs is wanted before the others, a stream is answered as a batch is.
        if in_pieces := envs is not None and not count == self._size == self._config.batch_size:
            reader.buffers.tickets[envs] = submission.ticket
        if in_pieces or loose:
            submission.posts = self._orders.step(submission, in_pieces)
        if loose:
            ids = self._envs if envs is None else envs.tolist()
            submission.posts = self._orders.with_actions(submission.posts, loose, ids)
        self._meter.steps += count

    def send(self, submission: Submission) -> None:
        posts = submission.posts
        if submission.kind != "call":
            self._bank = submission.bank
        if posts is None:
            if self._lockstep.post(submission):
                return
            posts = self._orders.step(submission, in_pieces=False)
        self._lockstep.hand_back()
        for link, command in posts:
            link.post(command)

    def wait(self, timeout: float | None, call: Submission | None = None) -> bool:
        meter, lockstep, start = self._meter, self._lockstep, monotonic()
        if start > meter.next_review:
            self._review()
        try:
            if lockstep.active:
                if timeout is None and lockstep.finish(POLL_SECONDS):
                    return True
                lockstep.hand_back()
                if monotonic() > start + POLL_SECONDS:
                    self._look()
            return self._wait([link for link, _ in call.posts] if call else self._links, timeout)
        except (AttributeError, ValueError):
            self._require_open()  # Another thread has taken the channels away.
            raise
        finally:
            meter.waited += monotonic() - start

    def _wait(self, links: Sequence[Link], timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else running_time() + timeout
        for link in links:
            while link.answered != link.sent:
                left = POLL_SECONDS
                if timeout is not None:
                    left = max(0.0, min(left, deadline - running_time()))
                if self._waiter.wait(link.done, link.seen, left):
                    link.take(self._absorb)
                    # Steady replies must not hide a dead worker.
                    if link.answered == link.sent or monotonic() < self._next_look:
                        continue
                self._look()
                if not left:
                    return not any(link.busy for link in links)
        return True

    def poll(self, missing: int, timeout: float | None) -> None:
        links, start = self._links, monotonic()
        self._lockstep.hand_back()
        if missing:
            board, wakes = self._supervisor.reader.buffers.board, self._group.wakes
            while wakes.count() != wakes.count():  # These were for earlier batches.
                pass
            target = missing + sum([link.finished for link in links])
            board.ask(target)
            fence()  # Either a worker sees the target, or its count is seen here.
            if not self._woken and sum([link.words[FINISHED] for link in links]) < target:
                # No spinning: a yield to a worker with a queue of work would cost a time slice.
                wakes.block(POLL_SECONDS if timeout is None else min(POLL_SECONDS, timeout))
            self._woken = False
            board.ask(0)
            self._meter.waited += monotonic() - start
        try:
            for link in links:
                link.drain(self._absorb)
        except (AttributeError, ValueError):
            self._require_open()
            raise
        # By the clock, since the other workers can keep the stream going while one is dead.
        if start > self._next_look:
            self._look()

    def wake(self) -> None:
        """From any thread: make the current or next `poll` return at once."""
        self._woken = True
        self._group.wake()

    def _look(self) -> None:
        self._next_look = monotonic() + POLL_SECONDS
        with self._lock:
            self._require_open()
            self._supervisor.look()
        if monotonic() > self._meter.next_review:
            self._review()

    def _require_open(self) -> None:
        if self._ledger.fatal is closed_error:
            raise closed_error() from None

    def _review(self) -> None:
        with self._lock:
            self._require_open()
            self._lockstep.hand_back()
            for link in self._links:
                link.channel.to_worker.trim(link.answered)
        if self._observer:
            self._observer.review()

    def read(self, envs: np.ndarray | None) -> Results:
        rows = None if envs is self._everyone else envs
        return self._supervisor.reader.read(rows, self._bank, self._config.copy)

    def pack(self, envs: np.ndarray) -> transfer.Parcel:
        """In place of `read`, for results that go on to another machine."""
        return transfer.pack_results(self._supervisor.reader, envs)

    def stats(self) -> Stats:
        assert self._observer is not None
        return self._observer.stats()

    def close(self, timeout: float | None = None) -> None:
        _open.discard(self)
        if self._observer:
            self._observer.close()
        if self._finalizer.still_active() and os.getpid() == self._owner:
            _close(self._group, self._lockstep, self._ledger, self._lock, timeout)
            self._finalizer.cancel()
        self._lockstep.release()
        self._supervisor.release()


def _close(
    group: Processes | InProcess,
    lockstep: Lockstep,
    ledger: Ledger,
    lock: Any,
    timeout: float | None = None,
) -> None:
    with lock:
        ledger.fatal = closed_error
        lockstep.hand_back()
        group.close(timeout)


def _disown_in_child() -> None:
    for dispatcher in list(_open):
        dispatcher._finalizer.cancel()
        dispatcher._ledger.fatal = lambda: VecEnvError(
            "These envs belong to the process that created them, and this is a fork of it."
        )
    _open.clear()


at_fork(after_in_child=_disown_in_child)
