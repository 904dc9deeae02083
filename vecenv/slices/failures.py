"""What a worker does about an env that raises: record it, count it, tell the parent, and wait."""

import collections
import contextlib
import os
import pickle
import time
from collections.abc import Callable
from typing import Any

import gymnasium

from vecenv.pickling import Sealed
from vecenv.shm import channel as ch
from vecenv.shm.failures import Failure, capture
from vecenv.shm.messages import Reply
from vecenv.shm.restarts import Allowance, Restart
from vecenv.slices.protocol import Context
from vecenv.storage import log, recording

_UNRESOLVED = (ImportError, pickle.UnpicklingError, gymnasium.error.UnregisteredEnv)
_SPARE_REPLIES = 4  # What the ring of replies can always take beside the results.


class FailureHandler:
    """Reports the exceptions of a slice's envs, and grants those envs restarts.

    Each env has its own allowance, or one outage would cost as many restarts as it hit envs.
    """

    def __init__(self, context: Context, seal: Callable[[Any], Sealed]) -> None:
        self.restarts = context.job.restarts
        """The restarts of this worker and its envs, since the run began."""
        self._context, self._job, self._words = context, context.job, context.words
        self._seal = seal
        self._allowances: dict[int, tuple[Allowance, int]] = {}
        """For each env that has raised: its allowance, and the step at which it last did."""
        self._announced: collections.deque[int] = collections.deque()
        """The count of restarts in each reply that was sent ahead, and may not have been read."""

    def describe(self, env: int, operation: int, error: BaseException, runner: object) -> Failure:
        """The env's exception in a form that can be sent, with its recording if one is kept."""
        job = self._job
        failure = capture(env, ch.OPERATION_NAMES[operation], error, self._seal)
        failure = failure._replace(unresolved=isinstance(error, _UNRESOLVED))
        if not job.record_dir:
            return failure
        # An env that failed in construction has no log.
        entries = runner.entries() if isinstance(runner, log.Recorder) else b""
        try:
            path = recording.save(job.record_dir, job.recipe, env, str(failure), entries)
        except OSError as cause:
            self.disk_failed(cause)
            return failure
        return failure._replace(recording=path)

    def disk_failed(self, error: OSError) -> None:
        job = self._job
        self._context.outbox.open().unrecorded = str(error)
        # Not in the temporary folder, where another user could have taken the name meanwhile.
        if job.record_dir and job.log_dir:
            with contextlib.suppress(OSError):
                os.makedirs(job.log_dir, 0o700)

    def spend_restart(self, env: int) -> Restart | None:
        """The restart that this env may have, or None if it has none left."""
        allowance, before = self._allowances.get(env) or (Allowance(self._job.max_restarts), 0)
        steps = ch.steps_served(self._words, len(self._context.ids))
        self._allowances[env] = allowance, steps
        return allowance.spend(max(0, steps - before))

    def announce(self, restart: Restart, failure: Failure) -> None:
        """Report a restart at once if the parent is reading replies, or else with the results."""
        outbox, announced = self._context.outbox, self._announced
        self.restarts += 1
        reply = outbox.open()
        reply.recovered.append((self.restarts, restart, failure))
        while announced and announced[0] <= self._words[ch.LOGGED]:
            announced.popleft()
        if len(announced) < _SPARE_REPLIES:
            announced.append(self.restarts)
            outbox.send_ahead(Reply(recovered=reply.recovered))
            reply.recovered = []

    def pause(self, seconds: float) -> None:
        if seconds:
            self._words[ch.ACTIVITY] = ch.activity(ch.WAITING)  # No timeout applies to that.
            time.sleep(seconds)
