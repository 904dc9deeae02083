"""Takes a command, runs it on the slice, and publishes the results."""

import functools
from collections.abc import Callable, Sequence
from time import perf_counter, perf_counter_ns
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from vecenv.mirror import arrival
from vecenv.mirror.store import Address
from vecenv.pickling import Kept, seal, seal_or_keep, unseal
from vecenv.shm import channel as ch
from vecenv.shm.board import ANY_REPLY_TICKET, BANK, TICKET
from vecenv.shm.buffers import Buffers
from vecenv.shm.channel import ACTIVITY, BUSY_NS, COMMAND, IDLE, REPLIED, REPLY, SERVED
from vecenv.shm.failures import capture
from vecenv.shm.gate import return_permit, take_permit
from vecenv.shm.mailbox import HUGE_BYTES, NOTHING
from vecenv.shm.messages import Attach, Build, Call, Reply, Reset, Step
from vecenv.shm.segment import Segment
from vecenv.shm.writer import ResultWriter
from vecenv.simulators import SIMULATORS
from vecenv.slices.batched.slice import BatchedSlice
from vecenv.slices.generators import Generators
from vecenv.slices.hosted import HostedSlice
from vecenv.slices.plain import PlainSlice
from vecenv.slices.protocol import Context, Outbox, Slice
from vecenv.system.semaphores import fence
from vecenv.workers import registry
from vecenv.workers.factories import Factories, StateInProcess
from vecenv.workers.script import Script
from vecenv.workers.settings import Handles, WorkerSettings
from vecenv.workers.threads import restore_limit

# First-ready results are published in pieces of about this much work: each env by itself unless
# it is so cheap that a reply, or a batched slice's NumPy calls, would cost more than the wait.
_PIECE_NS = 4_000_000
# A worker that hands back all its envs at once has nothing to do while the policy runs. So a piece
# is at most half of them, unless that is less work than this.
_HALF_NS = 1_000_000

# Timing each env of a command costs about 2 us per env, so it is done only this often.
_SAMPLE_NS = 20_000_000
_SAMPLE_NS_PER_ENV = 500_000


