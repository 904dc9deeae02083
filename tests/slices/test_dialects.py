"""Envs with rewards of several numbers, and envs written for the `gym` package."""

import warnings

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Scripted
from tests.support.lockstep import MODES, SAME_STEP, quick, record


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.needs("mo-gymnasium")
def test_mo_gymnasiums_rewards_are_batched(mode):
    mo = pytest.importorskip("mo_gymnasium")

    def make():
        return mo.make("deep-sea-treasure-v0", max_episode_steps=6)

    def scalar_with_vector_in_info():
        return mo.wrappers.LinearReward(make(), np.array([1.0, 0.0]))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with vecenv.AsyncVectorEnv([make] * 3, autoreset_mode=mode, **quick(2)) as envs:
            found, episodes = record(envs, 20)
        sync = gym.vector.SyncVectorEnv([scalar_with_vector_in_info] * 3, autoreset_mode=mode)
        expected, _ = record(sync, 20)
    assert episodes
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours[0], theirs[0])
        if len(ours) == 5:
            infos = (theirs[4], theirs[4].get("final_info", {}))
            vectors = sum((info.get("vector_reward", 0) for info in infos), np.zeros((3, 2)))
            assert_same(ours[1], vectors)


def test_a_pool_gives_a_row_of_rewards_for_each_env_and_zeros_for_a_reset():
    def make(index):
        return lambda: Scripted(reward=[index, np.nan], terminated=index == 2)

    with vecenv.Pool(map(make, range(4)), 2, ordered=True, **quick(2)) as pool:
        pool.async_reset()
        batches = [pool.recv(), pool.recv()]
        batches += [pool.step([0, 0], ids) for ids in ([1, 0], [2, 3]) * 2]
    assert_same(batches[-2][1], np.array([[0, np.nan], [1, np.nan]]))
    assert_same(batches[-1][1], np.array([[0, 0], [3, np.nan]]))


@pytest.mark.parametrize("num_workers", [1, 2])
def test_rewards_of_two_shapes_are_an_error(num_workers):
    env_fns = [lambda: Scripted(reward=np.ones(2)), lambda: Scripted(reward=np.ones(3))]
    with vecenv.AsyncVectorEnv(env_fns, **quick(num_workers)) as envs:
        envs.reset()
        with pytest.raises(vecenv.VecEnvError, match=r"\(3,\)"):
            envs.step([0, 0])


class Tower:
    """The API of gym 0.21, as Obstacle Tower has it. Action 1 falls, and time ends at step 3."""

    observation_space, action_space = gym.spaces.Discrete(1000), gym.spaces.Discrete(2)
    metadata = {"render.modes": ["rgb_array"]}  # noqa: RUF012
    floor = 0

    def seed(self, seed=None):
        self.floor = seed

    def reset(self, config=None):
        self.steps = 0
        return self.floor

    def step(self, action):
        self.steps += 1
        info = {"TimeLimit.truncated": not action} if self.steps == 3 else {}
        return self.floor + self.steps, 1.0, bool(action) or self.steps == 3, info

    def render(self, mode="human"):
        return mode

    def close(self):
        pass


class TowerOnGymnasiumsBase(Tower, gym.Env):
    pass


@pytest.mark.parametrize("make", [Tower, TowerOnGymnasiumsBase])
def test_the_api_of_gym_021_runs_and_its_time_limit_decides_the_flags(make):
    with vecenv.AsyncVectorEnv([make] * 2, autoreset_mode=SAME_STEP, **quick(1)) as envs:
        assert envs.reset(seed=40)[0].tolist() == [40, 41]
        envs.set_attr("floor", 100, 1)
        *_, (observations, _, terminated, truncated, info) = map(envs.step, [[0, 0]] * 2 + [[0, 1]])
        assert (terminated.tolist(), truncated.tolist()) == ([False, True], [True, False])
        assert (observations.tolist(), info["final_obs"].tolist()) == ([40, 100], [43, 103])
        assert envs.get_attr("floor") == (40, 100)
        assert make is not Tower or envs.render() == ("rgb_array",) * 2


@pytest.mark.needs("gym")
def test_an_env_of_the_gym_package_runs_with_its_spaces_converted():
    old = pytest.importorskip("gym")

    def nested(spaces):
        parts = [("b", spaces.Box(-1, 1, (2,))), ("a", spaces.MultiDiscrete([2, 3]))]
        others = spaces.Discrete(3, start=1), spaces.MultiBinary(2), spaces.Text(4)
        return spaces.Tuple([spaces.Dict(parts), *others])

    def make():
        env = old.make("CartPole-v1", disable_env_checker=True)
        env.action_space = nested(old.spaces)
        env.step = lambda action, step=env.step: step(int(action[1]) % 2)
        return env

    alone = gym.make("CartPole-v1")
    with vecenv.AsyncVectorEnv([make] * 2, **quick(1)) as envs:
        assert envs.single_action_space == nested(gym.spaces)
        assert envs.single_observation_space.shape == (4,)
        assert_same(envs.reset(seed=3)[0][1], alone.reset(seed=4)[0])
        actions = envs.action_space.sample()
        assert_same(envs.step(actions)[0][1], alone.step(int(actions[1][1]) % 2)[0])
