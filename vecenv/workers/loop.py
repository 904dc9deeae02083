"""A worker's loop: take a command, run it on the slice, publish the results."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Sequence
from time import monotonic, perf_counter
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from vecenv.pickling import Kept, seal, seal_or_keep, unseal
from vecenv.shm import channel as ch
from vecenv.shm.buffers import Buffers
from vecenv.shm.channel import (
    ACTIVITY,
    COMMAND,
    FINISHED,
    IDLE,
    PLAIN,
    PLAIN_BANK,
    REPLIED,
    REPLY,
    SEEN,
    SENT,
    SERVED,
)
from vecenv.shm.mailbox import NOTHING, Mailbox
from vecenv.shm.segment import Segment
from vecenv.shm.waiting import Waiter
from vecenv.shm.writer import ResultWriter
from vecenv.workers import leftovers, registry
from vecenv.workers.boot import Handles, Settings, Terminated
from vecenv.workers.failures import capture
from vecenv.workers.messages import Attach, Build, Call, Reset, Step
from vecenv.workers.slices import EnvSlice

# First-ready results are published in pieces of about this much work: each env by itself unless
# it is so cheap that a reply would cost more than the wait.
_PIECE_SECONDS = 2e-4


class Worker:
    """Serves one channel. With `threads=None` it is inside the caller's process."""

    def __init__(
        self,
        channel: ch.Channel,
        ids: range,
        inherited: Sequence[Callable] | None,
        post_wake: Callable[[], None],
        threads: int | None,
        gate: ch.Semaphore | None = None,
    ) -> None:
        self.slice: EnvSlice
        self._channel, self._words = channel, channel.words
        self._ids, self._inherited, self._threads = ids, inherited, threads
        self._local = threads is None
        self._post_wake, self._gate = post_wake, gate
        self._rows = slice(ids.start, ids.stop)
        self._piece = 1
        self._woke_at = -1
        self._attached = False
        self._noted: set[str] = set()
        self._handlers: dict[int, Callable[..., None]] = {
            ch.BUILD: self._build,
            ch.ATTACH: self._attach,
            ch.RESET: self._reset,
            ch.STEP: self._step,
            ch.CALL: self._call,
        }

    def serve(self) -> bool:
        """Run the next command, if there is one. Returns False when told to close."""
        channel, words = self._channel, self._words
        number = words[SERVED]
        if number == words[SENT]:
            return True
        if number != words[PLAIN]:
            at = channel.commands_at + number % channel.capacity * COMMAND.size
            operation, bank, ticket, offset, length = COMMAND.unpack_from(channel.buffer, at)
        elif self._gate is not None:
            operation, bank, ticket, offset, length = ch.STEP, words[PLAIN_BANK], 0, 0, 0
        else:
            # Unrolled from _step and publish: on cheap envs, those cost as much as a step.
            host, out = self.slice, self._out
            out.bank = out.banks[words[PLAIN_BANK]]
            host.step(self._ids, self._read_actions())
            if host._reply or host.changed or any(out.loose):
                self.publish(0, len(self._ids), True)
            else:
                words[ACTIVITY] = IDLE
                words[SERVED] = number + 1
                channel.post_done()
            return True
        if operation == ch.CLOSE:
            return False
        message = channel.to_worker.get(offset, length) if length else None
        if self._gate is not None and operation in (ch.RESET, ch.STEP):
            self._serve_at_the_gate(self._gate, operation, (message, bank, ticket))
        else:
            self._handlers[operation](message, bank, ticket)
        return True

    def _serve_at_the_gate(self, gate: ch.Semaphore, operation: int, arguments: tuple) -> None:
        self._words[ACTIVITY] = ch.activity(ch.QUEUED)
        gate.acquire()
        self._words[ch.HOLDS_GATE] = 1
        self._words[ACTIVITY] = ch.activity(ch.IDLE)
        self._handlers[operation](*arguments)
        self._words[ch.HOLDS_GATE] = 0
        gate.release()

    def _build(self, job: Build, *_: int) -> None:
        if not self._local:
            self._words[ACTIVITY] = ch.activity(ch.START)
            if self._inherited is None:
                registry.install(job.recipe.registrations)
        self.slice = EnvSlice(self._ids, self._words, job, self._inherited, self._local)
        self.slice.build()
        if self._threads is not None:
            _limit_threads(self._threads)
        self.publish(0, 0, True)

    def _attach(self, message: Attach, *_: int) -> None:
        self._words[ACTIVITY] = ch.activity(ch.ATTACH)
        buffers = Buffers(message.plan)
        if self._local:
            buffers.attach(message.dense, message.sparse)
        else:
            dense = Segment(message.dense, buffers.layout.size)
            buffers.attach(dense, Segment(message.sparse, buffers.sparse_layout.size))
        try:
            buffers.reserve(self._ids)
        except OSError as error:
            self.slice.fail(self._ids.start, ch.ATTACH, error)
        self._actions = buffers.actions
        self._read_actions = buffers.actions.reader(self._ids)
        self._tickets = buffers.tickets.view(buffers.dense.memory)[self._rows]
        self._out = ResultWriter(buffers, self._ids, seal_or_keep if self._local else seal)
        self._out.opaque.update(message.opaque)
        self.slice.attach(self._out, message.plan.autoreset_mode)
        self._attached = True
        self.publish(0, 0, True)

    def _step(self, message: Step | None, bank: int, ticket: int) -> None:
        self._out.bank = self._out.banks[bank]
        ids: Sequence[int] = self._ids
        rows: Any = self._rows
        if ticket:
            if message and message.envs is not None:
                rows = np.array(message.envs)
            else:
                rows = (self._tickets == ticket).nonzero()[0] + self._ids.start
            ids = rows.tolist()
        loose: dict[int, Sequence[Any]] = {}
        if message and message.actions:
            sent = unseal(message.actions)
            loose = {k: [by_env[env] for env in ids] for k, by_env in sent.items()}
        count = len(ids)
        actions = self._actions.read(rows, ids[0], count, loose)
        if not ticket:
            self.slice.step(ids, actions)
            self.publish(0, count, True)
            return
        start = 0
        while start < count:
            stop = min(start + self._piece, count)
            began = perf_counter()
            self.slice.step(ids[start:stop], actions[start:stop])
            fits = _PIECE_SECONDS * (stop - start) / (perf_counter() - began + 1e-9)
            self._piece = max(1, min(int(fits), 2 * self._piece))
            self.publish(start, stop, stop == count)
            start = stop

    def _reset(self, message: Reset, bank: int, ticket: int) -> None:
        self._out.bank = self._out.banks[bank]
        arguments = message.arguments
        seed = next((seed for seed, _ in arguments.values() if seed is not None), None)
        if seed is not None and not self._local:
            _seed_global_generators(seed)
        if not ticket:
            self.slice.reset(arguments)
            self.slice.repeat(env for env in self._ids if env not in arguments)
            self.publish(0, len(self._ids), True)
            return
        for k, env in enumerate(arguments):
            self.slice.reset({env: arguments[env]})
            self.publish(k, k + 1, k + 1 == len(arguments))

    def _call(self, message: Call, *_: int) -> None:
        self.slice.call(message)
        self.publish(0, 0, True)

    def abandon(self, envs: np.ndarray | None) -> None:
        """Answer the current command with a failure for each of its envs."""
        ids = self._ids if envs is None else envs.tolist()
        if hasattr(self, "slice"):
            error = ResetNeeded("Ctrl-C broke into the envs, so their results are lost.")
            self.slice.reply.failures += [capture(env, "step", error, Kept) for env in ids]
            self.publish(0, len(ids), True)

    def publish(self, start: int, stop: int, last: bool) -> None:
        """Hand the command's envs from `start` to `stop` back to the parent."""
        channel, words, host = self._channel, self._words, self.slice
        words[ACTIVITY] = IDLE
        if self._attached and (loose := self._out.take_loose()):
            host.reply.loose = loose
        if host.changed:
            host.changed = False
            if not self._local and (
                new := set(leftovers.of_envs(host.envs.values())) - self._noted
            ):
                self._noted |= new
                host.reply.leftovers = list(new)
        number = words[REPLIED]
        reply = host.take_reply()
        parcel = NOTHING if reply is None else channel.to_parent.put(reply, number, words[SEEN])
        at = channel.replies_at + number % channel.capacity * REPLY.size
        served = words[SERVED]
        REPLY.pack_into(channel.buffer, at, served, start, stop, last, *parcel, monotonic())
        words[REPLIED] = number + 1  # Before SERVED, or the parent could miss this reply.
        words[SERVED] = served + last
        words[FINISHED] = finished = words[FINISHED] + stop - start
        channel.post_done()
        wake_at = words[ch.WAKE_AT]
        if finished >= wake_at != self._woke_at:
            self._woke_at = wake_at
            self._post_wake()


