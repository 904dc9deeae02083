"""Lets a rollout step a worker's envs, and read their results, without the parent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv.pickling import Sealed, seal, unseal
from vecenv.shm.buffers import HOME, Buffers
from vecenv.shm.channel import ACTIVITY, CLOSING, START, STEPS, activity
from vecenv.shm.failures import capture
from vecenv.shm.results import ResultReader, Results
from vecenv.shm.rollouts import RolloutFile
from vecenv.shm.writer import Overflow, ResultWriter
from vecenv.slices.protocol import Context


class Stepper:
    """Does in the worker what the parent does round a step: it writes actions, and reads rows.

    Args:
        context: That of the worker's slice.
        buffers: The shared arrays.
        out: The slice's writer.
        step: Steps all the slice's envs, given their actions.
    """

    def __init__(
        self,
        context: Context,
        buffers: Buffers,
        out: ResultWriter,
        step: Callable[[Sequence[Any]], None],
    ) -> None:
        assert context.job.rollout_file is not None
        self.context, self.plan = context, buffers.plan
        self.file = RolloutFile(context.job.rollout_file)
        self.is_running = False
        self._buffers, self._out, self._step = buffers, out, step
        self._reader = ResultReader(buffers, lambda env, what, sealed: unseal(sealed))
        self._ids, self._rows = np.array(context.ids), slice(context.ids.start, context.ids.stop)

    def run(self, function: Sealed, ticket: int) -> None:
        """Run a rollout's function, and put the reply in the outbox. None is no result to send."""
        context, first = self.context, self.context.ids.start
        context.words[ACTIVITY] = activity(START)  # Unpickling may import torch, which is no step.
        try:
            self.is_running = True
            if (returned := unseal(function)(self, ticket)) is not None:
                reply = context.outbox.open()
                reply.returns[first], reply.regions = seal(returned), self.file.regions
        except Exception as error:
            context.outbox.open().failures.append(capture(first, "policy", error, seal))
        self.is_running = False
        context.outbox.open().overflow = self.overflow

    @property
    def overflow(self) -> Overflow:
        """The pickled parts of each env's latest result, and all the infos' schemas."""
        return self._reader.overflow

    def absorb(self, overflow: Overflow) -> None:
        """Take in pickled parts of results."""
        self._reader.absorb(overflow)
        if self.is_running and self.context.job.max_restarts:
            self.file.note(overflow)

    def observations(self) -> Any:
        """A copy of the envs' latest observations."""
        arrays = [array[self._rows].copy() for array in self._out.banks[HOME]]
        return self._buffers.tree.join(arrays, ())

    def step(self, ticket: int, actions: Any) -> Results | None:
        """Step all the envs. None means that one has raised, or that the worker is to close.

        `ticket` must be the same if a replacement repeats the step, and differ from any other's.
        """
        out, slots = self._out, self._buffers.actions
        ids, words = self.context.ids, self.context.words
        out.bank, out.ticket = out.banks[HOME], ticket
        unpacked = slots.write(actions, self._rows, len(ids), check_shape=False)
        self._step(slots.read(self._rows, ids.start, len(ids), unpacked))
        words[STEPS] += 1
        if any(out.overflow):
            self.absorb(out.overflow.take(ids))
        reply = self.context.outbox.reply
        if words[CLOSING] or (reply is not None and reply.failures):
            return None
        return self._reader.read(self._ids, HOME, copy=True)
