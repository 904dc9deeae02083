import time

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from vecenv.workers.runner import piece_size


@pytest.mark.parametrize(
    ("num_envs", "step_us", "size"),
    [(8, 400, 4), (7, 400, 4), (64, 400, 10), (8, 9000, 1), (1, 2000, 1), (8, 100, 40)],
)
def test_a_piece_is_at_most_half_a_slice_unless_that_is_little_work(num_envs, step_us, size):
    assert piece_size(num_envs, step_us * 1000) == size


class Held(gym.Env):
    """A step takes a millisecond or more, and with the action 1 lasts until a file exists."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, path):
        self.path = path

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        time.sleep(0.001)
        while action and not self.path.exists():
            time.sleep(0.001)
        return 0, 0.0, False, False, {}


def test_half_of_a_workers_envs_come_back_while_it_steps_the_rest(tmp_path):
    path = tmp_path / "go"
    with vecenv.Pool([lambda: Held(path)] * 2, 1, num_workers=1, context="fork") as pool:
        pool.async_reset(seed=0)
        for held in [0] * 6 + [1]:
            pool.recv(), pool.recv()
            pool.send(np.array([0, held]), [0, 1])
        try:
            assert pool.recv(timeout=30)[4]["env_id"].tolist() == [0]
        finally:
            path.touch()
