"""Resets and steps a slice of ordinary Gymnasium envs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode
from numpy import ndarray

from vecenv.pickling import Sealed, unseal
from vecenv.shm.channel import ACTIVITY, RESET, STEP, activity
from vecenv.shm.checks import scalar
from vecenv.shm.records import EMPTY
from vecenv.shm.writer import ResultWriter
from vecenv.workers.hosting import Host

# Why an env's next step is not an ordinary one.
ENDED = 1  # It is due for a next-step autoreset.
LOST = 2  # It was rebuilt, and the caller has yet to see the old episode end.


class EnvSlice(Host):
    """An env that raises fails alone: the rest of the command still runs."""

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        self.out = out
        self._next_step = mode is AutoresetMode.NEXT_STEP
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._due: dict[int, int] = dict.fromkeys(self.ids, LOST) if self._job.restarts else {}
        self._last: dict[int, Any] = {}
        """What each env last returned, from which `repeat` writes it again."""
        only = out.tree.leaves[0] if out.tree.is_leaf and out.tree.arrays else None
        self._plain_form = (only.shape, only.dtype) if only else (None, None)

    def step(self, ids: Iterable[int], actions: Sequence[Any]) -> None:
        # Flat, with everything in locals: each call made here costs 1% of a CartPole step.
        out, runners, due, last, words = self.out, self.runners, self._due, self._last, self._words
        rewards, terminations, truncations = out.rewards, out.terminated, out.truncated
        write_info, info_ids = out.infos.write, out.infos.ids
        shape, dtype = self._plain_form
        rows: Any = None if shape is None else out.bank[0]
        stepping = activity(STEP, 0)
        for env, action in zip(ids, actions, strict=False):
            try:
                if env in due:
                    self._step_specially(env)
                    continue
                words[ACTIVITY] = stepping + env
                observation, reward, terminated, truncated, info = runners[env].step(action)
                rewards[env] = reward if type(reward) is float else scalar("reward", reward)
                if terminated is False and truncated is False:
                    terminations[env] = truncations[env] = False
                else:
                    terminations[env] = terminated = scalar("terminated", terminated)
                    truncations[env] = truncated = scalar("truncated", truncated)
                    if terminated or truncated:
                        self._end(env, observation, info)
                        continue
                if type(info) is dict and not info:
                    info_ids[env] = EMPTY
                else:
                    write_info(env, info)
                if (
                    type(observation) is ndarray
                    and observation.shape == shape
                    and observation.dtype == dtype
                ):
                    rows[env] = observation
                else:
                    out.observation(env, observation)
                last[env] = observation
            except Exception as error:
                self._step_failed(env, error)

    def _step_failed(self, env: int, error: Exception) -> None:
        operation = RESET if self._words[ACTIVITY] == activity(RESET, env) else STEP
        while self._recover(env, operation, error):
            self._due[env] = LOST
            try:
                self._step_specially(env)
                return
            except Exception as again:
                operation, error = RESET, again

    def _step_specially(self, env: int) -> None:
        out = self.out
        lost = self._due[env] == LOST
        if lost and not (self._next_step and out.backup_ended[env]):
            del self._due[env]
            out.outcome(env, 0.0, False, True)
            self._end(env, out.last_good_observation(env), {"restarted": True}, lost)
        else:
            out.outcome(env, 0.0, False, False)
            self._begin(env, {}, lost)

    def _end(self, env: int, observation: Any, info: Any, lost: bool = False) -> None:
        if self._same_step:
            self.out.final(env, observation, info)
            self._begin(env, {}, lost)
            return
        self._publish(env, observation, info)
        if self._next_step:
            self._due[env] = ENDED

    def _begin(self, env: int, arguments: dict[str, Any], lost: bool) -> None:
        self._words[ACTIVITY] = activity(RESET, env)
        if env in self._fresh_seeds:
            fresh = self._fresh_seeds.pop(env)
            if arguments.get("seed") is None:
                arguments = {**arguments, "seed": fresh}
        if env not in self._started:
            self._started.add(env)
            self.changed = True
        observation, info = self.runners[env].reset(**arguments)
        self._due.pop(env, None)
        self._publish(env, observation, {**info, "restarted": True} if lost else info)

    def _publish(self, env: int, observation: Any, info: Any) -> None:
        self.out.infos.write(env, info)
        self.out.observation(env, observation)  # Last, so that only a good result replaces one.
        self._last[env] = observation

    def reset(self, arguments: dict[int, tuple[int | None, Sealed | None]]) -> None:
        for env, (seed, options) in arguments.items():
            if seed is not None:
                self._job.seeds[env] = seed
            self.out.outcome(env, 0.0, False, False)
            lost = self._due.get(env) == LOST
            while True:
                try:
                    given = None if options is None else unseal(options)
                    self._begin(env, {"seed": seed, "options": given}, lost)
                    break
                except Exception as error:
                    if not self._recover(env, RESET, error):
                        break
                    lost = True

    def repeat(self, ids: Iterable[int]) -> None:
        """Write the last observations again, for the envs that a partial reset leaves alone.

        The old rows won't do: they may be in another bank, or the caller may have changed them.
        """
        out = self.out
        for env in ids:
            lost = self._due.get(env) == LOST
            ended = bool(out.backup_ended[env]) if lost else env in self._due
            out.outcome(env, 0.0, ended and self._next_step, False)
            out.infos.ids[env] = EMPTY
            try:
                if env in self._last:
                    out.observation(env, self._last[env])
                else:
                    out.repeat_backup(env)
            except Exception as error:
                self.fail(env, RESET, error)
