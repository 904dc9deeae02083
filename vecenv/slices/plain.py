"""Resets and steps a slice of ordinary Gymnasium envs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

from gymnasium.vector import AutoresetMode
from numpy import False_, float32, float64, ndarray

from vecenv.pickling import Sealed, unseal
from vecenv.shm.channel import ACTIVITY, RESET, STEP, activity
from vecenv.shm.checks import scalar
from vecenv.shm.records import EMPTY
from vecenv.shm.writer import ResultWriter
from vecenv.slices.envs import Host
from vecenv.storage.recording import note_actions

# Why an env's next step is not an ordinary one.
ENDED = 1  # It is due for a next-step autoreset.
LOST = 2  # It was rebuilt, and the caller has yet to see the old episode end.
FLAGGED = 3  # Its flags are still set from the last step.

_FLOATS = frozenset({float, float64, float32})
_RESETTING = activity(RESET, 0)


class EnvSlice(Host):
    """An env that raises fails alone: the rest of the command still runs."""

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        self.out = out
        self._next_step = mode is AutoresetMode.NEXT_STEP
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._due: dict[int, int] = dict.fromkeys(self.ids, LOST) if self._job.restarts else {}
        self._reset_seconds = 0.0
        self._last: dict[int, Any] = {}
        """What each env last returned, from which `repeat` writes it again."""
        self._locals = (
            self.runners, self._due, self._last, self._words, activity(STEP, 0),
            out.rewards, out.infos, out.plain_shape, out.plain_dtype,
        )  # fmt: skip

    def step(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        # Flat, with everything in locals and no store that can be left out: the checks and stores
        # here are a tenth of a CartPole step. An env that is not in `due` has both flags clear.
        runners, due, last, words, stepping, rewards, infos, shape, dtype = self._locals
        rows: Any = shape is not None and self.out.bank[0]
        if self._job.log_dir and self._note_together(ids, actions):
            runners = self.envs
        held: dict[int, dict] = {}
        hold = infos.flat
        for env, action in zip(ids, actions):  # noqa: B905
            try:
                if env in due and self._step_specially(env):
                    continue
                words[ACTIVITY] = stepping + env
                observation, reward, terminated, truncated, info = runners[env].step(action)
                rewards[env] = reward if type(reward) in _FLOATS else scalar("reward", reward)
                if (terminated is not False and terminated is not False_) or (
                    truncated is not False and truncated is not False_
                ):
                    terminated = scalar("terminated", terminated)
                    truncated = scalar("truncated", truncated)
                    if terminated or truncated:
                        self._end(env, observation, terminated, truncated, info)
                        continue
                if hold and type(info) is dict:
                    held[env] = info.copy()
                elif infos.used or info or type(info) is not dict:
                    infos.write(env, info)
                if (
                    type(observation) is ndarray
                    and observation.shape == shape
                    and observation.dtype == dtype
                ):
                    rows[env] = observation
                else:
                    self.out.observation(env, observation)
                last[env] = observation
            except Exception as error:
                held.pop(env, None)
                self._step_failed(env, error)
        if held and not infos.write_all(held.values()):
            for env, info in held.items():
                try:
                    infos.write(env, info)
                except Exception as error:
                    self._step_failed(env, error)

    def _note_together(self, ids: Sequence[int], actions: Any) -> bool:
        """Log a whole batch of actions, if it allows that. A reset empties a log again."""
        numeric = type(actions) is ndarray and actions.dtype.kind in "iuf"
        if not numeric or len(self.envs) < len(self.ids):
            return False
        note_actions(map(self.runners.__getitem__, ids), actions)
        return True

    def step_timed(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        """`step`, noting what each env takes. An autoreset counts as a reset only."""
        for env, action in zip(ids, actions, strict=True):
            stepping = self._due.get(env, FLAGGED) == FLAGGED
            resetting, start = self._reset_seconds, perf_counter()
            self.step((env,), (action,))
            if stepping:
                self.out.step_time(env, perf_counter() - start - self._reset_seconds + resetting)

    def _step_failed(self, env: int, error: Exception) -> None:
        operation = RESET if self._words[ACTIVITY] == _RESETTING + env else STEP
        while self._recover(env, operation, error):
            self._due[env] = LOST
            try:
                self._step_specially(env)
                return
            except Exception as again:
                operation, error = RESET, again

    def _step_specially(self, env: int) -> bool:
        """Deal with what is due, and say whether that took the place of the step."""
        out, why = self.out, self._due[env]
        if why == FLAGGED:
            out.outcome(env, 0.0, False, False)
            del self._due[env]
            return False
        if why == LOST and not (self._next_step and out.backup_ended[env]):
            out.rewards[env] = 0.0
            self._end(env, out.last_good_observation(env), False, True, {"restarted": True}, True)
        else:
            out.outcome(env, 0.0, False, False)
            self._begin(env, {}, why == LOST)
        return True

    def _end(
        self,
        env: int,
        observation: Any,
        terminated: bool,
        truncated: bool,
        info: Any,
        lost: bool = False,
    ) -> None:
        if self._same_step:
            self.out.final(env, observation, info)
            self._begin(env, {}, lost)
        else:
            self._publish(env, observation, info)
        self._flag_end(env, terminated, truncated)

    def _flag_end(self, env: int, terminated: bool, truncated: bool) -> None:
        self.out.terminated[env], self.out.truncated[env] = terminated, truncated
        self._due[env] = ENDED if self._next_step else FLAGGED

    def _begin(self, env: int, arguments: dict[str, Any], lost: bool) -> None:
        self._words[ACTIVITY] = _RESETTING + env
        if env in self._fresh_seeds:
            fresh = self._fresh_seeds.pop(env)
            if arguments.get("seed") is None:
                arguments = {**arguments, "seed": fresh}
        if env not in self._started:
            self._started.add(env)
            self.changed.append(env)
        start = perf_counter()
        observation, info = self.runners[env].reset(**arguments)
        taken = perf_counter() - start
        self._reset_seconds += taken
        self.out.reset_time(env, taken)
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
                    # Left out if there are none: SB3 allows a `reset` without that argument.
                    given = {} if options is None else {"options": unseal(options)}
                    self._begin(env, {"seed": seed, **given}, lost)
                    break
                except Exception as error:
                    if not self._recover(env, RESET, error):
                        break
                    lost, seed = True, None  # The same seed might fail again: derive a new one.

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
