"""Toy text: Gymnasium's envs, and two that it lacks."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecenv.envpool.tasks.packaged import NO_LIMIT, Conversion, PackagedTask
from vecenv.validation import whole_number

_CLIFF = {"max_episode_steps": NO_LIMIT, "is_slippery": False}
_BLACKJACK = {"max_episode_steps": NO_LIMIT, "natural": False, "sab": True}
# Gymnasium 1.3 replaced v3 with v4, which differs only in options that EnvPool lacks.
_TAXI = "Taxi-v3" if "Taxi-v3" in gym.registry else "Taxi-v4"

IDS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Catch-v0": (
        EnvSpec("Catch-v0", f"{__name__}:Catch"),
        {"max_episode_steps": NO_LIMIT, "height": 10, "width": 5},
    ),
    "NChain-v0": (EnvSpec("NChain-v0", f"{__name__}:NChain"), {"max_episode_steps": 1000}),
    "FrozenLake-v1": (
        "FrozenLake-v1",
        {"max_episode_steps": 100, "reward_threshold": 0.7, "size": 4},
    ),
    "FrozenLake8x8-v1": (
        "FrozenLake8x8-v1",
        {"max_episode_steps": 200, "reward_threshold": 0.85, "size": 8},
    ),
    "Taxi-v3": (_TAXI, {"max_episode_steps": 200, "reward_threshold": 8.0}),
    "CliffWalking-v0": ("CliffWalking-v1", _CLIFF),
    "CliffWalking-v1": ("CliffWalking-v1", _CLIFF),
    "CliffWalkingSlippery-v1": ("CliffWalkingSlippery-v1", _CLIFF | {"is_slippery": True}),
    "Blackjack-v1": ("Blackjack-v1", _BLACKJACK),
    # In Gymnasium these two name JAX envs; in EnvPool they are aliases.
    "tabular/CliffWalking-v0": ("CliffWalking-v1", _CLIFF),
    "tabular/Blackjack-v0": ("Blackjack-v1", _BLACKJACK),
}


class ToyTextTask(PackagedTask):
    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        super().__init__(task_id, *IDS[task_id], options)
        if "CliffWalking" in task_id:
            self.info_spec, self.conversion = {"prob": (np.float32, ())}, _Probability
        if "FrozenLake" in task_id and (size := self._given.pop("size", None)) is not None:
            if size not in (4, 8):
                raise ValueError(f"{task_id} has the sizes 4 and 8; found size={size!r}.")
            self._given["map_name"] = f"{size}x{size}"

    def observation_space(self, space: gym.Space) -> gym.Space:
        is_blackjack = isinstance(space, gym.spaces.Tuple)
        return gym.spaces.Box(0, 31, (3,), np.int32) if is_blackjack else space

    def observations(self, observations: Any) -> Any:
        is_blackjack = isinstance(observations, tuple)
        return super().observations(np.stack(observations, 1) if is_blackjack else observations)


class _Probability(Conversion):
    def info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        return {"prob": float(info["prob"])}


class Catch(gym.Env):
    """bsuite's Catch: a ball falls a row per step, and a paddle moves along the bottom row."""

    def __init__(self, height: int = 10, width: int = 5) -> None:
        self._shape = whole_number("height", height, 2), whole_number("width", width, 1)
        self.observation_space = gym.spaces.Box(0.0, 1.0, self._shape, np.float32)
        self.action_space = gym.spaces.Discrete(3)
        self._row = self._column = self._paddle = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        width = self._shape[1]
        self._row, self._column, self._paddle = 0, int(self.np_random.integers(width)), width // 2
        return self._board(), {}

    def step(self, action: Any) -> Any:
        height, width = self._shape
        self._paddle = min(max(self._paddle + _choice(action, 3) - 1, 0), width - 1)
        self._row += 1
        landed = self._row == height - 1
        reward = (1.0 if self._paddle == self._column else -1.0) if landed else 0.0
        return self._board(), reward, landed, False, {}

    def _board(self) -> np.ndarray:
        board = np.zeros(self._shape, np.float32)
        board[self._row, self._column] = board[-1, self._paddle] = 1.0
        return board


class NChain(gym.Env):
    """Old gym's NChain: action 0 moves on, for 10 at the fifth state; 1 goes back, for 2.

    One action in five has the other's effect.
    """

    def __init__(self) -> None:
        self.observation_space, self.action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)
        self._state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._state = 0
        return 0, {}

    def step(self, action: Any) -> Any:
        returns = _choice(action, 2) != (self.np_random.random() < 0.2)
        reward = 2.0 if returns else 10.0 * (self._state == 4)
        self._state = 0 if returns else min(self._state + 1, 4)
        return self._state, reward, False, False, {}


def _choice(action: Any, count: int) -> int:
    if not 0 <= action < count:
        raise ValueError(f"The action must be from 0 to {count - 1}; found {action}.")
    return int(action)
