"""Wrappers through which envs could affect each other run in the order of a plain loop."""

import argparse
import collections
import logging
import math
import random
import threading
import time
from random import uniform

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

import vecenv
from tests.support.compare import assert_same
from tests.support.lockstep import MODES, oracle, quick, record
from vecenv.slices.batched.forms import Recogniser
from vecenv.slices.batched.sharing import why_in_turn

ARGS, CONFIG = argparse.Namespace(bonus=0.1, steps=0), {"bonus": 0.1, "log": []}
WEIGHTS = {"more": 1.0}
GOAL, TABLE, LOG = np.ones(3), [0.0, 1.0], collections.deque(maxlen=3)
RNG, LOCK, LOGGER, COUNT = np.random.default_rng(0), threading.Lock(), logging.getLogger("x"), 0


class Calling(gym.Wrapper):
    """Adds what a function gives before the step beneath, and half of what it gives after."""

    def __init__(self, env, function):
        super().__init__(env)
        self.function = function

    def step(self, action):
        before = self.function()
        observation, reward, *rest = self.env.step(action)
        return observation, reward + before + self.function() / 2, *rest


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=6)


def count():
    global COUNT
    COUNT += 1
    return COUNT


HOOKS = [count]


def count_in_arguments():
    ARGS.steps += 1


def draw_after_an_import():
    import random

    return random.random()


class Noise:
    def __call__(self):
        return self.draw()

    def draw(self):
        return np.random.normal()


class Counted(gym.Wrapper):
    total = 0

    def step(self, action):
        type(self).total += 1
        return self.env.step(action)


class Locked(gym.Wrapper):
    def step(self, action):
        with LOCK:
            return self.env.step(action)


class Quiet(gym.Wrapper):
    @np.errstate(all="ignore")
    def step(self, action):
        return self.env.step(action)


class Timed(gym.Wrapper):
    def step(self, action):
        start = time.perf_counter()
        *result, info = self.env.step(action)
        return *result, {**info, "seconds": time.perf_counter() - start}


class Stamped(gym.Wrapper):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "at": time.time()}


class Adding(gym.Wrapper):
    def __init__(self, env, total):
        super().__init__(env)
        self.total = total

    def step(self, action):
        self.total += action
        return self.env.step(action)


class Staged(gym.Wrapper):
    def reset(self, **arguments):
        CONFIG["bonus"] = 0.1
        return self.env.reset(**arguments)


class DrawingAtReset(gym.Wrapper):
    def reset(self, **arguments):
        self.unwrapped.g = np.random.uniform(8, 12) + random.choice(TABLE)
        return self.env.reset(**arguments)


def calling(function):
    return lambda env: Calling(env, function)


SHARED = [
    (calling(lambda: np.random.normal()), "the global generator of numpy.random"),
    (calling(np.random.normal), ""),
    (calling(lambda: uniform(0, 1)), ""),
    (calling(draw_after_an_import), "the global generator of random"),
    (lambda env: Calling(env, Noise()), "the global generator of numpy.random"),
    (calling(lambda: RNG.normal()), "RNG.normal"),
    (calling(count), "COUNT"),
    (calling(count_in_arguments), "ARGS"),
    (calling(lambda: LOG.append(1)), "LOG.append"),
    (calling(lambda: CONFIG["log"].append(1)), "CONFIG['log'].append"),
    (calling(lambda: CONFIG.get("log").append(1)), "CONFIG"),
    (calling(lambda key=0: HOOKS[key]()), "COUNT"),
    (calling(lambda: np.negative(GOAL, out=GOAL)), "GOAL"),
    (calling(lambda seen=[]: seen.append(1)), "seen.append"),
    (lambda env: Adding(env, GOAL), "self.total"),
    (Counted, "self.__class__"),
    (Staged, "CONFIG"),
    (Locked, "`with`"),
    (Quiet, ""),
    (Timed, "calls time.perf_counter before"),
]
SEPARATE = [
    calling(lambda: ARGS.bonus + CONFIG["bonus"] + WEIGHTS.get("more", 0) + GOAL[0]),
    calling(lambda x=1: math.sqrt(np.linalg.norm(x - GOAL)) + TABLE[x] + np.clip(x, 0, 1)),
    calling(lambda: LOGGER.info("step") or print(end="") or 0),
    lambda env: Calling(env, np.random.default_rng(0).normal),
    lambda env: Calling(env, lambda: env.np_random.normal() + env.unwrapped.state[0]),
    lambda env: Adding(env, np.zeros(1)),
    Stamped,
    DrawingAtReset,
    w.TimeAwareObservation,
    lambda env: w.StickyAction(env, 0.2),
    lambda env: w.DelayObservation(env, 2),
    lambda env: w.DtypeObservation(env, np.float32),
    lambda env: w.RescaleObservation(env, np.float32(0), np.float32(1)),
]


def reason(wrapper):
    return why_in_turn({env: Recogniser().chain(wrapper(pendulum())) for env in range(2)})


@pytest.mark.parametrize(("wrapper", "words"), SHARED)
def test_what_the_envs_share_is_named(wrapper, words):
    assert words in reason(wrapper)


@pytest.mark.parametrize("wrapper", SEPARATE)
def test_usual_wrappers_raise_no_alarm(wrapper):
    assert reason(wrapper) is None


def drawing():
    env = Calling(DrawingAtReset(pendulum()), lambda: np.random.normal() + random.random())
    return w.NormalizeReward(Locked(env))


@pytest.mark.usefixtures("few_envs_are_batched")
@pytest.mark.parametrize(
    ("factory", "largest"), [(drawing, 1), (lambda: DrawingAtReset(pendulum()), 3)]
)
@pytest.mark.parametrize("mode", MODES[:2])
def test_with_no_workers_the_global_generators_are_drawn_in_syncs_order(
    factory, largest, mode, batch_sizes
):
    runs = []
    ours = vecenv.AsyncVectorEnv([factory] * 3, autoreset_mode=mode, num_workers=0)
    for manager in (ours, oracle([factory] * 3, mode)):
        np.random.seed(0), random.seed(0)
        with manager as envs:
            runs.append(record(envs, 20))
    assert_same(*runs)
    assert max(batch_sizes) == largest


@pytest.mark.usefixtures("few_envs_are_batched")
def test_in_a_worker_each_env_keeps_its_own_global_generators():
    runs = []
    for fast in (True, False):
        with vecenv.AsyncVectorEnv([drawing] * 3, fast=fast, **quick(1)) as envs:
            runs.append(record(envs, 20))
    assert_same(*runs)


@pytest.mark.usefixtures("few_envs_are_batched")
def test_an_object_that_set_attr_gives_to_all_the_envs_is_shared(batch_sizes):
    with vecenv.AsyncVectorEnv([lambda: Calling(pendulum(), float)] * 3, num_workers=0) as envs:
        record(envs, 4)
        envs.set_attr("function", np.random.default_rng(0).normal)
        record(envs, 4)
    assert (batch_sizes[0], batch_sizes[-1]) == (3, 1)


def test_stats_name_what_is_shared():
    with vecenv.AsyncVectorEnv([lambda: Calling(pendulum(), count)] * 16, num_workers=0) as envs:
        assert envs.stats().workers[0].reason == "Calling uses COUNT, which the envs share"