def run(settings: Settings, handles: Handles, inherited: Sequence[Callable] | None) -> None:
    """The life of a worker process, once `boot` has set it up."""
    parent_pid, parent = os.getppid(), multiprocessing.parent_process()
    _limit_threads(settings.threads)
    _seed_global_generators(None)  # Forked workers would all draw the same numbers.
    leftovers.prepare_for_vizdoom()
    size = len(settings.envs)
    with open(handles.to_worker, "rb", 0) as inbox, open(handles.to_parent, "r+b", 0) as outbox:
        segment = Segment(handles.marker, ch.channel_bytes(size))
        mailboxes = (Mailbox(inbox), Mailbox(outbox))
        channel = ch.Channel(segment, size, (handles.go, handles.done), mailboxes)
        worker = Worker(
            channel, settings.envs, inherited, handles.wake.release, settings.threads, handles.gate
        )
        wait, take, serve = Waiter(settings.spin).wait, channel.take_go, worker.serve
        try:
            # The look at the parent is for the case that the guardian was killed with it.
            while wait(take, 2.0) or (os.getppid() == parent_pid and parent and parent.is_alive()):
                if not serve():
                    break
        except Terminated:
            # The note of what was running is for the crash report, and closing would replace it.
            note = channel.words[ACTIVITY]
            if hasattr(worker, "slice"):
                worker.slice.close_last(ch.read_activity(note)[1])
                with contextlib.suppress(Terminated):
                    worker.slice.close()
            channel.words[ACTIVITY] = note
            raise
        if hasattr(worker, "slice"):
            worker.slice.close()


def _limit_threads(threads: int) -> None:
    """Limit the libraries that are loaded. Later ones read the variables that `launch` set."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    for module, setter in (("torch", "set_num_threads"), ("cv2", "setNumThreads")):
        if limit := getattr(sys.modules.get(module), setter, None):
            limit(threads)


def _seed_global_generators(seed: int | None) -> None:
    random.seed(seed)
    np.random.seed(None if seed is None else seed % 2**32)
    if manual_seed := getattr(sys.modules.get("torch"), "manual_seed", None):
        manual_seed(random.SystemRandom().getrandbits(63) if seed is None else seed % 2**63)
