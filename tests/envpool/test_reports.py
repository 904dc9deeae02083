"""Two programs from EnvPool's bug reports: one crashed, and one differed from run to run."""

import hashlib
import importlib.util

import numpy as np
import pytest

import vecenv.envpool as envpool

FULL = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    ("task_id", "batch_size"),
    [("Breakout-v5", 4), ("CartPole-v1", 256), pytest.param("Breakout-v5", 256, marks=FULL)],
)
def test_large_batches_run(task_id, batch_size):
    atari = {"stack_num": 1, "use_inter_area_resize": False, "img_width": 88, "img_height": 88}
    with envpool.make_gym(
        task_id,
        num_envs=batch_size * 2,
        batch_size=batch_size,
        num_threads=0,
        thread_affinity_offset=0,
        **(atari if task_id == "Breakout-v5" else {}),
    ) as env:
        action = np.array([env.action_space.sample() for _ in range(batch_size)])
        next_step = np.zeros(batch_size * 2, int)
        env.async_reset()
        for _ in range(100):
            obs, _, terminated, truncated, info = env.recv()
            env_id = info["env_id"]
            env.send(action, env_id)

            assert obs.shape == (batch_size, *env.observation_space.shape)
            assert obs.reshape(batch_size, -1).any(axis=1).all()
            assert len(set(env_id)) == batch_size
            np.testing.assert_array_equal(info["elapsed_step"], next_step[env_id])
            next_step[env_id] = np.where(terminated | truncated, 0, next_step[env_id] + 1)


def play(task_id, num_envs, steps, **options):
    """A digest of each env's observations and rewards."""
    random = np.random.RandomState(0)
    digests = [hashlib.sha256() for _ in range(num_envs)]
    with envpool.make_gym(task_id, num_envs=num_envs, seed=123, **options) as env:
        env.reset()
        for _ in range(steps):
            obs, reward, *_ = env.step(random.rand(num_envs, *env.action_space.shape))
            for array in (*(obs.values() if isinstance(obs, dict) else [obs]), reward):
                for digest, row in zip(digests, array, strict=True):
                    digest.update(row.tobytes())
    return [digest.hexdigest() for digest in digests]


@pytest.mark.parametrize(
    ("task_id", "package", "num_envs", "steps"),
    [
        ("HalfCheetah-v3", "mujoco", 32, 30),
        ("WalkerRun-v1", "dm_control", 4, 30),
        ("D1Basic-v1", "envpool_assets", 3, 30),
        pytest.param("HalfCheetah-v3", "mujoco", 32, 1100, marks=FULL),
        pytest.param("CheetahRun-v1", "dm_control", 32, 1100, marks=FULL),
        pytest.param("D1Basic-v1", "envpool_assets", 32, 200, marks=FULL),
    ],
)
def test_two_runs_with_one_seed_are_equal(task_id, package, num_envs, steps):
    if not importlib.util.find_spec(package):
        pytest.skip(f"no {package}")
    first = play(task_id, num_envs, steps)
    assert play(task_id, num_envs, steps, num_threads=1) == first
    assert len(set(first)) == num_envs
