import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import IN_PROCESS, assert_same
from tests.envs.oracle import real_envpool


def test_four_values_hold_what_envpools_five_do():
    options = {"num_envs": 2, "noop_max": 1, "episodic_life": True, "max_episode_steps": 40}
    oracle, seen = real_envpool("make_gym", "Breakout-v5", **options), set()
    with envpool.make("Breakout-v5", "gym", legacy_api=True, **options, **IN_PROCESS) as envs:
        assert_same(envs.reset(), oracle.reset()[0])
        for actions in np.random.default_rng(0).integers(4, size=(100, 2)):
            observations, rewards, terminated, truncated, info = oracle.step(actions)
            info["TimeLimit.truncated"] = truncated
            assert_same(envs.step(actions), (observations, rewards, terminated | truncated, info))
            seen |= set(zip(terminated.tolist(), truncated.tolist(), strict=True))
    assert seen == {(False, False), (True, False), (False, True)}


def test_a_reset_gives_its_info_on_request():
    options = {"num_envs": 2, "legacy_api": True, "gym_reset_return_info": True}
    with envpool.make_gym("CartPole-v1", **options, **IN_PROCESS) as envs:
        assert envs.reset([1])[1]["env_id"].tolist() == [1]
        envs.async_reset()
        assert envs.recv(reset=True, return_info=False).shape == (2, 4)


def test_a_time_step_has_no_legacy_form():
    pytest.importorskip("dm_env")
    with pytest.raises(ValueError, match="legacy_api"):
        envpool.make_dm("CartPole-v1", legacy_api=True)


@pytest.mark.filterwarnings("ignore")
def test_old_gyms_spaces_and_wrappers_accept_it():
    """What CleanRL's EnvPool scripts do with a pool."""
    gym = pytest.importorskip("gym")
    with envpool.make("CartPole-v1", env_type="gym", num_envs=2, legacy_api=True) as pool:
        pool.num_envs, pool.single_action_space = 2, pool.action_space
        envs = gym.Wrapper(pool)
        assert isinstance(envs.action_space, gym.spaces.Discrete) and envs.action_space.n == 2
        assert isinstance(envs.single_observation_space, gym.spaces.Box)
        assert envs.observation_space.contains(envs.reset()[0])
        _, rewards, done, info = envs.step(np.array([0, 1]))
        assert (rewards.tolist(), done.tolist()) == ([1, 1], [False, False])
        assert info["elapsed_step"].tolist() == [1, 1]
