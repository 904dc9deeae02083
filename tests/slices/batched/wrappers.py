"""Wrappers as users write them, some of which read or change the env beneath."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import wrappers as w

from tests.slices.batched.twins import state_of


def clipped_observations(env):
    return w.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)


def cleanrl_mujoco(env):
    env = w.RecordEpisodeStatistics(w.FlattenObservation(env))
    env = clipped_observations(w.NormalizeObservation(w.ClipAction(env)))
    return w.TransformReward(w.NormalizeReward(env, gamma=0.99), lambda r: np.clip(r, -10, 10))


class Onlooker(gym.ObservationWrapper):
    """Keeps what it finds beneath it in each step, with no copy of what it is handed."""

    def __init__(self, env):
        super().__init__(env)
        self.seen = []

    def observation(self, observation):
        self.seen.append((observation, repr(state_of(self.env)) if len(self.seen) % 8 == 5 else ""))
        return observation


class InPlace(gym.ObservationWrapper):
    def observation(self, observation):
        observation *= 0.5
        return observation


class Noisy(gym.RewardWrapper):
    """Draws from the env's generator, and gives rewards of several types."""

    def reward(self, reward):
        kind = (float, np.float32, np.float64)[self.np_random.integers(3)]
        return kind(reward + self.np_random.normal())


class Delayed(gym.ActionWrapper):
    previous = None

    def action(self, action):
        if type(action) is str:  # `Scripted` is waiting to catch the error.
            return action
        previous, self.previous = self.previous, action
        return action if previous is None else previous


class Shaped(gym.Wrapper):
    """Repeats the action, resets and adds a bonus, and touches nothing but its own numbers."""

    steps, weight = 0, 0.1

    def step(self, action):
        self.steps += 1
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.steps % 3 == 0 and not (terminated or truncated):
            observation, reward, terminated, truncated, info = self.env.step(action)
        if self.steps % 13 == 0:
            observation, terminated, truncated = self.env.reset()[0], False, False
        return observation, reward + self.bonus(observation), terminated, truncated, info

    def bonus(self, observation):
        return self.weight * float(np.abs(observation).max())


def _vary(env, factor):
    core = env.unwrapped
    for name in ("force_mag", "m", "force", "power", "LINK_MASS_2", "_ctrl_cost_weight"):
        if hasattr(core, name):
            setattr(core, name, getattr(core, name) * factor)
    if hasattr(core, "model"):
        core.model.body_mass[1] *= factor


class Randomised(gym.RewardWrapper):
    """Changes the dynamics in some of its resets."""

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        _vary(self, (1.0, 1.0, 1.25)[self.np_random.integers(3)])
        return result

    def reward(self, reward):
        return reward


class Meddling(gym.ActionWrapper):
    """Changes the env and the wrappers beneath it on the way down."""

    steps = 0

    def action(self, action):
        self.steps += 1
        if self.steps % 5 in (3, 4):
            _vary(self, 2.0 if self.steps % 5 == 3 else 0.5)
            if self.env.has_wrapper_attr("update_running_mean"):
                self.env.set_wrapper_attr("update_running_mean", self.steps % 5 == 4)
        return action


class Scripted(gym.Wrapper):
    """Does some of `DEEDS` in each step, each with a chance that the env's generator decides.

    It keeps the types of all that comes up, where a comparison of the objects finds them.
    """

    DEEDS = (
        "repeat", "skip", "reset", "read", "change", "bypass", "retry", "plan", "numpy flags",
        "end", "edit",
    )  # fmt: skip

    def __init__(self, env, deeds):
        super().__init__(env)
        self.deeds, self.seen, self.last = deeds, [], None

    def does(self, deed):
        return deed in self.deeds and self.np_random.random() < 0.4

    def step(self, action):
        self.prepare(action)
        if self.last is not None and self.does("skip"):
            return self.last.copy(), 0.0, False, False, {}
        observation, reward, terminated, truncated, info = self.take(action)
        while not (terminated or truncated) and self.does("repeat"):
            observation, more, terminated, truncated, info = self.take(action)
            reward = reward + more
        if self.does("reset"):
            observation, terminated, truncated = self.env.reset()[0], False, False
        if self.does("edit"):
            observation *= 0.5
            info["bonus"] = float(reward)
        terminated = terminated or (self.does("end") and self.does("end"))
        if self.does("numpy flags"):
            terminated, truncated = np.bool_(terminated), np.bool_(truncated)
        self.last = observation.copy()
        return observation, reward, terminated, truncated, info

    def prepare(self, action):
        if self.does("change"):
            _vary(self, (0.8, 1.25)[self.np_random.integers(2)])
        if self.does("bypass") and self.unwrapped.action_space.contains(action):
            self.unwrapped.step(action)
        if self.does("plan") and not hasattr(self.unwrapped, "model"):
            self.seen.append(copy.deepcopy(self.env).step(action)[1])

    def take(self, action):
        if self.does("retry"):
            try:
                self.env.step("no action")
            except Exception as error:
                self.seen.append(type(error).__name__)
        result = self.env.step(action)
        *values, info = result
        self.seen.append([type(each).__name__ for each in (*values, *info.values())])
        if self.does("read"):
            self.seen.append(repr(state_of(self.unwrapped)))
        return result
