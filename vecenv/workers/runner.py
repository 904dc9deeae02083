"""Runs commands on a slice of envs, in a worker process or in the caller's own."""

import functools
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from vecenv.mirror import arrival
from vecenv.mirror.store import Address
from vecenv.pickling import Kept, seal, seal_or_keep, unseal
from vecenv.shm import channel as ch
from vecenv.shm.buffers import Buffers
from vecenv.shm.channel import ACTIVITY, BUSY_NS, IDLE, STEP
from vecenv.shm.failures import capture
from vecenv.shm.messages import Attach, Build, Call, Reply, Reset, Step
from vecenv.shm.segment import Segment
from vecenv.shm.writer import ResultWriter
from vecenv.simulators import SIMULATORS
from vecenv.slices.batched.slice import BatchedSlice
from vecenv.slices.generators import Generators
from vecenv.slices.generators import Step as Stepping
from vecenv.slices.hosted import HostedSlice
from vecenv.slices.plain import PlainSlice
from vecenv.slices.protocol import Context, Outbox, Slice
from vecenv.workers import registry
from vecenv.workers.factories import Factories, StateInProcess
from vecenv.workers.script import Script
from vecenv.workers.settings import WorkerSettings
from vecenv.workers.stepper import Stepper
from vecenv.workers.threads import restore_limit

# A pool's results are published in pieces of about this much work: each env by itself, unless it
# is so cheap that a reply, or a batched slice's NumPy calls, would cost more than the wait.
_PIECE_NS = 4_000_000
# A worker that hands back all its envs at once has nothing to do while the policy runs. So a piece
# is at most half of them, unless that is less work than this.
_HALF_NS = 1_000_000

# Timing each env of a command costs about 2 us per env, so it is done only this often.
_SAMPLE_NS = 20_000_000
_SAMPLE_NS_PER_ENV = 500_000

Send = Callable[[Reply | None, int, int, bool], None]
"""Sends one reply: its message, if any; the start and stop of its piece among the command's envs,
or two zeros; and whether it is the command's last."""


