"""Batched simulators that only resemble a Gymnasium `VectorEnv` are hosted too."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.lockstep import NEXT_STEP, SAME_STEP, quick

HOSTED = "vector_entry_point"


def test_supersuits_vector_env_keeps_its_results():
    supersuit = pytest.importorskip("supersuit")
    from mpe2.simple_spread_v4 import parallel_env

    def make(num_envs):
        rows = supersuit.pettingzoo_env_to_vec_env_v1(parallel_env(max_cycles=3))
        return supersuit.concat_vec_envs_v1(rows, num_envs // 3)

    alone = make(6)
    with vecenv.make_vec(make, 6, HOSTED, **quick(1)) as envs:
        assert envs.metadata["autoreset_mode"] is SAME_STEP
        assert_same(envs.reset(seed=1)[0], alone.reset(seed=1)[0])
        for _ in range(3):
            actions = envs.action_space.sample()
            found, expected = envs.step(actions), alone.step(actions)
            assert all(map(np.array_equal, found[:4], expected[:4]))
    assert_same(list(found[4]["final_obs"]), [each["terminal_observation"] for each in expected[4]])
    alone.close()


class Counters:
    """On tensors. Each env adds its action, and ends at 3 or more. `style` is how it says so."""

    device = "cpu"

    def __init__(self, num_envs, style):
        import torch

        self.num_envs, self.style, self.total = num_envs, style, torch.zeros(num_envs, 1)
        self.due = torch.zeros(num_envs, dtype=torch.bool)
        box = gym.spaces.Box(-9, 9, (1,))
        if style == "four values":
            self.observation_space = self.action_space = box
            self.reset_done = None
            self.reset = lambda: {"obs": self.total}
        else:
            self.single_observation_space, self.single_action_space = (
                gym.spaces.Dict(policy=box),
                box,
            )

    def reset(self, seed=None, options=None):
        return {"policy": self.total}, {}

    def step(self, actions):
        self.total = self.total + actions.to(self.device)
        if self.style == "four values":
            self.total[self.due] = 0
            self.due = self.total[:, 0] >= 3
            extras = {"time_outs": self.total[:, 0] > 3}
            return (
                {"obs": self.total, "states": -self.total},
                actions[:, 0],
                self.due.long(),
                extras,
            )
        last, ended = self.total.clone(), self.total[:, 0] >= 3
        self.total[ended] = 0
        info = {"log": {"mean": last.mean()}}
        if self.style == "keeps endings":
            info |= {"final_observation": {"policy": last}, "final_info": {"total": last[:, 0]}}
        return {"policy": self.total}, actions[:, 0], ended, ended & False, info


@pytest.mark.parametrize("style", ["keeps endings", "keeps none"])
def test_a_simulator_on_tensors_that_resets_in_the_same_step(style):
    with vecenv.make_vec(Counters, 2, HOSTED, style=style, num_workers=0) as envs:
        assert envs.autoreset_mode is SAME_STEP
        envs.reset(seed=0)
        observations, rewards, terminated, _, info = envs.step(np.float32([[1], [3]]))
    assert (observations["policy"].tolist(), rewards.tolist()) == ([[1], [0]], [1, 3])
    assert terminated.tolist() == info["_final_obs"].tolist() == [False, True]
    assert info["log"]["mean"].tolist() == [2, 2]
    if style == "keeps none":
        assert info["final_obs"][1] is None
    else:
        assert (info["final_obs"][1]["policy"].tolist(), info["final_info"]["total"][1]) == ([3], 3)


def test_a_simulator_with_four_values_that_resets_in_the_next_step():
    with vecenv.make_vec(Counters, 3, HOSTED, style="four values", num_workers=0) as envs:
        assert envs.autoreset_mode is NEXT_STEP
        assert envs.reset(seed=0)[0].tolist() == [[0]] * 3
        observations, _, terminated, truncated, info = envs.step(np.float32([[1], [3], [4]]))
    assert observations.tolist() == (-info["states"]).tolist() == [[1], [3], [4]]
    assert (terminated.tolist(), truncated.tolist()) == ([False, True, False], [False, False, True])


def test_what_a_simulator_lacks_is_named():
    def make(num_envs):
        return SimpleNamespace(num_envs=num_envs, step=None, action_space=gym.spaces.Discrete(2))

    with pytest.raises(TypeError, match="has no reset, observation_space"):
        vecenv.make_vec(make, 2, HOSTED, num_workers=0)
