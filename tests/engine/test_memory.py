"""Memory that was needed once is given back."""

import contextlib
import functools
import os
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.fronts import FRONTS, takes
from tests.support.leaks import eventually

LARGE = 4 << 20


class Verbose(gym.Env):
    """Action 1 gets a large info, and 2 ends the episode with one."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, space=action_space):
        self.observation_space = space

    def reset(self, **_):
        return self.observation_space.sample(), {}

    def step(self, action):
        info = {"video": bytes(LARGE)} if action else {}
        return self.observation_space.sample(), 0.0, bool(action == 2), False, info


def held():
    """By this process, in Python objects and in the files of the side channel."""
    total = tracemalloc.get_traced_memory()[0]
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            total += path.stat().st_size if "vecenv" in os.readlink(path) else 0
    return total


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
def test_after_one_large_message(front, num_workers):
    options = {"context": "fork" if num_workers else None, "autoreset_mode": "SameStep"}
    with front([Verbose], num_workers=num_workers, **options) as envs:
        envs.reset()
        tracemalloc.start()
        try:
            usual = held()
            for use in (
                lambda: envs.step([1])[4]["video"][0],
                lambda: envs.step([2])[4]["final_info"]["video"][0],
                lambda: envs.apply(lambda _, large: large, bytes(LARGE))[0],
            ):
                assert len(use()) == LARGE
                assert eventually(lambda: envs.step([0]) and held() < usual + LARGE / 2)
        finally:
            tracemalloc.stop()


def mapped_segments():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/dev/shm/vecenv" in line}


@pytest.mark.parametrize("copy", [True, False])
def test_a_closed_vector_env_keeps_its_observations_and_no_shared_memory(copy):
    before, screen = mapped_segments(), gym.spaces.Box(0, 255, (1 << 17,), np.uint8)
    factories = [functools.partial(Verbose, screen)] * 2
    with vecenv.AsyncVectorEnv(factories, copy=copy, context="fork") as envs:
        envs.reset()
        last = envs.step([0, 0])[0].copy()
        assert mapped_segments() > before
    assert mapped_segments() <= before
    assert_same(envs.observations, last)


def test_a_closed_pool_keeps_no_shared_memory():
    before = mapped_segments()
    with FRONTS["pool"]([Verbose] * 2, context="fork") as pool:
        pool.reset()
        pool.step([0, 0])
    assert mapped_segments() <= before


@pytest.mark.slow
def test_closing_150_000_envs():
    envs = vecenv.AsyncVectorEnv([Verbose] * 150_000, num_workers=1, context="fork")
    with takes(2):
        envs.close()
    assert envs.processes[0].exitcode == 0
