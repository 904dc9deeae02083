"""A sound env, and one for each defect that `check` looks for."""

import ctypes
import os
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Sound(gym.Env):
    """Observes a random number, and its steps in the episode."""

    observation_space = spaces.Dict(
        noise=spaces.Box(0, 1, (2,), np.float32), steps=spaces.Discrete(1000)
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {"time": time.time()}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action), self.steps == 7, False, {"time": time.time()}

    def observe(self):
        return {"noise": self.draw().astype(np.float32), "steps": self.steps}

    def draw(self):
        return self.np_random.random(2)


class Unseeded(Sound):
    def draw(self):
        return np.random.random(2)


class SeededOnce(Sound):
    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        return super().reset()


class Remembering(Sound):
    lifetime = 0

    def draw(self):
        self.lifetime += 1
        return np.full(2, 1 / self.lifetime)


class SharedGenerator(Sound):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            SharedGenerator.generator = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def draw(self):
        return self.generator.random(2)


class GloballySeeded(Unseeded):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)


class SharedCanvas(Sound):
    """Like an env that draws in whichever GL context was made last."""

    render_mode = "rgb_array"
    current = None

    def __init__(self):
        SharedCanvas.current = self

    def render(self):
        return np.full((4, 4, 3), 255 * (SharedCanvas.current is self), np.uint8)


class SharedLibrary(Sound):
    """Closing one instance shuts down what all of them use."""

    loaded = True

    def step(self, action):
        if not SharedLibrary.loaded:
            ctypes.string_at(0)
        return super().step(action)

    def close(self):
        SharedLibrary.loaded = False


class OutOfBounds(Sound):
    def draw(self):
        return np.array([0.5, 1.5 if self.steps == 3 else 1.0])


class Untidy(Sound):
    """Starts a daemon: a process in a session of its own, whose parent is gone."""

    def __init__(self):
        subprocess.run("sleep 987 &", shell=True, check=True, start_new_session=True)


class Tidy(Sound):
    def __init__(self):
        self.child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)

    def close(self):
        with self.child:
            self.child.kill()


class Failing(Sound):
    def __init__(self, how):
        self.how = how

    def step(self, action):
        if self.steps == 2:
            if self.how == "segfault":
                ctypes.string_at(0)
            if self.how == "exit":
                os._exit(3)
            if self.how == "hang":
                time.sleep(1000)
            raise KeyError(self.how)
        return super().step(action)


class Elsewhere(gym.Env):
    """Keeps its state outside itself, as the client of a physics server does."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        os.environ[f"STEPS_{id(self)}"] = "0"  # A checkpoint would save a class attribute.
        return 0, {}

    def step(self, action):
        steps = int(os.environ.get(f"STEPS_{id(self)}", 0)) + 1
        os.environ[f"STEPS_{id(self)}"] = str(steps)
        return 0, float(steps), False, False, {}
