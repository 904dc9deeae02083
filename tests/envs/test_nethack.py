"""NetHack is reproducible when wrapped, whether or not its games share a process."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.lockstep import MODES, SAME_STEP, assert_equals_sync, quick, record
from vecenv.envs import SeedNetHack


@pytest.fixture
def nle():
    return pytest.importorskip("nle")


def nethack(length=None):
    env = gym.make("nle:NetHackScore-v0", fix_moon_phase=True, max_episode_steps=length)
    return SeedNetHack(env)


def first_maps(env, seed):
    return [env.reset(seed=s)[0]["glyphs"].tobytes() for s in (seed, None, None)]


def test_one_seed_decides_every_later_episode(nle):
    with nethack() as one, nethack() as other:
        maps = first_maps(one, 1)
        assert first_maps(other, 1) == maps
        assert first_maps(one, 1) == maps
        assert len({*maps, *first_maps(other, 2)}) == 6


def test_empty_options_are_accepted(nle):
    with nethack() as env:
        expected = env.reset(seed=3)[0]["glyphs"].copy()
        assert_same(env.reset(seed=3, options={})[0]["glyphs"], expected)


def test_another_env_is_refused():
    with pytest.raises(TypeError, match="wraps an NLE env"):
        SeedNetHack(gym.make("CartPole-v1"))


def test_the_challenge_is_refused_since_it_cannot_be_seeded(nle):
    with gym.make("nle:NetHackChallenge-v0") as env, pytest.raises(ValueError, match="seed"):
        SeedNetHack(env)


@pytest.mark.parametrize(("mode", "num_workers"), list(zip(MODES, (0, 2, 3), strict=True)))
def test_nethack_equals_sync(nle, mode, num_workers):
    env_fns = [partial(nethack, length) for length in (7, 11, 30)]
    assert_equals_sync(env_fns, 45, mode, **quick(num_workers))


def test_the_final_observation_is_not_the_next_episodes(nle):
    with vecenv.AsyncVectorEnv([partial(nethack, 2)], autoreset_mode=SAME_STEP) as envs:
        envs.reset(seed=0)
        envs.step([1])
        observations, _, _, _, info = envs.step([1])
    with nethack() as env:
        env.reset(seed=0)
        env.step(1)
        assert_same(info["final_obs"][0], env.step(1)[0])
        assert_same(observations["glyphs"][0], env.reset()[0]["glyphs"])


def test_an_unwrapped_nethack_takes_a_reset_mask(nle):
    with vecenv.make_vec("nle:NetHackScore-v0", 2, "sync") as envs:
        before, _ = envs.reset()
        after, info = envs.reset(options={"reset_mask": np.array([True, False])})
    assert info["_end_status"].tolist() == [True, False]
    assert_same(after["glyphs"][1], before["glyphs"][1])


def test_two_games_played_in_turn_are_the_same_in_one_process_and_apart(nle):
    runs = []
    for num_workers in (1, 2):
        with vecenv.AsyncVectorEnv([nethack] * 2, **quick(num_workers)) as envs:
            assert len({worker.pid for worker in envs.workers}) == num_workers
            policy = partial(np.random.default_rng(0).integers, 3, size=2)
            runs.append([record(envs, 20, seed, policy) for seed in range(0, 20, 2)])
    assert_same(*runs)
