"""`LegacyAutoreset`, against a plain loop that ends episodes as Gymnasium 0.29 did."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import vecenv
from tests.support.envs import echoes
from tests.support.training import Reusing, Varied
from vecenv.wrappers import LegacyAutoreset

MODES = list(AutoresetMode)


def assert_rows(info, expected):
    """A batched info holds these dicts, and nothing else."""
    keys = {key for row in expected for key in row}
    assert set(info) == keys | {f"_{key}" for key in keys}
    for key in keys:
        assert info[f"_{key}"].tolist() == [key in row for row in expected]
        if isinstance(info[key], dict):
            assert_rows(info[key], [row.get(key, {}) for row in expected])
            continue
        for value, row in zip(info[key], expected, strict=True):
            if key in row:
                np.testing.assert_equal(value, row[key])
            elif key.startswith("final_"):
                assert value is None


def assert_follows_a_plain_loop(envs):
    loop = [Varied() for _ in range(envs.num_envs)]
    envs.reset(seed=5)
    for index, env in enumerate(loop):
        env.reset(seed=5 + index)
    steps_with_an_end = 0
    for actions in np.random.default_rng(0).integers(3, size=(60, len(loop))):
        observations, rewards, terminated, truncated, info = envs.step(actions)
        rows = []
        for index, env in enumerate(loop):
            observation, *outcome, row = env.step(actions[index])
            if outcome[1] or outcome[2]:
                ending = {"final_observation": observation, "final_info": row}
                observation, row = env.reset()
                row |= ending
            rows.append(row)
            np.testing.assert_equal({k: v[index] for k, v in observations.items()}, observation)
            assert [rewards[index], terminated[index], truncated[index]] == outcome
        assert_rows(info, rows)
        steps_with_an_end += "final_info" in info
    assert 0 < steps_with_an_end < 60


@pytest.mark.parametrize("mode", MODES)
def test_episodes_end_in_the_old_way_whatever_the_mode(mode):
    with LegacyAutoreset(vecenv.AsyncVectorEnv([Varied] * 3, autoreset_mode=mode)) as envs:
        assert_follows_a_plain_loop(envs)
        assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        assert envs.unwrapped.metadata["autoreset_mode"] is mode
    assert envs.closed


def test_any_vector_env_in_same_step_mode_can_be_wrapped(monkeypatch):
    monkeypatch.setattr(Varied, "metadata", {})  # Gymnasium writes its mode there.
    inner = gym.vector.SyncVectorEnv([Varied] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    with LegacyAutoreset(gym.vector.VectorWrapper(inner)) as envs:
        assert_follows_a_plain_loop(envs)


@pytest.mark.parametrize("mode", MODES)
def test_a_final_observation_is_not_written_over(mode):
    env_fns = [partial(Reusing, 1), partial(Reusing, 3)]
    inner = vecenv.AsyncVectorEnv(env_fns, copy=False, autoreset_mode=mode, num_workers=0)
    with LegacyAutoreset(inner) as envs:
        envs.reset()
        observations, _, _, _, info = envs.step([0, 0])
        assert observations["count"].tolist() == [[0, 0], [1, 1]]
        assert info["final_observation"][0]["count"].tolist() == [1, 1]
        assert info["final_info"].tolist() == [{"count": 1}, None]


def test_an_old_logging_loop_finds_each_episodes_statistics():
    wrappers = [gym.wrappers.RecordEpisodeStatistics]
    with LegacyAutoreset(vecenv.make_vec("CartPole-v1", 2, wrappers=wrappers)) as envs:
        envs.reset(seed=0)
        logged, counted, totals = [], [], np.zeros(2)
        for _ in range(50):
            _, rewards, terminated, truncated, infos = envs.step(np.zeros(2, int))
            logged += [info["episode"]["r"] for info in infos.get("final_info", ()) if info]
            totals += rewards
            counted += totals[terminated | truncated].tolist()
            totals[terminated | truncated] = 0
    assert logged == counted and len(logged) > 4


def test_the_methods_of_the_vector_env_show_through():
    with LegacyAutoreset(vecenv.AsyncVectorEnv(echoes(2, length=1), num_workers=0)) as envs:
        envs.reset()
        envs.step_async(np.array([4, 5]))
        observations, _, _, _, info = envs.step_wait()
        assert [observation[3] for observation in info["final_observation"]] == [4, 5]
        assert observations[:, 1].tolist() == list(envs.get_attr("episode")) == [1, 1]


def test_what_it_cannot_wrap_is_refused():
    with pytest.raises(TypeError, match="wraps a vector env"):
        LegacyAutoreset(Varied())
    with vecenv.make_vec("CartPole-v1", 2, num_workers=0) as envs:
        with pytest.raises(ValueError, match=r"through a NormalizeReward.*SAME_STEP"):
            LegacyAutoreset(gym.wrappers.vector.NormalizeReward(envs))
        with pytest.raises(TypeError, match="already"):
            LegacyAutoreset(LegacyAutoreset(envs))
