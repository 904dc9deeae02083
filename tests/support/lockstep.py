"""Runs a vector env beside Gymnasium's `SyncVectorEnv`."""

import contextlib
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

import vecenv
from tests.support.compare import assert_same

NEXT_STEP, SAME_STEP, DISABLED = MODES = (
    AutoresetMode.NEXT_STEP,
    AutoresetMode.SAME_STEP,
    AutoresetMode.DISABLED,
)


def quick(num_workers):
    """The engine options that start this many workers soonest."""
    return {"num_workers": num_workers} | ({"context": "fork"} if num_workers else {})


class _Mended(gym.Wrapper):
    """Keeps the oracle clear of its own bugs: stale `final_obs`, and writes to class metadata."""

    def __init__(self, env_fn):
        super().__init__(env_fn())
        self.metadata = dict(self.env.metadata)

    def reset(self, *, seed=None, options=None):
        return deepcopy(self.env.reset(seed=seed, options=options or None))

    def step(self, action):
        return deepcopy(self.env.step(action))


def oracle(env_fns, autoreset_mode=NEXT_STEP, **arguments):
    mended = [partial(_Mended, env_fn) for env_fn in env_fns]
    return contextlib.closing(
        gym.vector.SyncVectorEnv(mended, autoreset_mode=autoreset_mode, **arguments)
    )


def record(envs, steps, seed=123, policy=None):
    """Everything that a seeded run returns, and how many episodes ended in it."""
    envs.action_space.seed(seed)
    results, episodes = [envs.reset(seed=seed)], 0
    for _ in range(steps):
        results.append(envs.step(policy() if policy else envs.action_space.sample()))
        ended = np.logical_or(*results[-1][2:4])
        episodes += ended.sum()
        if ended.any() and envs.metadata["autoreset_mode"] is DISABLED:
            results.append(envs.reset(options={"reset_mask": ended}))
    return results, episodes


def assert_equals_sync(env_fns, steps, autoreset_mode=NEXT_STEP, **options):
    """Results are compared after the close, so that any later change to one shows too."""
    with vecenv.AsyncVectorEnv(env_fns, autoreset_mode=autoreset_mode, **options) as envs:
        found, _ = record(envs, steps)
    with oracle(env_fns, autoreset_mode) as sync:
        expected, episodes = record(sync, steps)
        assert envs.observation_space == sync.observation_space
        assert envs.action_space == sync.action_space
    assert episodes, "No episode ended, so autoreset was not compared."
    assert_same(found, expected)
