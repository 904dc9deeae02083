"""SB3's wrappers. They are imported late, since a process that holds torch is slow to fork."""

import importlib.util
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

from tests.slices.batched.test_atari import assert_equals_the_real_stack, game
from tests.slices.batched.twins import timeless
from tests.support.compare import assert_same
from tests.support.lockstep import NEXT_STEP, SAME_STEP

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("stable_baselines3"), reason="no SB3")


def cleanrl():
    from stable_baselines3.common import atari_wrappers as sb3

    env = w.RecordEpisodeStatistics(gym.make("ale_py:BreakoutNoFrameskip-v4"))
    env = sb3.EpisodicLifeEnv(sb3.MaxAndSkipEnv(sb3.NoopResetEnv(env, 30), 4))
    env = w.ResizeObservation(sb3.ClipRewardEnv(sb3.FireResetEnv(env)), (84, 84))
    return w.FrameStackObservation(w.GrayscaleObservation(env), 4)


def sb3s(limit=63, **arguments):
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    env = game(repeat_action_probability=0.0, max_episode_steps=limit)
    return AtariWrapper(Monitor(env, info_keywords=("lives",)), **arguments)


@pytest.mark.parametrize(
    ("mode", "steps", "factory"),
    [
        (NEXT_STEP, 50, cleanrl),
        (SAME_STEP, 20, partial(sb3s, action_repeat_probability=0.3)),
        pytest.param(SAME_STEP, 1000, cleanrl, marks=pytest.mark.slow),
        pytest.param(NEXT_STEP, 1000, partial(sb3s, limit=900), marks=pytest.mark.slow),
    ],
)
def test_an_atari_stack_equals_the_real_one(mode, steps, factory, fallbacks):
    assert_equals_the_real_stack(mode, steps, factory)
    assert not fallbacks


@pytest.mark.usefixtures("few_envs_are_batched")
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5", "Ant-v4"])
def test_sb3s_make_vec_env_gives_what_its_own_class_does(env_id, tmp_path):
    from stable_baselines3.common.env_util import make_vec_env

    from vecenv.sb3 import SubprocVecEnv

    make = partial(make_vec_env, env_id, 3, 0, env_kwargs={"max_episode_steps": 12})
    ours = make(monitor_dir=tmp_path, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"num_workers": 0})
    theirs = make()
    assert_same(ours.reset(), theirs.reset())
    theirs.action_space.seed(0)
    for _ in range(30):
        actions = np.array([theirs.action_space.sample() for _ in range(3)])
        found, expected = ours.step(actions), theirs.step(actions)
        assert_same(found[:3], expected[:3])
        assert_same(timeless(list(found[3])), timeless(expected[3]))
    episodes = ours.env_method("get_episode_rewards")
    assert_same(episodes, theirs.env_method("get_episode_rewards"))
    assert ours.stats().workers[0].kind != "plain"
    ours.close(), theirs.close()
    assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 2 + len(episodes[0])
