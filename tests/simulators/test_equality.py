"""Real simulators give what `SyncVectorEnv` gives, however they are shared out."""

import hashlib
import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.lockstep import (
    DISABLED,
    MODES,
    NEXT_STEP,
    SAME_STEP,
    assert_equals_sync,
    oracle,
    quick,
    record,
)

DOOM = "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"
# Over three envs: uneven slices, a process each, and no worker.
SPLITS = [(NEXT_STEP, 2), (SAME_STEP, 3), (DISABLED, 0)]


def splits_with_one_quick(mode):
    """Emulators take long to start, so `make test` gives each one split."""
    return [
        pytest.param(*each, marks=() if each[0] is mode else pytest.mark.slow) for each in SPLITS
    ]


def breakout(length):
    env = gym.make("ale_py:ALE/Breakout-v5", frameskip=1)
    env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)
    return gym.wrappers.TimeLimit(env, length)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_workers", [0, 1, 3, 7])
def test_cartpole_equals_sync(mode, num_workers):
    assert_equals_sync([partial(gym.make, "CartPole-v1")] * 7, 120, mode, **quick(num_workers))


def test_default_arguments_equal_sync():
    assert_equals_sync([lambda: gym.make("CartPole-v1")] * 5, 120)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1", "Pendulum-v1"])
@pytest.mark.parametrize("mode", MODES)
def test_toy_envs_equal_sync(env_id, mode):
    # FrozenLake's "prob" is an int after a reset, and Gymnasium would round the others to match.
    extra = {"is_slippery": False} if env_id == "FrozenLake-v1" else {}
    env_fn = partial(gym.make, env_id, max_episode_steps=9, **extra)
    assert_equals_sync([env_fn] * 4, 30, mode, num_workers=0)


@pytest.mark.parametrize(("mode", "num_workers"), SPLITS)
def test_mujoco_equals_sync(mode, num_workers):
    env_fns = [partial(gym.make, "Ant-v5", max_episode_steps=length) for length in (11, 17, 50)]
    assert_equals_sync(env_fns, 60, mode, **quick(num_workers))


@pytest.mark.parametrize(("mode", "num_workers"), splits_with_one_quick(SAME_STEP))
def test_atari_equals_sync(mode, num_workers):
    env_fns = [partial(breakout, length) for length in (7, 11, 30)]
    assert_equals_sync(env_fns, 35, mode, **quick(num_workers))


@pytest.mark.parametrize(("mode", "num_workers"), splits_with_one_quick(NEXT_STEP))
def test_vizdoom_equals_sync(mode, num_workers):
    env_fns = [partial(gym.make, DOOM, max_episode_steps=length) for length in (7, 11, 30)]
    assert_equals_sync(env_fns, 35, mode, **quick(num_workers))


def pixels(env_id):
    env = gym.make(env_id, render_mode="rgb_array", width=48, height=48)
    env.reset(seed=0)
    env.render()  # The first frame aims the camera.
    env = gym.wrappers.AddRenderObservation(env)
    env.action_space = gym.spaces.Discrete(1)
    return env


def test_mujoco_envs_in_one_slice_each_get_their_own_pixels():
    env_ids = ["InvertedDoublePendulum-v5", "InvertedPendulum-v5"]
    runs = []
    for num_workers in (1, 2):
        env_fns = [partial(pixels, env_id) for env_id in env_ids]
        with vecenv.AsyncVectorEnv(env_fns, num_workers=num_workers) as envs:
            runs.append(np.array([envs.reset(seed=seed)[0] for seed in range(3)]))
    assert np.array_equal(*runs)
    assert len({frame.tobytes() for batch in runs[0] for frame in batch}) == 6


class Witness(gym.Wrapper):
    """Reports the action that reached it. ViZDoom's buttons are chosen from it."""

    def __init__(self, env_id):
        super().__init__(gym.make(env_id))
        if env_id == DOOM:
            self.action_space = gym.spaces.Box(0, 1, (1,))

    def step(self, action):
        buttons = getattr(self.env.action_space, "n", None)
        *result, info = self.env.step(int(action[0] * buttons) if buttons else action)
        return *result, {**info, "action": action}


def digests_of_a_run(envs, steps):
    random = np.random.RandomState(0)
    digests = [hashlib.sha256() for _ in range(envs.num_envs)]
    envs.reset(seed=123)
    ended = np.zeros(envs.num_envs, bool)
    for _ in range(steps):
        actions = random.rand(*envs.action_space.shape)
        observations, rewards, terminated, truncated, info = envs.step(actions)
        assert_same(info["action"][~ended], actions[~ended])
        ended = terminated | truncated
        screens = observations["screen"] if isinstance(observations, dict) else observations
        for digest, row, reward in zip(digests, screens, rewards, strict=True):
            digest.update(row.tobytes() + reward.tobytes())
    return [digest.hexdigest() for digest in digests]


@pytest.mark.parametrize(
    ("env_id", "count", "steps", "worker_counts"),
    [
        ("HalfCheetah-v5", 32, 40, (2, 5)),
        (DOOM, 4, 10, (2,)),
        pytest.param(DOOM, 32, 400, (2, 11), marks=pytest.mark.slow),
    ],
)
def test_each_env_gets_its_float64_action_and_runs_are_equal(env_id, count, steps, worker_counts):
    runs = []
    for num_workers in worker_counts:
        with vecenv.AsyncVectorEnv(
            [partial(Witness, env_id)] * count, **quick(num_workers)
        ) as envs:
            runs += [digests_of_a_run(envs, steps) for _ in range(2)]
    assert all(run == runs[0] for run in runs)
    assert len(set(runs[0])) == count


def test_32_mujoco_envs_with_float64_actions_equal_sync():
    env_fns = [partial(gym.make, "HalfCheetah-v5")] * 32
    with vecenv.AsyncVectorEnv(env_fns, **quick(2)) as envs, oracle(env_fns) as sync:
        found, expected = (
            record(each, 40, policy=partial(np.random.RandomState(0).rand, 32, 6))
            for each in (envs, sync)
        )
    assert_same(found, expected)


def test_many_vizdooms_start_at_once_in_one_folder():
    with vecenv.AsyncVectorEnv([partial(gym.make, DOOM)] * 4, **quick(4)) as envs:
        # Engines start at the first reset, and race to make this folder if it is missing.
        assert os.path.isdir("_vizdoom")
        observations, _ = envs.reset(seed=[5] * 4)
    assert observations["screen"][0].any()
    assert (observations["screen"] == observations["screen"][0]).all()
