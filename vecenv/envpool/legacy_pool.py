"""The gym flavour of EnvPool 0.8 and earlier, as it was beside a gym older than 0.26."""

import sys
from types import ModuleType
from typing import Any

from gymnasium import Space, spaces

from vecenv.envpool.base import Rows
from vecenv.envpool.gymnasium_pool import GymnasiumEnvPool
from vecenv.envpool.settings import PoolSettings


class LegacyEnvPool(GymnasiumEnvPool):
    """A pool that returns (observations, rewards, done, info), with `TimeLimit.truncated` in info.

    `reset` returns only the observations, unless it was made with `gym_reset_return_info=True`.
    If the program has imported `gym`, the spaces are gym's, since such programs check their class.
    """

    reward_range = (-float("inf"), float("inf"))  # gym's wrappers read it.

    def __init__(self, settings: PoolSettings) -> None:
        super().__init__(settings)
        if theirs := sys.modules.get("gym.spaces"):
            self.observation_space = _converted(self.spec.observation_space, theirs)
            self.action_space = _converted(self.spec.action_space, theirs)
            self.single_observation_space = self.observation_space
            self.single_action_space = self.action_space

    def _present(self, batch: Rows) -> tuple:
        observations, rewards, terminated, truncated, info = super()._present(batch)
        info["TimeLimit.truncated"] = truncated
        return observations, rewards, terminated | truncated, info

    def _as_reset(self, presented: Any, return_info: bool) -> Any:
        return (presented[0], presented[-1]) if return_info else presented[0]


def _converted(space: Space, theirs: ModuleType) -> Space:
    """The same space as a class of old gym's module `theirs`, if EnvPool 0.8 had that kind."""
    if isinstance(space, spaces.Box):
        return theirs.Box(space.low, space.high, space.shape, space.dtype)
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return theirs.Discrete(int(space.n))
    if isinstance(space, spaces.Dict):
        return theirs.Dict([(key, _converted(part, theirs)) for key, part in space.items()])
    return space
