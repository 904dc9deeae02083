"""An env with a little of everything that has to cross the network."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Motley(gym.Env):
    """Its infos differ by env and step, and it reports the type of the action that it got."""

    observation_space = spaces.Dict(
        screen=spaces.Box(0, 255, (200, 200), np.uint8),  # Enough for Ray's object store.
        state=spaces.Tuple((spaces.Box(-9, 9, (3,)), spaces.Discrete(1000))),
        word=spaces.Text(9),
    )
    action_space = spaces.Dict(force=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))

    def __init__(self, index):
        self.index = index

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(0.0), {"start": self.index} | (options or {})

    def step(self, action):
        self.steps += 1
        info = [
            {"speed": float(self.steps), "contacts": np.arange(3) * self.index},
            {"nested": {"index": self.index}, "speed": 0.5},
            {
                "types": [
                    f"{type(part).__name__} {np.asarray(part).dtype}" for part in action.values()
                ]
            },
            {},
        ][self.np_random.integers(4)]
        force = float(np.sum(action["force"]))
        return self._observe(force), force, self.np_random.random() < 0.2, self.steps == 5, info

    def _observe(self, force):
        draw = int(self.np_random.integers(256))
        return {
            "screen": np.full((200, 200), draw, np.uint8),
            "state": (np.array([self.index, self.steps, force], np.float32), np.int64(draw)),
            "word": "z" * (1 + draw % 9),
        }
