"""Atari is scored by whole games, with rewards that are not clipped."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest

import vecenv
import vecenv.envpool as envpool
from vecenv.envs import AtariEnv

pytest.importorskip("ale_py")


def cleanrls_stack():
    from stable_baselines3.common import atari_wrappers as sb3

    env = gym.make("ale_py:ALE/Breakout-v5", frameskip=1, obs_type="ram")
    env = sb3.NoopResetEnv(gym.wrappers.RecordEpisodeStatistics(env))
    env = sb3.FireResetEnv(sb3.EpisodicLifeEnv(sb3.MaxAndSkipEnv(env)))
    return gym.wrappers.TransformReward(env, lambda reward: reward / 7)


def sway(observations):
    return 2 + observations.reshape(len(observations), -1).sum(1, int) // 3 % 2


@pytest.fixture(scope="module")
def whole_games():
    games = []
    for seed in range(3):
        with cleanrls_stack() as env:
            (observation, info), lives = env.reset(seed=seed), 0
            while "episode" not in info:
                observation, _, lost, _, info = env.step(sway(observation[None])[0])
                lives += lost
                if lost and "episode" not in info:
                    observation, _ = env.reset()
        assert lives == 5
        games.append((info["episode"]["r"], info["episode"]["l"]))
    assert len(set(games)) > 1 and any(score for score, _ in games)
    return games


@pytest.mark.parametrize(
    ("front", "count", "mode"),
    [
        (vecenv.AsyncVectorEnv, 1, "SameStep"),
        (vecenv.AsyncVectorEnv, 3, "NextStep"),
        (vecenv.Pool, 2, "Disabled"),
    ],
)
def test_cleanrls_stack_plays_the_same_whole_games(front, count, mode, whole_games):
    with front([cleanrls_stack] * count, autoreset_mode=mode, num_workers=0) as envs:
        vecenv.evaluate(envs, sway, count, seed=9, max_steps=3)  # This leaves games running.
        result = vecenv.evaluate(envs, sway, 3)
    assert [*zip(result.returns, result.lengths, strict=True)] == whole_games
    assert [info["lives"] for info in result.infos] == [0] * 3


@pytest.mark.parametrize("make", [envpool.make_gym, envpool.make_dm])
def test_envpools_lives_and_clipping_hide_nothing(make):
    options = {"episodic_life": True, "reward_clip": True, "max_episode_steps": 330}
    with AtariEnv("space_invaders", **options) as env:
        env.reset(seed=3)
        score, lost, truncated = 0, 0, False
        while not truncated:
            *_, terminated, truncated, info = env.step(4)
            score, lost = score + info["reward"], lost + terminated
            if terminated:
                env.reset()
    assert lost and score > 20
    with make("SpaceInvaders-v5", **options, num_workers=0) as envs:
        result = vecenv.evaluate(envs, lambda _: np.array([4]), 1, seed=3)
    assert (result.returns[0], result.lengths[0]) == (score, 330)


def test_ales_vector_env_is_scored_only_if_it_tells_the_score():
    task, options = "ale_py:ALE/SpaceInvaders-v5", {"max_num_frames_per_episode": 600}
    with (
        vecenv.make_vec(task, num_workers=0) as envs,
        pytest.raises(ValueError, match="reward_clipping=False"),
    ):
        vecenv.evaluate(envs, print)
    options["reward_clipping"] = False
    with contextlib.closing(gym.make_vec(task, 2, **options)) as theirs:
        theirs.reset(seed=3)
        scores, playing = np.zeros(2), np.ones(2, bool)
        while playing.any():
            _, rewards, terminated, truncated, _ = theirs.step(np.array([4, 4]))
            scores, playing = scores + rewards * playing, playing & ~(terminated | truncated)
    with vecenv.make_vec(task, num_workers=0, **options) as envs:
        result = vecenv.evaluate(envs, lambda _: np.array([4]), 2, seed=3)
    assert result.returns.tolist() == scores.tolist() and scores.min() > 5
