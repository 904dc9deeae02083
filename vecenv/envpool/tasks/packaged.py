"""The base of the task families whose envs come from a package, and need only another form."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecenv.envpool.tasks.task import Task, gym_env_fn, stacked
from vecenv.validation import require

NO_LIMIT = 2**31 - 1
"""EnvPool's `max_episode_steps` for a task that has none."""


class PackagedTask(Task):
    """A package's env. `defaults` are EnvPool's options, and any other goes to the env."""

    needs: tuple[str, str] | None = None
    """A package, and the extra that installs it."""
    conversion: Callable[[gym.Env], gym.Env] | None = None
    """The wrapper that gives the env's results EnvPool's form, if one is needed."""

    def __init__(
        self, task_id: str, env_id: str | EnvSpec, defaults: dict[str, Any], options: dict[str, Any]
    ) -> None:
        super().__init__(task_id, defaults | options, {})
        self.info_spec = {}
        self._env_id = env_id
        ours = {"max_episode_steps", "reward_threshold"} | ({"frame_stack"} & defaults.keys())
        self._given = {name: value for name, value in options.items() if name not in ours}

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        if self.needs and importlib.util.find_spec(self.needs[0]) is None:
            require(*self.needs)
        arguments = {"max_episode_steps": self.options["max_episode_steps"], **self._arguments()}
        env_fn = gym_env_fn(self._env_id, **arguments, **render)
        if self.conversion:
            env_fn = functools.partial(_wrap, self.conversion, env_fn)
        return stacked(env_fn, self.options.get("frame_stack", 1))

    def _arguments(self) -> dict[str, Any]:
        """The keywords for `gym.make`."""
        return self._given

    def observations(self, observations: Any) -> Any:
        if isinstance(observations, dict):
            return {key: self.observations(part) for key, part in observations.items()}
        return observations.astype(np.int32) if observations.dtype == np.int64 else observations


class Conversion(gym.Wrapper):
    """Converts in the worker what needs the env at hand, and drops infos that need pickling."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.observation(observation), self.info(observation, info)

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return self.observation(observation), *outcome, self.info(observation, info)

    def observation(self, observation: Any) -> Any:
        return observation

    def info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _order_keys(self, *keys: str) -> None:
        space: Any = self.env.observation_space
        self.observation_space = gym.spaces.Dict([(key, space[key]) for key in keys])


def unbounded(space: gym.Space) -> gym.spaces.Box:
    """A `Box` of the same shape and dtype, with no bounds."""
    assert isinstance(space, gym.spaces.Box)
    return gym.spaces.Box(-np.inf, np.inf, space.shape, space.dtype.type)


def _wrap(wrapper: Callable[[gym.Env], gym.Env], env_fn: Callable[[], gym.Env]) -> gym.Env:
    return wrapper(env_fn())
