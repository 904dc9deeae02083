"""Envs for `vecenv bench benchmarks.workloads:NAME` that have no id of their own."""

import random
from time import thread_time

import gymnasium as gym
import numpy as np
from gymnasium import wrappers


def breakout():
    """Breakout with Gymnasium's own preprocessing and a stack of four frames."""
    env = gym.make("ale_py:ALE/Breakout-v5", frameskip=1)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)


def cleanrl_breakout():
    """Breakout with the wrappers of CleanRL's PPO for Atari, five of which are SB3's."""
    from stable_baselines3.common import atari_wrappers as sb3

    env = wrappers.RecordEpisodeStatistics(gym.make("ale_py:BreakoutNoFrameskip-v4"))
    env = sb3.MaxAndSkipEnv(sb3.NoopResetEnv(env, noop_max=30), skip=4)
    env = sb3.ClipRewardEnv(sb3.FireResetEnv(sb3.EpisodicLifeEnv(env)))
    env = wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (84, 84)))
    return wrappers.FrameStackObservation(env, 4)


def cleanrl_mujoco(id="HalfCheetah-v4", stats_key="episode"):
    """A MuJoCo task with the wrappers of CleanRL's PPO for continuous actions."""
    env = wrappers.FlattenObservation(gym.make(id))
    env = wrappers.RecordEpisodeStatistics(env, stats_key=stats_key)
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda o: np.clip(o, -10, 10), env.observation_space)
    env = wrappers.NormalizeReward(env, gamma=0.99)
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


class Bonus(gym.Wrapper):
    """A wrapper as users write them, with a `step` of its own."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward + 0.1, terminated, truncated, info


def cleanrl_mujoco_with_bonus():
    return Bonus(cleanrl_mujoco())


def breakout_with_bonus():
    return Bonus(breakout())


class RandomGravity(gym.Wrapper):
    """Draws a CartPole's gravity at each reset."""

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=seed, options=options)
        self.unwrapped.gravity = self.np_random.uniform(5.0, 15.0)
        return result


def random_cartpole():
    return RandomGravity(gym.make("CartPole-v1"))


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


class Herding(gym.Env):
    """A dog drives 30 sheep to the centre of a field: a user's own env, which is not batched."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (62,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dog, self.sheep = np.zeros(2), self.np_random.uniform(-1, 1, (30, 2))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        self.dog = np.clip(self.dog + 0.05 * action, -1, 1)
        gaps = self.sheep[:, None] - np.vstack([self.sheep, self.dog])
        pushes = gaps / (np.sum(gaps**2, axis=2, keepdims=True) + 0.01)
        moves = 1e-4 * pushes[:, :-1].sum(1) + 5e-3 * pushes[:, -1]
        self.sheep = np.clip(self.sheep + moves + self.np_random.normal(0, 0.01, (30, 2)), -1, 1)
        distance = float(np.linalg.norm(self.sheep, axis=1).mean())
        return self.observe(), -distance, False, self.steps >= 200, {"distance": distance}

    def observe(self):
        return np.append(self.dog, self.sheep - self.dog).astype(np.float32)
