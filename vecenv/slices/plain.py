"""Resets and steps any Gymnasium envs, one after another."""

import sys
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from gymnasium.vector import AutoresetMode
from numpy import False_, float32, float64, ndarray

from vecenv.pickling import unseal
from vecenv.shm.channel import ACTIVITY, RESET, STEP, activity
from vecenv.shm.checks import scalar
from vecenv.shm.messages import RESUMED, Call, Report, Reset
from vecenv.shm.writer import ResultWriter
from vecenv.slices.envs import Envs
from vecenv.slices.episodes import FLAGGED, Episodes
from vecenv.slices.joint import refuse_multi_agent
from vecenv.slices.old_gym import adapted
from vecenv.slices.protocol import Context
from vecenv.slices.resuming import Resumer
from vecenv.slices.settings import AUTORESET_OPTIONS, noted
from vecenv.storage.log import note_actions

_FLOATS = frozenset({float, float64, float32})


class PlainSlice:
    """A `Slice` that steps its envs one by one. A `BatchedSlice` also uses its other members."""

    def __init__(self, context: Context) -> None:
        self.envs = Envs(context, context.ids, make_env)
        self.reset_seconds = 0.0
        """The time spent in resets so far."""
        self._context, self._words = context, context.words
        self._records = context.job.log_dir is not None

    def build(self) -> None:
        self.envs.build(self._describe)

    def _describe(self) -> Report:
        first = self.envs.instances[self._context.ids.start]
        common = (first.observation_space, first.action_space)
        spaces, names = {}, {}
        for env, instance in self.envs.instances.items():
            pair = (instance.observation_space, instance.action_space)
            if instance is first or self._context.job.all_spaces or pair != common:
                spaces[env] = pair
            inner = getattr(instance, "unwrapped", instance)
            spec = getattr(inner, "spec", None)
            names[env] = sys.intern(str(spec.id) if spec else _name(inner))
        metadata = dict(getattr(first, "metadata", {}))
        return Report(spaces, metadata, getattr(first, "render_mode", None), names)

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        self._out = out
        self.episodes = episodes = Episodes(self._context, out, mode)
        self._resumer = Resumer(self._context, self.envs, episodes)
        self._locals = (
            self.envs.runners, episodes.due, episodes.last, self._words, activity(STEP, 0),
            out.rewards, out.infos, out.leaf_shape, out.leaf_dtype,
        )  # fmt: skip

    def step(self, ids: Sequence[int], actions: Any) -> None:
        # Flat, with everything in locals and no store that can be left out: the checks and stores
        # here are a tenth of a CartPole step.
        runners, due, last, words, stepping, rewards, infos, shape, dtype = self._locals
        rows: Any = None if shape is None else self._out.bank[0]
        if self._records and type(actions) is ndarray and actions.dtype.kind in "iuf":
            note_actions(map(runners.__getitem__, ids), actions)  # A reset empties a log again.
            runners = self.envs.instances
        held: dict[int, dict] = {}
        hold = infos.flat
        for env, action in zip(ids, actions):  # noqa: B905
            if env in due and self.do_what_is_due(env):
                continue
            try:
                words[ACTIVITY] = stepping + env
                observation, reward, terminated, truncated, info = runners[env].step(action)
                rewards[env] = reward if type(reward) in _FLOATS else self._out.reward(env, reward)
                if (terminated is not False and terminated is not False_) or (
                    truncated is not False and truncated is not False_
                ):
                    terminated = scalar("terminated", terminated)
                    truncated = scalar("truncated", truncated)
                    if terminated or truncated:
                        self.episodes.end(env, observation, terminated, truncated, info)
                        if self.episodes.same_step:
                            self.start_episode(env)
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
                    self._out.observation(env, observation)
                last[env] = observation
            except Exception as error:
                held.pop(env, None)
                self.step_failed(env, error)
        if held and not infos.write_all(held.values()):
            for env, info in held.items():
                try:
                    infos.write(env, info)
                except Exception as error:
                    self.step_failed(env, error)

    def step_timed(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        """`step`, noting each env's time. An autoreset counts as a reset and not as a step."""
        for env, action in zip(ids, actions, strict=True):
            stepping = self.episodes.due.get(env, FLAGGED) == FLAGGED
            resetting, start = self.reset_seconds, perf_counter()
            self.step((env,), (action,))
            if stepping:
                self._out.step_time(env, perf_counter() - start - self.reset_seconds + resetting)

    def do_what_is_due(self, env: int) -> bool:
        """Serve an env in `episodes.due`. Returns whether that took the place of its step."""
        if self.episodes.due[env] == FLAGGED:
            self.episodes.clear(env)
            return False
        if self.episodes.settle(env):
            self.start_episode(env)
        return True

    def step_failed(self, env: int, error: Exception) -> None:
        if self.envs.recover(env, STEP, error):
            self.episodes.lose(env)
            self.do_what_is_due(env)

    def start_episode(self, env: int, reset: Reset | None = None) -> None:
        """Reset an env, with its arguments in `reset` or automatically. Rebuild it if need be."""
        arguments: dict[str, Any] = {}
        options, settings = None, self._context.job.settings.get(env)
        if reset is not None:
            arguments["seed"], options = reset[env]
        while True:
            try:
                if options is not None:  # SB3 allows a `reset` without that argument.
                    arguments["options"] = unseal(options)
                given = arguments.get("options")
                # `evaluate` asks for the automatic resets' options by their setting's name.
                if reset is None or (isinstance(given, dict) and AUTORESET_OPTIONS in given):
                    arguments.pop("options", None)
                    if settings and (automatic := noted(settings, AUTORESET_OPTIONS)):
                        arguments["options"] = automatic
                start = perf_counter()
                observation, info = self.envs.reset(env, **arguments)
                taken = perf_counter() - start
                self.reset_seconds += taken
                self._out.reset_time(env, taken)
                self.episodes.begin(env, observation, info)
                return
            except Exception as error:
                if not self.envs.recover(env, RESET, error):
                    return
                self.episodes.unannounced.add(env)
                arguments.pop("seed", None)  # It might fail again. The env gets a derived one.

    def reset(self, arguments: Reset) -> None:
        for env, (_, options) in arguments.items():
            if options == RESUMED:
                self._resumer.publish(env)
            else:
                self.episodes.clear(env)
                self.start_episode(env, arguments)

    def repeat(self, ids: Iterable[int]) -> None:
        for env in ids:
            try:
                self.episodes.repeat(env)
            except Exception as error:
                self.envs.fail(env, RESET, error)

    def call(self, message: Call) -> None:
        self.envs.call(message)

    def save(self, message: Call) -> None:
        self._resumer.save(message)

    def load(self, message: Call) -> None:
        self._resumer.load(message)

    def close(self, stuck: int | None = None) -> None:
        self.envs.close(stuck)


def _name(core: Any) -> str:
    """An env's name. PettingZoo has that in the metadata, and calls all its classes raw_env."""
    return str(getattr(core, "metadata", {}).get("name", type(core).__name__))


def make_env(factory: Callable[[], Any]) -> Any:
    env = factory()
    refuse_multi_agent(env)
    if not all(hasattr(env, name) for name in ("observation_space", "action_space", "step")):
        raise TypeError(f"A factory must return a Gymnasium env; this one gave {env!r}.")
    return adapted(env)