def piece_size(num_envs: int, step_ns: int) -> int:
    """How many of a worker's envs to step before it publishes, if each takes `step_ns`."""
    size, half = max(1, _PIECE_NS // step_ns), (num_envs + 1) // 2
    return min(size, half) if half * step_ns >= _HALF_NS else size


class Runner:
    """The first command is BUILD, which makes the envs, and the second ATTACH, for the arrays.

    `script` is None in a fresh worker, and `settings` is None in the caller's process.
    """

    buffers: Buffers
    _slice: Slice
    _out: ResultWriter

    def __init__(
        self,
        ids: range,
        words: ch.Words,
        send: Send,
        script: Script | None,
        settings: WorkerSettings | None = None,
    ) -> None:
        self._ids, self._words, self._send = ids, words, send
        self._script, self._settings = script, settings
        self._outbox = Outbox(self._send_ahead)
        self._stepper: Stepper | None = None
        self._built = self._attached = False
        self._piece = 1
        self._next_sample = 0
        self._noted_files: set[str] = set()

    def run(self, operation: int, ticket: int, bank: int, in_pieces: bool, message: Any) -> None:
        """Carry out a command, and send its replies. The arguments are those of a `Command`."""
        if operation == STEP:
            self.step(ticket, bank, in_pieces, message)
        elif operation == ch.RESET:
            self._out.bank, self._out.ticket = self._out.banks[bank], ticket
            self._reset(message, in_pieces)
        elif operation == ch.CALL:
            self._call(ticket, message)
        elif operation == ch.BUILD:
            self._build(message)
        else:
            self._attach(message)

    def _build(self, job: Build) -> None:
        settings, script = self._settings, self._script
        if script is None:
            self._words[ACTIVITY] = ch.activity(ch.START)
            assert isinstance(job.recipe.store, Address)
            arrival.install(job.recipe.store)
            registry.install(job.recipe.registrations)
        ids = self._ids[:1] if job.hosted else self._ids
        self._generators = generators = Generators(ids, self._words, job.randomness)
        self._factories = factories = Factories(ids, job, script, generators)
        self._context = context = Context(
            self._ids, job, factories, settings is not None, self._words, self._outbox, generators
        )
        kind = HostedSlice if job.hosted else BatchedSlice if job.fast else PlainSlice
        self._slice, self._built = kind(context), True
        try:
            self._slice.build()
            factories.check_signs()
        except StateInProcess as sign:
            self._report_sign(str(sign))
        generators.end_construction()
        if settings is not None:
            restore_limit(settings.threads)
        self._publish()

    def _attach(self, message: Attach) -> None:
        self._words[ACTIVITY] = ch.activity(ch.ATTACH)
        self.buffers = buffers = Buffers(message.plan)
        buffers.attach(
            _opened(message.dense, buffers.layout.size),
            _opened(message.sparse, buffers.sparse_layout.size),
        )
        try:
            buffers.reserve(self._ids)
        except OSError as error:
            self._outbox.open().failures.append(capture(self._ids.start, "start", error, seal))
        self._read_actions = buffers.actions.reader(self._ids)
        self._out = ResultWriter(buffers, self._ids, seal if self._settings else seal_or_keep)
        self._out.opaque.update(message.opaque)
        self._slice.attach(self._out, message.plan.autoreset_mode)
        buffers.board.post(self._words[ch.INDEX], 0)
        if self._context.job.rollout_file:
            self._stepper = Stepper(self._context, buffers, self._out, self._step_all)
        self._attached = True
        self._publish()

    def step(self, ticket: int, bank: int, in_pieces: bool, message: Step | None) -> None:
        """`run`, for a STEP command."""
        out = self._out
        out.bank, out.ticket = out.banks[bank], ticket
        ids: Sequence[int]
        if message is None and not in_pieces:
            ids, actions = self._ids, self._read_actions()
        else:
            ids, actions = self._find_actions(message, in_pieces)
        step: Stepping
        began, step = perf_counter_ns(), self._slice.step
        if began > self._next_sample or self._generators.one_by_one:
            step = self._way_to_step(began, len(ids))
        if in_pieces:
            self._step_in_pieces(step, ids, actions)
        else:
            step(ids, actions)
            self._words[BUSY_NS] += perf_counter_ns() - began
            self._publish()

    def _step_all(self, actions: Sequence[Any]) -> None:
        """One step of a rollout."""
        began = perf_counter_ns()
        self._way_to_step(began, len(self._ids))(self._ids, actions)
        self._words[BUSY_NS] += perf_counter_ns() - began

    def _way_to_step(self, now: int, count: int) -> Stepping:
        """What takes the next step of `count` envs. Now and then that step is timed and watched."""
        step = self._slice.step
        if now > self._next_sample:
            self._next_sample = now + max(_SAMPLE_NS, count * _SAMPLE_NS_PER_ENV)
            step = self._slice.step_timed
            self._generators.review()
            self._report_sign(self._factories.review())
        if self._generators.one_by_one:
            return functools.partial(self._generators.step_each, step)
        return step

    def _step_in_pieces(self, step: Callable, ids: Sequence[int], actions: Sequence[Any]) -> None:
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

    def _find_actions(
        self, message: Step | None, in_pieces: bool
    ) -> tuple[list[int], Sequence[Any]]:
        """The envs that the current command steps, and their actions."""
        first, stop = self._ids.start, self._ids.stop
        if message and message.envs is not None:
            rows = np.array(message.envs)
        elif in_pieces:
            rows = (self.buffers.tickets[first:stop] == self._out.ticket).nonzero()[0] + first
        else:
            rows = np.arange(first, stop)
        ids = rows.tolist()
        overflow: dict[int, Sequence[Any]] = {}
        if message and message.actions:
            overflow = {
                k: [unseal(sent[env]) for env in ids] for k, sent in message.actions.items()
            }
        return ids, self.buffers.actions.read(rows, ids[0], len(ids), overflow)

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
        self._report_sign(self._factories.after_reset(arguments))

    def _report_sign(self, sign: str | None) -> None:
        """Tell the parent of a sign, if there is one, that the envs cannot share a process."""
        if sign:
            self._outbox.open().sign = sign

    def _call(self, ticket: int, message: Call) -> None:
        if message.purpose in ("call", "item"):
            self._slice.call(message)
        elif self._stepper and message.purpose == "rollout":
            self._stepper.run(message.calls[self._ids.start], ticket)
        elif message.purpose == "save":
            self._slice.save(message)
        else:
            self._slice.load(message)
        self._publish(0, int(message.purpose == "item"))  # As a piece, an item wakes the parent.

    def _send_ahead(self, reply: Reply) -> None:
        if self._stepper and reply.overflow:
            self._stepper.absorb(reply.overflow)
            if self._stepper.is_running:  # The parent may be learning, and would not make room.
                return
        self._send(reply, 0, 0, False)

    def abandon(self, envs: Sequence[int], in_pieces: bool) -> None:
        """Answer a command that Ctrl-C broke into, with a failure for each of its envs."""
        error = ResetNeeded("Ctrl-C broke into the envs, so their results are lost.")
        self._outbox.open().failures += [capture(env, "step", error, Kept) for env in envs]
        self._publish(0, len(envs) if in_pieces else 0)

    def close(self, stuck: int | None = None) -> None:
        """Close the envs, and last the one that was stuck."""
        if self._built:
            self._slice.close(stuck)

    def _publish(self, start: int = 0, stop: int = 0, last: bool = True) -> None:
        """Send what the outbox holds, with a piece of the command's envs or as its only answer."""
        outbox = self._outbox
        self._words[ACTIVITY] = IDLE
        if self._attached and any(self._out.overflow):
            outbox.open().overflow = overflow = self._out.overflow.take(self._ids)
            if self._stepper:
                self._stepper.absorb(overflow)
        reply = outbox.reply
        if reply is not None:
            if outbox.started and self._settings is not None:
                files = {path for each in SIMULATORS for path in each.files_of_envs(outbox.started)}
                reply.leftovers = list(files - self._noted_files)
                self._noted_files |= files
            outbox.reply, outbox.started = None, []
        self._send(reply, start, stop, last)


def _opened(segment: Segment | str, size: int) -> Segment:
    return Segment(segment, size) if isinstance(segment, str) else segment
