"""Envs for `vecenv bench benchmarks.workloads:NAME` that have no id of their own."""

import random
from time import thread_time

import gymnasium as gym


def breakout():
    """Breakout with Gymnasium's own preprocessing and a stack of four frames."""
    env = gym.make("ale_py:ALE/Breakout-v5", frameskip=1)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


class RareSlowSteps(gym.Wrapper):
    """One step in a hundred computes for 50 times as long as usual."""

    def __init__(self, env):
        super().__init__(env)
        self.random = random.Random()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.random.seed(seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        if self.random.random() >= 0.01:
            return self.env.step(action)
        start = thread_time()
        result = self.env.step(action)
        end = start + 50 * (thread_time() - start)
        while thread_time() < end:
            pass
        return result


def rare_slow_steps(id="Ant-v5"):
    return RareSlowSteps(gym.make(id))
