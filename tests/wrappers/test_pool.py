import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Scripted, echoes
from tests.support.fronts import output_of
from vecenv import wrappers

CARTPOLES = [lambda: gym.make("CartPole-v1", max_episode_steps=14)] * 3


def wrapped(envs, module, observations=True):
    envs = module.NormalizeReward(module.RecordEpisodeStatistics(envs), 0.9)
    return module.NormalizeObservation(envs) if observations else envs


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_whole_batches_equal_gymnasiums_wrappers(mode):
    scaled = mode == "NextStep"  # Gymnasium's NormalizeObservation has no other mode.
    serial = gym.vector.SyncVectorEnv(CARTPOLES, autoreset_mode=mode)
    oracle = wrapped(serial, gym.wrappers.vector, scaled)
    plain = vecenv.Pool(CARTPOLES, autoreset_mode=mode, num_workers=0)
    with wrapped(plain, wrappers, scaled) as pool:
        pool.async_reset(seed=0)
        assert_same(pool.recv()[0], oracle.reset(seed=0)[0])
        for actions in np.random.default_rng(0).integers(2, size=(60, 3)):
            *found, info = pool.step(actions, range(3))
            *expected, expected_info = oracle.step(actions)
            assert_same(found, expected)
            for key in "rl":
                assert_same(*(each.get("episode", {}).get(key) for each in (info, expected_info)))
        assert pool.episode_count == len(pool.return_queue) > 9


@settings(max_examples=10)
@given(st.integers(1, 4), st.sampled_from(vecenv.AutoresetMode), st.sets(st.integers(0, 30)))
def test_statistics_follow_each_env_through_any_batches_and_resets(size, mode, resets):
    plain = vecenv.Pool(echoes(4, 3), size, autoreset_mode=mode, num_workers=0)
    with wrappers.RecordEpisodeStatistics(plain) as pool:
        pool.async_reset(seed=0)
        for turn in range(31):
            _, _, terminated, truncated, info = pool.drain() if turn == 30 else pool.recv()
            envs, ended = info["env_id"], terminated | truncated
            if ended.any():
                assert info["episode"]["r"].tolist() == (3 * (envs + 1) * ended).tolist()
                assert info["episode"]["l"].tolist() == (3 * ended).tolist()
            pool.send(envs + 1, envs)
            if mode is vecenv.AutoresetMode.DISABLED and ended.any():
                pool.async_reset(env_id=envs[ended])
            if turn in resets:
                pool.async_reset(env_id=turn % 4)


def test_final_observations_are_scaled_and_frozen_statistics_stay():
    plain = vecenv.Pool(echoes(2, 1), autoreset_mode="SameStep", num_workers=0)
    with wrappers.NormalizeObservation(plain) as pool:
        pool.async_reset()
        pool.recv()
        pool.update_running_mean, mean, var = False, pool.obs_rms.mean, pool.obs_rms.var
        final = pool.step([5, 5], [0, 1])[4]["final_obs"][1]
        np.testing.assert_allclose(final, ([1, 0, 1, 5] - mean) / np.sqrt(var + 1e-8), 1e-6)
        assert pool.obs_rms.mean is mean
        assert pool.drain()[0].shape == (0, 4)


def test_what_they_cannot_wrap_is_refused():
    with pytest.raises(TypeError, match=r"gymnasium\.wrappers\.vector"):
        wrappers.NormalizeReward(gym.vector.SyncVectorEnv(CARTPOLES))
    with vecenv.Pool([lambda: Scripted(gym.spaces.Discrete(2))], num_workers=0) as pool:
        with pytest.raises(TypeError, match="Box"):
            wrappers.NormalizeObservation(pool)
        with pytest.raises(ValueError, match="gamma"):
            wrappers.NormalizeReward(pool, 2)


def test_importing_vecenv_is_enough_to_reach_them():
    code = "import vecenv; print(vecenv.wrappers.NormalizeReward.__name__)"
    assert output_of("-c", code) == "NormalizeReward\n"
