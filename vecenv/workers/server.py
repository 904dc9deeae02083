"""Takes a command, runs it on the slice, and publishes the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic, perf_counter_ns
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from vecenv.pickling import Kept, seal, seal_or_keep, unseal
from vecenv.shm import channel as ch
from vecenv.shm.board import Board
from vecenv.shm.buffers import Buffers
from vecenv.shm.channel import (
    ACTIVITY,
    BUSY_NS,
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
from vecenv.shm.failures import capture
from vecenv.shm.mailbox import NOTHING
from vecenv.shm.messages import Attach, Build, Call, Reset, Step
from vecenv.shm.segment import Segment
from vecenv.shm.writer import ResultWriter
from vecenv.simulators import SIMULATORS
from vecenv.slices.plain import EnvSlice
from vecenv.workers import registry
from vecenv.workers.kinds import slice_class
from vecenv.workers.process_state import limit_threads, seed_global_generators
from vecenv.workers.settings import WorkerSettings

# First-ready results are published in pieces of about this much work: each env by itself unless
# it is so cheap that a reply, or a batched slice's NumPy calls, would cost more than the wait.
_PIECE_NS = 4_000_000

# Timing each env of a command costs about 2 us an env, so it is done only this often.
_SAMPLE_NS = 20_000_000
_SAMPLE_NS_PER_ENV = 500_000


class Worker:
    """Serves one channel. With `settings=None` it is inside the caller's process."""

    def __init__(
        self,
        channel: ch.Channel,
        ids: range,
        inherited: Sequence[Callable] | None,
        post_wake: Callable[[], None],
        settings: WorkerSettings | None,
        gate: ch.Semaphore | None = None,
    ) -> None:
        self.slice: EnvSlice
        self._channel, self._words = channel, channel.words
        self._ids, self._inherited, self._settings = ids, inherited, settings
        self._local = settings is None
        self._post_wake, self._gate = post_wake, gate
        self._rows = slice(ids.start, ids.stop)
        self._piece = 1
        self._woke_at = 0
        self._next_sample = 0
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
            start = perf_counter_ns()
            step = host.step if start < self._next_sample else self._sampler(start, len(self._ids))
            step(self._ids, self._read_actions())
            words[BUSY_NS] += perf_counter_ns() - start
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
        self.slice = slice_class(job.kind)(
            self._ids, self._words, job, self._inherited, self._local
        )
        self.slice.build()
        if self._settings is not None:
            limit_threads(self._settings.threads)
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
        self._board = Board(buffers.board.view(buffers.dense.memory))
        self._board.post(self._words[ch.INDEX], 0)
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
            loose = {k: [unseal(sent[env]) for env in ids] for k, sent in message.actions.items()}
        count = len(ids)
        actions = self._actions.read(rows, ids[0], count, loose)
        now = perf_counter_ns()
        step = self.slice.step if now < self._next_sample else self._sampler(now, count)
        start = 0
        while start < count:
            # A short remainder is not worth a reply of its own.
            stop = start + self._piece if ticket and count - start > 1.5 * self._piece else count
            began = perf_counter_ns()
            step(ids[start:stop], actions[start:stop])
            taken = perf_counter_ns() - began
            self._words[BUSY_NS] += taken
            self._piece = max(1, min(_PIECE_NS * (stop - start) // (taken + 1), 2 * self._piece))
            self.publish(start, stop, stop == count)
            start = stop

    def _sampler(self, now: int, count: int) -> Callable[[Sequence[int], Sequence[Any]], None]:
        self._next_sample = now + max(_SAMPLE_NS, count * _SAMPLE_NS_PER_ENV)
        return self.slice.step_timed

    def _reset(self, message: Reset, bank: int, ticket: int) -> None:
        self._out.bank = self._out.banks[bank]
        arguments = message.arguments
        seed = next((seed for seed, _ in arguments.values() if seed is not None), None)
        if seed is not None and not self._local:
            seed_global_generators(seed)
        if not ticket:
            self._timed_reset(arguments)
            self.slice.repeat(env for env in self._ids if env not in arguments)
            self.publish(0, len(self._ids), True)
            return
        for k, env in enumerate(arguments):
            self._timed_reset({env: arguments[env]})
            self.publish(k, k + 1, k + 1 == len(arguments))

    def _timed_reset(self, arguments: dict) -> None:
        start = perf_counter_ns()
        self.slice.reset(arguments)
        self._words[BUSY_NS] += perf_counter_ns() - start

    def _call(self, message: Call, *_: int) -> None:
        self.slice.call(message)
        self.publish(0, 0, True)

    def abandon(self, envs: np.ndarray | None) -> None:
        """Answer the current command with a failure for each of its envs."""
        ids = self._ids if envs is None else envs.tolist()
        if hasattr(self, "slice"):
            error = ResetNeeded("Ctrl-C broke into the envs, so their results are lost.")
            self.slice.reply.failures += [capture(env, "step", error, Kept) for env in ids]
            self.publish(0, len(ids) * self._attached, True)

    def publish(self, start: int, stop: int, last: bool) -> None:
        """Hand the command's envs from `start` to `stop` back to the parent."""
        channel, words, host = self._channel, self._words, self.slice
        words[ACTIVITY] = IDLE
        if self._attached and (loose := self._out.take_loose()):
            host.reply.loose = loose
        if host.changed:
            changed, host.changed = [*map(host.envs.get, host.changed)], []
            files = {path for each in SIMULATORS for path in each.files_of_envs(changed)}
            if not self._local and (new := files - self._noted):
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
        if stop:
            self._board.post(words[ch.INDEX], finished)
        channel.post_done()  # Also the fence by which, of two workers, one sees the other's count.
        if stop and (target := self._board.met()) and target != self._woke_at:
            self._woke_at = target
            self._post_wake()
