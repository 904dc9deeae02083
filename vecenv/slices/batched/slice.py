"""The slice that steps its envs together if it knows them, and hands them to a plain one if not."""

import itertools
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

from gymnasium.vector import AutoresetMode
from numpy import ndarray

from vecenv.shm.messages import Call, Reset
from vecenv.shm.writer import ResultWriter
from vecenv.slices.batched.batch import Batch
from vecenv.slices.batched.layer import Unbatchable
from vecenv.slices.batched.results import BatchWriter
from vecenv.slices.batched.stack import Stack
from vecenv.slices.plain import PlainSlice
from vecenv.slices.protocol import Context
from vecenv.storage.log import note_actions


class BatchedSlice:
    """A `Slice`. The envs are real ones, with all their state, and their own code resets them.

    So the plain slice can take any step: an env's first, one of too few envs, or all that follow a
    `set_attr` that has made the envs differ.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._plain = context, PlainSlice(context)
        self._envs = self._plain.envs
        self._stack: Stack | None = None
        self._examined_at = -1
        """What `Envs.changes` was at the last look."""
        self._unsettled = False

    def build(self) -> None:
        self._plain.build()
        self._examine()

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        self._plain.attach(out, mode)
        self._out, self._episodes = out, self._plain.episodes
        self._writer = BatchWriter(out)

    def reset(self, arguments: Reset) -> None:
        self._plain.reset(arguments)

    def repeat(self, ids: Iterable[int]) -> None:
        self.settle()
        self._plain.repeat(ids)

    def call(self, message: Call) -> None:
        self.settle()
        self._plain.call(message)
        self._examine()

    def save(self, message: Call) -> None:
        self.settle()
        self._plain.save(message)

    def load(self, message: Call) -> None:
        self.settle()
        self._plain.load(message)
        self._examine()

    def close(self, stuck: int | None = None) -> None:
        self._plain.close(stuck)

    def settle(self) -> None:
        """Make the real objects and `Episodes.last` whole. Whatever reads them calls this first."""
        if self._stack is None or not self._unsettled:
            return
        self._unsettled = False
        self._stack.settle()
        last = self._episodes.last
        for env, batch in last.items():
            if type(batch) is Batch:
                last[env] = batch.observations[batch.row(env)]

    def _examine(self) -> None:
        self.settle()
        self._stack, self._examined_at = None, self._envs.changes
        reply = self._context.outbox.open()
        try:
            self._stack = self._new_stack()
            reply.kind, reply.reason = self._stack.kind, ""
        except Unbatchable as reason:
            reply.kind, reply.reason = "plain", str(reason)

    def _new_stack(self) -> Stack:
        ids, instances = self._context.ids, self._envs.instances
        if len(instances) < len(ids):
            raise Unbatchable("an env could not be built")
        stack = Stack({env: instances[env] for env in ids}, exposed=not self._context.in_worker)
        if len(ids) < stack.fewest:
            raise Unbatchable(f"too few envs: these gain from {stack.fewest} in a worker")
        return stack

    def _stack_for(self, ids: Sequence[int]) -> Stack | None:
        if self._examined_at != self._envs.changes:
            self._examine()
        stack = self._stack
        return stack if stack and len(ids) >= stack.fewest and stack.ready(ids) else None

    def step(self, ids: Sequence[int], actions: Any) -> None:
        stack = self._stack_for(ids)
        if stack is None:
            self._plain.step(ids, actions)
        else:
            self._step_together(stack, ids, actions)

    def step_timed(self, ids: Sequence[int], actions: Any) -> None:
        plain, stack = self._plain, self._stack_for(ids)
        if stack is None:
            plain.step_timed(ids, actions)
            return
        resetting, start = plain.reset_seconds, perf_counter()
        if stepped := self._step_together(stack, ids, actions):
            taken = perf_counter() - start - plain.reset_seconds + resetting
            self._out.share_step_time(stepped, taken)

    def _step_together(self, stack: Stack, ids: Sequence[int], actions: Any) -> Sequence[int]:
        """Returns the envs that took a step."""
        batch = Batch(ids, actions, self._context.words, {})
        if due := self._episodes.due:
            mine = due if len(ids) == len(self._context.ids) else due.keys() & ids
            if done := [*filter(self._plain.do_what_is_due, sorted(mine))]:
                batch.leave_out(done)
                if not batch.ids:
                    return ()
        if self._context.job.log_dir is not None:
            self._record(batch.ids, batch.actions)
        self._unsettled = True
        stack.step(batch)
        if batch.ids:
            self._writer.write(batch)
            # The batch stands for its observations: taking their rows would cost more.
            self._episodes.last.update(zip(batch.ids, itertools.repeat(batch)))
        if batch.terminated or batch.truncated:
            self._end_episodes(batch)
        for env, error in sorted(batch.errors.items()) if batch.errors else ():
            self._plain.step_failed(env, error)
        return batch.ids

    def _record(self, ids: Sequence[int], actions: Any) -> None:
        recorders = [self._envs.runners[env] for env in ids]
        if type(actions) is ndarray and actions.dtype.kind in "iuf":
            note_actions(recorders, actions)
        else:
            for recorder, action in zip(recorders, actions, strict=True):
                recorder.note_action(action)

    def _end_episodes(self, batch: Batch) -> None:
        episodes = self._episodes
        ended = sorted(batch.terminated | batch.truncated)
        for env in ended:
            try:
                if episodes.same_step:
                    row = batch.row(env)
                    self._out.final(env, batch.observations[row], batch.info(row))
                episodes.flag_end(env, env in batch.terminated, env in batch.truncated)
            except Exception as error:
                batch.errors[env] = error
        if episodes.same_step:
            for env in ended:  # Only now, so that a crash in a reset loses no ending.
                if env not in batch.errors:
                    self._plain.start_episode(env)
