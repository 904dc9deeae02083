"""Envs and wrappers for these tests. Workers import this, so it imports neither SB3 nor torch."""

import sys
import threading
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Reusing(gym.Env):
    """Writes every result into one Dict observation and one info, as NLE does."""

    observation_space = spaces.Dict(count=spaces.Box(0, 99, (2,), np.int64))
    action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.observation, self.info = length, {"count": np.zeros(2, np.int64)}, {}

    def reset(self, *, seed=None, options=None):
        return self._show(0), self.info

    def step(self, action):
        count = self.info["count"] + 1
        return self._show(count), 1.0, count == self.length, False, self.info

    def _show(self, count):
        self.observation["count"][:] = self.info["count"] = count
        return self.observation


class Varied(gym.Env):
    """Ends in each of the three ways at random, with infos of many types."""

    observation_space = spaces.Dict(position=spaces.Box(0, 1, (3,)), room=spaces.Discrete(5))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {"start": self.np_random.random(), "options": repr(options)}

    def step(self, action):
        draw = self.np_random.random()
        info = {"draw": draw, "action": int(action), "deep": {"pair": np.array([draw, 1])}}
        if draw > 0.7:
            info |= {"is_success": True, "note": "lucky", "small": np.float32(draw)}
        return self._observe(), draw + action, draw < 0.2, 0.1 < draw < 0.3, info

    def _observe(self):
        position = self.np_random.random(3, np.float32)
        return {"position": position, "room": self.np_random.integers(5)}


class Plain(gym.Env):
    """Its reset takes no options, and it can say what its process has imported."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), key=spaces.Discrete(3))

    def __init__(self):
        self.lock, self.bumps = threading.Lock(), 0

    def reset(self, seed=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 0.0, False, False, {"got": action}

    def bump(self, by=1):
        self.bumps += by
        return self.bumps

    def imported(self):
        return sorted({"torch", "stable_baselines3"} & sys.modules.keys())


class Outer(gym.Wrapper):
    pass


class Special(Outer):
    pass


class Lottery(gym.Env):
    """Observes where it is, and pays by the action. Episodes are short, and end in either way."""

    observation_space = spaces.Box(0, 1e6, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, index, pause=0.0):
        self.index, self.pause, self.episode = index, pause, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.steps += 1
        draw = self.np_random.random()
        return self._observe(), float(action + draw), draw < 0.12, 0.08 < draw < 0.24, {}

    def _observe(self):
        return np.array([self.index, self.episode, self.steps], np.float32)
