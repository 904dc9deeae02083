"""A checkpoint that a release made still resumes. Run this file to make a new version's."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np

import vecenv
from vecenv.storage.checkpoint import VERSION

FOLDER = Path(__file__).with_name("checkpoints")


def make_pool():
    def make():
        return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1", max_episode_steps=7))

    return vecenv.Pool([make] * 3, 2, ordered=True, num_workers=0)


def turns(pool, count):
    rows = []
    for _ in range(count):
        *columns, info = pool.recv()
        rows.append(np.column_stack([*columns, info["env_id"]]))
        pool.send(info["env_id"] % 2, info["env_id"])
    return np.array(rows)


def run_up(pool):
    pool.set_attr("gravity", 3.7)
    pool.set_autoreset_options({"low": 0.0, "high": 0.1})
    pool.async_reset(seed=0)
    turns(pool, 10)


def test_a_version_1_checkpoint_goes_on_as_the_unbroken_run():
    with make_pool() as unbroken, make_pool() as resumed:
        run_up(unbroken)
        resumed.load_state_dict(pickle.loads((FOLDER / "v1.pickle").read_bytes()))
        # Not to the bit, since another processor made the sample.
        np.testing.assert_allclose(turns(resumed, 30), turns(unbroken, 30), atol=1e-4)


if __name__ == "__main__":
    with make_pool() as pool:
        run_up(pool)
        (FOLDER / f"v{VERSION}.pickle").write_bytes(pickle.dumps(pool.state_dict()))
