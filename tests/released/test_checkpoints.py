"""A checkpoint that a release made still resumes. To store those of a new version:

python -c "from tests.released.test_checkpoints import store; store()"
"""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from vecenv.storage.checkpoint import VERSION

FOLDER = Path(__file__).with_name("checkpoints")


class Viewing(gym.Env):
    """Steps through a view of a large array."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.board = np.zeros((40, 40))
        self.corner = self.board[::-1, 3:5].T

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2), {}

    def step(self, action):
        self.corner += self.np_random.random() + action
        return self.board[0, 2:4].copy(), 0.0, False, False, {}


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


def make_wrapped_pool():
    pool = vecenv.wrappers.RecordEpisodeStatistics(make_pool())
    return vecenv.wrappers.NormalizeReward(vecenv.wrappers.NormalizeObservation(pool))


def make_views():
    return vecenv.Pool([Viewing] * 3, 2, ordered=True, num_workers=0)


POOLS = {"": make_pool, "-wrapped": make_wrapped_pool, "-views": make_views}


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_checkpoint_goes_on_as_the_unbroken_run(version, name):
    state = pickle.loads((FOLDER / f"v{version}{name}.pickle").read_bytes())
    assert state["version"] == version
    with POOLS[name]() as unbroken, POOLS[name]() as resumed:
        run_up(unbroken)
        with pytest.raises(vecenv.VecEnvError, match="damaged"):
            vecenv.load_state_dict(resumed, {**state, "data": state["data"][:-1]})
        vecenv.load_state_dict(resumed, state)
        # Not to the bit, since another processor made the sample.
        np.testing.assert_allclose(turns(resumed, 30), turns(unbroken, 30), atol=1e-4)


def store():
    for name, make in POOLS.items():
        if not (path := FOLDER / f"v{VERSION}{name}.pickle").exists():
            with make() as pool:
                run_up(pool)
                path.write_bytes(pickle.dumps(pool.state_dict()))
