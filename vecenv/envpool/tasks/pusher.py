"""The reward of EnvPool's Pushers before v5, on Gymnasium's Pusher-v5."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

SWITCHES = ("reward_after_step", "weighted_reward_info")
"""EnvPool's options that are true in v5, and false before."""


class _OlderReward(gym.Wrapper):
    def __init__(self, env: gym.Env, options: dict[str, Any]) -> None:
        super().__init__(env)
        self._after_step, self._weighted = (options[name] for name in SWITCHES)
        self._dist_weight = options["dist_cost_weight"]
        self._near_weight = options["near_cost_weight"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._places = _places(observation)
        return observation, info

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        before, self._places = self._places, _places(observation)
        tip, pushed, goal = self._places if self._after_step else before
        dist, near = -math.dist(pushed, goal), -math.dist(pushed, tip) * self._near_weight
        info = {**info, "reward_dist": dist * self._dist_weight, "reward_near": near}
        reward = info["reward_dist"] + info["reward_ctrl"] + near
        if not self._weighted:  # EnvPool weights `reward_near` even so.
            info |= {"reward_dist": dist, "reward_ctrl": -np.square(action).sum()}
        return observation, reward, terminated, truncated, info


def with_reward(env_fn: Callable[[], gym.Env], options: dict[str, Any]) -> gym.Env:
    """The env, with the reward that EnvPool's `options` ask for."""
    env = env_fn()
    return env if all(options[name] for name in SWITCHES) else _OlderReward(env, options)


def _places(observation: np.ndarray) -> list[list[float]]:
    """Where the arm's tip, the object and the goal are."""
    return observation[-9:].reshape(3, 3).tolist()
