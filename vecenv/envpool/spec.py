"""A task's configuration and spaces, in both of EnvPool's flavours."""

from collections import namedtuple
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.settings import PoolSettings
from vecenv.validation import require

Players = namedtuple("Players", "env_id")


class EnvSpec:
    """What `make_spec` returns, and a pool's `spec`. The spaces are those of one env."""

    def __init__(
        self,
        settings: PoolSettings,
        observation_space: gym.Space,
        action_space: gym.Space,
    ) -> None:
        task, config = settings.task, settings.config
        self.id = task.id
        self.config: Any = namedtuple("Config", config)(**config)
        self.reward_threshold: float | None = config.get("reward_threshold")
        self.observation_space = task.observation_space(observation_space)
        self.action_space = task.action_space(action_space)
        self.gymnasium_observation_space = self.observation_space
        self.gymnasium_action_space = self.action_space
        self._info_spec = settings.info_spec

    def observation_spec(self) -> Any:
        """A named tuple of `dm_env` specs: the ids, the observation or its parts, and the infos."""
        space = self.observation_space
        parts = dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {"obs": space}
        env_id = _array_spec("env_id", np.int32, ())
        fields = {
            "env_id": env_id,
            "players": Players(env_id),
            **{name: _space_spec(name, part) for name, part in parts.items()},
            **{name: _array_spec(name, *field) for name, field in self._info_spec.items()},
        }
        return namedtuple("State", fields, rename=True)(*fields.values())

    def action_spec(self) -> Any:
        """The `dm_env` spec of one env's action."""
        return _space_spec("action", self.action_space)

    def __repr__(self) -> str:
        return f"EnvSpec({self.id!r}, {self.config})"


def _space_spec(name: str, space: gym.Space) -> Any:
    specs = require("dm_env.specs", "dm-control")
    if isinstance(space, gym.spaces.Box):
        return specs.BoundedArray(space.shape, space.dtype, space.low, space.high, name)
    if isinstance(space, gym.spaces.Discrete) and space.start == 0:
        dtype = np.int32 if name == "action" else space.dtype
        return specs.DiscreteArray(int(space.n), dtype, name)
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_space_spec(name, part) for part in space)
    if isinstance(space, gym.spaces.Dict):
        return {key: _space_spec(key, part) for key, part in space.items()}
    if space.shape is None:
        raise TypeError(f"dm_env has no spec for {name}'s space, {space}. Use make_gymnasium.")
    return specs.Array(space.shape, space.dtype, name)


def _array_spec(name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
    specs = require("dm_env.specs", "dm-control")
    if dtype is bool:
        return specs.Array(shape, dtype, name)
    whole = np.issubdtype(dtype, np.integer)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if whole else (-np.inf, np.inf)
    return specs.BoundedArray(shape, dtype, low, high, name)
