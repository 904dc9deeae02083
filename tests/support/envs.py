"""Small envs whose results a test can predict."""

import os
import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Echo(gym.Env):
    """Observes `[its id, episode, step, action]`. An episode lasts `length` steps."""

    observation_space = spaces.Box(-(2**40), 2**40, (4,), np.int64)
    action_space = spaces.Discrete(2**40)
    metadata = {"render_modes": ["ansi"], "render_fps": 7}  # noqa: RUF012
    render_mode = "ansi"

    def __init__(self, index=0, length=None):
        self.index, self.length = index, length
        self.episode, self.steps = -1, 0
        self.resets = []
        self.gate = None
        """While this names a file that doesn't exist, a step waits."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append((seed, options))
        self.episode, self.steps = self.episode + 1, 0
        return self._observe(-1), {"index": self.index}

    def step(self, action):
        while self.gate is not None and not os.path.exists(self.gate):
            time.sleep(0.005)
        if action < 0:
            raise ArithmeticError(f"no negative actions: {action}")
        self.steps += 1
        ended, even = self.steps == self.length, self.episode % 2 == 0
        info = {"index": self.index, "half": float(action) / 2}
        return self._observe(action), float(action), ended and even, ended and not even, info

    def _observe(self, action):
        return np.array([self.index, self.episode, self.steps, action], np.int64)

    def render(self):
        return f"env {self.index} at step {self.steps}"

    def add(self, number, times=1):
        return (self.index + number) * times


def echoes(count, length=None):
    return [partial(Echo, index, length) for index in range(count)]


class Scripted(gym.Env):
    """Returns what the test says, and keeps the actions that it got.

    The keywords replace parts of a step's result, and can be changed with
    `set_attr("script", ...)`.
    """

    def __init__(self, observation_space=None, action_space=None, first=None, **script):
        self.observation_space = (
            spaces.Box(0, 1, (2,)) if observation_space is None else observation_space
        )
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.observation_space.seed(0)
        self.first = self.observation_space.sample() if first is None else first
        self.script = script
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        self.actions.append(action)
        usual = {
            "observation": self.first,
            "reward": 0.0,
            "terminated": False,
            "truncated": False,
            "info": {},
        }
        return tuple({**usual, **self.script}.values())


class Frames(gym.Env):
    """Fills one large array, which it reuses, with `frame(its id, its count of calls)`."""

    observation_space = spaces.Box(0, 255, (160, 160, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, index=0):
        self.index, self.calls = index, 0
        self.screen = np.zeros(self.observation_space.shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self._draw(), {}

    def step(self, action):
        return self._draw(), 0.0, bool(action), False, {}

    def _draw(self):
        self.calls += 1
        self.screen[...] = frame(self.index, self.calls)
        return self.screen


def frame(index, calls):
    return (50 * index + calls) % 256


class Word(spaces.Space):
    """A space that Gymnasium knows nothing about."""

    def sample(self, mask=None):
        return {"word": "z" * int(self.np_random.integers(1, 9))}

    def contains(self, x):
        return isinstance(x, dict) and "word" in x

    def __eq__(self, other):
        return isinstance(other, Word)
