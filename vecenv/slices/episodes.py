"""Where each env's episode stands. Every kind of slice stores starts, ends and losses here."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.shm.messages import Reply
from vecenv.shm.records import EMPTY
from vecenv.shm.writer import ResultWriter
from vecenv.slices.protocol import Context
from vecenv.storage.checkpoint import Result

# Why an env's next step is not an ordinary one.
ENDED = 1  # It is due for a next-step autoreset.
LOST = 2  # It was rebuilt, and the caller may have yet to see the old episode end.
FLAGGED = 3  # Its flags are still set from the last step.
CUT = 4  # A checkpoint could not bring its episode back, and the caller has yet to see that end.


class Episodes:
    """Stores the starts, ends and losses of a slice's episodes, and knows what each env is due for.

    An env that is not in `due` has both its flags clear, so most steps need not write them.
    """

    def __init__(self, context: Context, out: ResultWriter, mode: AutoresetMode) -> None:
        self.same_step = mode is AutoresetMode.SAME_STEP
        self.due: dict[int, int] = {}
        self.last: dict[int, Any] = {}
        """Each env's latest observation."""
        self.unannounced: set[int] = set()
        """The rebuilt envs for which the caller has yet to see `info["restarted"]`."""
        self._next_step = mode is AutoresetMode.NEXT_STEP
        self._after_end = ENDED if self._next_step else FLAGGED
        self._out, self._outbox = out, context.outbox
        self._restartable = context.job.max_restarts > 0
        for env in context.ids if context.job.restarts else ():
            self.lose(env)

    def lose(self, env: int) -> None:
        """Note that the env was rebuilt, and its episode lost."""
        self.due[env] = LOST
        self.unannounced.add(env)

    def clear(self, env: int) -> None:
        """Clear the env's reward and flags, and whatever was due."""
        self._out.outcome(env, 0.0, False, False)
        self.due.pop(env, None)

    def begin(self, env: int, observation: Any, info: Any) -> None:
        """Store a first observation. The reward and flags stay, for a same-step autoreset."""
        restarted = env in self.unannounced
        self._store(env, observation, {**info, "restarted": True} if restarted else info)
        self.unannounced.discard(env)

    def end(self, env: int, observation: Any, terminated: bool, truncated: bool, info: Any) -> None:
        """Store an episode's last step, whose reward has been written."""
        if self.same_step:
            self._out.final(env, observation, info)
        else:
            self._store(env, observation, info)
        self.flag_end(env, terminated, truncated)

    def flag_end(self, env: int, terminated: bool, truncated: bool) -> None:
        """Complete an end whose other parts are stored. No crash or restart changes it after."""
        out = self._out
        out.terminated[env], out.truncated[env] = terminated, truncated
        self.due[env] = self._after_end
        if self._restartable:
            if any(overflow := out.overflow.take([env])):
                self._outbox.send_ahead(Reply(overflow))
            out.ended_in[env] = out.ticket

    def settle(self, env: int) -> bool:
        """Store what an ENDED, LOST or CUT env gives instead of a step. True means: reset it."""
        out = self._out
        if self.due[env] == LOST and out.ended_in[env] == out.ticket:
            self.due[env] = self._after_end  # It had really ended, in this very step.
            return self.same_step
        cut = self.due[env] == CUT
        if cut or (self.due[env] == LOST and not self._was_seen_to_end(env)):
            out.rewards[env] = 0.0
            observation = self.last[env] if cut else out.last_good_observation(env)
            self.end(env, observation, False, True, {"restarted": True})
            if not self.same_step:
                self.unannounced.discard(env)
            return self.same_step
        self.clear(env)
        return True

    def repeat(self, env: int) -> None:
        """Write the last observation again. The flags stay, and tell of an end that was missed.

        The old row won't do: it may be in another bank, or the caller may have changed it.
        """
        out = self._out
        if self.due.get(env) == LOST:
            out.outcome(env, 0.0, self._was_seen_to_end(env), False)
        out.infos.ids[env] = EMPTY
        if env in self.last:
            out.observation(env, self.last[env])
        else:
            out.repeat_backup(env)

    def save(self, env: int) -> dict[str, Any]:
        """Where the env's episode stands, for a checkpoint."""
        due, last = self.due.get(env), [self.last[env]] if env in self.last else []
        if due == LOST:  # Settled now, since a checkpoint does not hold the backup arrays.
            due = ENDED if self._was_seen_to_end(env) else CUT
            last = [self._out.last_good_observation(env)]
        announced, shape = env not in self.unannounced, self._out.reward_shape
        return {"due": due, "last": last, "announced": announced, "reward_shape": shape}

    def load(self, env: int, saved: dict[str, Any], lost: bool) -> None:
        """Take back what `save` returned. `lost` means that the episode could not be resumed."""
        self.clear(env)
        self.last.pop(env, None)
        self.unannounced.discard(env)
        if saved["reward_shape"]:
            self._out.reward(env, np.zeros(saved["reward_shape"]))
        if not saved["last"]:  # It had never been reset.
            return
        (self.last[env],) = saved["last"]
        if due := CUT if lost and saved["due"] != ENDED else saved["due"]:
            self.due[env] = due
        if lost or not saved["announced"]:
            self.unannounced.add(env)

    def publish(self, env: int, result: Result | None) -> None:
        """After `load`, write the last observation, with the result that a pool had queued."""
        out = self._out
        out.outcome(env, 0.0, self.due.get(env) == ENDED, False)
        self.repeat(env)
        if result is not None:
            out.outcome(env, out.reward(env, result.reward), result.terminated, result.truncated)
            out.infos.write(env, result.info)
            if result.final is not None:
                out.final(env, *result.final)

    def _was_seen_to_end(self, env: int) -> bool:
        return self._next_step and bool(self._out.backup_ended[env])

    def _store(self, env: int, observation: Any, info: Any) -> None:
        self._out.infos.write(env, info)
        self._out.observation(env, observation)  # Last, so that only a good result replaces one.
        self.last[env] = observation