def piece_size(num_envs: int, step_ns: int) -> int:
    size, half = max(1, _PIECE_NS // step_ns), (num_envs + 1) // 2
    return min(size, half) if half * step_ns >= _HALF_NS else size


class Worker:
    """Serves one channel. Without `settings` and `handles` it is inside the caller's process.

    Its first command is BUILD, which makes `_slice`, and its second ATTACH, which makes `_out`.
    """

    _factories: Factories
    _slice: Slice
    _out: ResultWriter

    def __init__(
        self,
        channel: ch.Channel,
        ids: range,
        script: Script | None,
        settings: WorkerSettings | None = None,
        handles: Handles | None = None,
    ) -> None:
        self._channel, self._words = channel, channel.words
        self._ids, self._script, self._settings = ids, script, settings
        self._wake: Any = handles.wake if handles else None
        self._gate: Any = handles.gate if handles else None
        self._outbox = Outbox(lambda reply: self._send(reply, 0, 0, False))
        self._built = self._attached = False
        self._piece = 1
        self._woke_at = 0
        self._replies_read = 0
        self._usual = False
        """Whether the command is the usual step, and has been nothing but a token so far."""
        self._next_sample = 0
        self._noted_files: set[str] = set()
        self._handlers: dict[int, Callable[[Any, bool], None]] = {
            ch.BUILD: self._build,
            ch.ATTACH: self._attach,
            ch.RESET: self._reset,
            ch.STEP: self._step,
            ch.CALL: self._call,
        }

    def serve(self) -> bool:
        """Run the next command, whose token has been counted. Returns False when told to close."""
        channel, words = self._channel, self._words
        number = words[SERVED]
        self._usual = channel.numbers[number % channel.capacity] != number + 1
        if self._usual:
            out, board = self._out, self._board.words
            # The parent sends it only when it has read all the replies so far.
            out.ticket, self._replies_read = board[TICKET], words[REPLIED]
            began = perf_counter_ns()
            if began < self._next_sample and self._gate is None and not self._generators.one_by_one:
                # What the rest comes to, unrolled: with cheap envs that is a twentieth of a step.
                out.bank = out.banks[board[BANK]]
                self._slice.step(self._ids, self._read_actions())
                words[BUSY_NS] += perf_counter_ns() - began
                self._publish()
                return True
            command = 0, ch.STEP, board[BANK], out.ticket, False, *NOTHING, self._replies_read
        else:
            at = channel.commands_at + number % channel.capacity * COMMAND.size
            command = COMMAND.unpack_from(channel.buffer, at)
        _, operation, bank, ticket, in_pieces, offset, length, self._replies_read = command
        if operation == ch.CLOSE:
            return False
        channel.to_parent.trim(self._replies_read)
        message = channel.to_worker.get(offset, length) if length else None
        gate = None
        if operation == ch.STEP or operation == ch.RESET:
            out, gate = self._out, self._gate
            out.bank, out.ticket = out.banks[bank], ticket
        if gate is not None:
            take_permit(gate, words)
        self._handlers[operation](message, in_pieces)
        if gate is not None:
            return_permit(gate, words)
        return True

    def _build(self, job: Build, _: bool) -> None:
        settings, script = self._settings, self._script
        if script is None:
            self._words[ACTIVITY] = ch.activity(ch.START)
            assert isinstance(job.recipe.store, Address)
            arrival.install(job.recipe.store)
            registry.install(job.recipe.registrations)
        ids = self._ids[:1] if job.hosted else self._ids
        self._generators = generators = Generators(ids, self._words, job.randomness)
        self._factories = factories = Factories(ids, job, script, generators)
        context = Context(
            self._ids, job, factories, settings is not None, self._words, self._outbox, generators
        )
        kind = HostedSlice if job.hosted else BatchedSlice if job.fast else PlainSlice
        self._slice, self._built = kind(context), True
        try:
            self._slice.build()
            factories.look()
        except StateInProcess as sign:
            self._tell_of(str(sign))
        generators.end_construction()
        if settings is not None:
            restore_limit(settings.threads)
        self._publish()

    def _attach(self, message: Attach, _: bool) -> None:
        self._words[ACTIVITY] = ch.activity(ch.ATTACH)
        self._buffers = buffers = Buffers(message.plan)
        if self._settings is None:
            buffers.attach(message.dense, message.sparse)
        else:
            dense = Segment(message.dense, buffers.layout.size)
            buffers.attach(dense, Segment(message.sparse, buffers.sparse_layout.size))
        try:
            buffers.reserve(self._ids)
        except OSError as error:
            self._outbox.open().failures.append(capture(self._ids.start, "start", error, seal))
        self._read_actions = buffers.actions.reader(self._ids)
        self._out = ResultWriter(buffers, self._ids, seal if self._settings else seal_or_keep)
        self._out.opaque.update(message.opaque)
        self._slice.attach(self._out, message.plan.autoreset_mode)
        self._board = buffers.board
        self._board.post(self._words[ch.INDEX], 0)
        self._attached = True
        self._publish()

    def _step(self, message: Step | None, in_pieces: bool) -> None:
        ids: Sequence[int] = self._ids
        if message is None and not in_pieces:
            actions = self._read_actions()
        else:
            ids, actions = self._find_actions(message, in_pieces)
        began, step = perf_counter_ns(), self._slice.step
        if began > self._next_sample:
            self._next_sample = began + max(_SAMPLE_NS, len(ids) * _SAMPLE_NS_PER_ENV)
            step = self._slice.step_timed
            self._generators.review()
            self._tell_of(self._factories.review())
        if self._generators.one_by_one:
            step = functools.partial(self._generators.step_each, step)
        if not in_pieces:
            step(ids, actions)
            self._words[BUSY_NS] += perf_counter_ns() - began
            self._publish()
            return
        start, count = 0, len(ids)
        while start < count:
            # A short remainder is not worth a reply of its own.
            stop = start + self._piece if count - start > 1.5 * self._piece else count
            began = perf_counter_ns()
            step(ids[start:stop], actions[start:stop])
            taken = perf_counter_ns() - began
            self._words[BUSY_NS] += taken
            size = piece_size(len(self._ids), taken // (stop - start) + 1)
            self._piece = min(size, 2 * self._piece)
            self._publish(start, stop, stop == count)
            start = stop

    def _find_actions(self, message: Step | None, in_pieces: bool) -> tuple[list[int], Any]:
        first, stop = self._ids.start, self._ids.stop
        if message and message.envs is not None:
            rows = np.array(message.envs)
        elif in_pieces:
            rows = (self._buffers.tickets[first:stop] == self._out.ticket).nonzero()[0] + first
        else:
            rows = np.arange(first, stop)
        ids = rows.tolist()
        loose: dict[int, Sequence[Any]] = {}
        if message and message.actions:
            loose = {k: [unseal(sent[env]) for env in ids] for k, sent in message.actions.items()}
        return ids, self._buffers.actions.read(rows, ids[0], len(ids), loose)

    def _reset(self, arguments: Reset, in_pieces: bool) -> None:
        if not in_pieces:
            self._timed_reset(arguments)
            self._slice.repeat(env for env in self._ids if env not in arguments)
            self._publish()
            return
        for k, env in enumerate(arguments):
            self._timed_reset({env: arguments[env]})
            self._publish(k, k + 1, k + 1 == len(arguments))

    def _timed_reset(self, arguments: Reset) -> None:
        start = perf_counter_ns()
        self._slice.reset(arguments)
        self._words[BUSY_NS] += perf_counter_ns() - start
        self._tell_of(self._factories.after_reset(arguments))

    def _tell_of(self, sign: str | None) -> None:
        if sign:
            self._outbox.open().sign = sign

    def _call(self, message: Call, _: bool) -> None:
        if message.purpose == "call":
            self._slice.call(message)
        elif message.purpose == "save":
            self._slice.save(message)
        else:
            self._slice.load(message)
        self._publish()

    def abandon(self, envs: Sequence[int], in_pieces: bool, ticket: int) -> None:
        """Answer the current command with a failure for each of its envs."""
        if self._attached:
            self._usual, self._out.ticket = True, ticket  # It may not have got as far as these.
            error = ResetNeeded("Ctrl-C broke into the envs, so their results are lost.")
            self._outbox.open().failures += [capture(env, "step", error, Kept) for env in envs]
            self._publish(0, len(envs) if in_pieces else 0)

    def close(self, stuck: int | None = None) -> None:
        if self._built:
            self._slice.close(stuck)

    def _publish(self, start: int = 0, stop: int = 0, last: bool = True) -> None:
        """Hand back the command's envs from `start` to `stop`, or answer it whole."""
        words, outbox = self._words, self._outbox
        words[ACTIVITY] = IDLE
        if self._attached and any(self._out.loose):
            outbox.open().loose = self._out.loose.take(self._ids)
        if self._usual and outbox.reply is None:
            self._channel.post_done()
            words[REPLIED], words[SERVED] = words[REPLIED] + 1, words[SERVED] + 1
            return
        if outbox.started and self._settings is not None:
            files = {path for each in SIMULATORS for path in each.files_of_envs(outbox.started)}
            outbox.open().leftovers = list(files - self._noted_files)
            self._noted_files |= files
        reply, outbox.reply, outbox.started = outbox.reply, None, []
        self._send(reply, start, stop, last)

    def _send(self, reply: Reply | None, start: int, stop: int, last: bool) -> None:
        channel, words = self._channel, self._words
        if self._usual:
            words[ch.REPLY_TICKET] = self._board.words[ANY_REPLY_TICKET] = self._out.ticket
            self._usual = False
        number, parcel = words[REPLIED], NOTHING
        if reply is not None:
            parcel = channel.to_parent.put(reply, number, self._replies_read)
            if parcel[1] > HUGE_BYTES:  # The next step then takes the way that trims.
                self._next_sample = 0
        at = channel.replies_at + number % channel.capacity * REPLY.size
        REPLY.pack_into(channel.buffer, at, start, stop, last, *parcel, perf_counter())
        channel.post_done()
        # Only now, or a worker that was stopped here would seem to owe nothing.
        words[REPLIED], words[SERVED] = number + 1, words[SERVED] + last
        if stop:
            self._count_finished(stop - start)

    def _count_finished(self, count: int) -> None:
        """Wake the parent, if these envs complete the batch that it is waiting for."""
        words, board = self._words, self._board
        words[ch.FINISHED] += count
        board.post(words[ch.INDEX], words[ch.FINISHED])
        fence()  # Of two workers, one sees the other's count.
        if (target := board.met()) and target != self._woke_at and self._wake is not None:
            self._woke_at = target
            self._wake.release()
