"""Envs that cannot be copied: resumed by a replay, or named, or ended as a truncation."""

import os
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.support.compare import assert_same
from tests.support.resuming import assert_resumes, play, started, vector


class Engine:
    def __init__(self):
        self.lock, self.place = threading.Lock(), 0.0


class Native(gym.Env):
    """Its count of episodes outlives a reset, and decides each one's length."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, noisy=False):
        self.engine, self.noisy, self.episodes, self.gain = Engine(), noisy, 0, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.steps, self.engine.place = self.episodes + 1, 0, self.np_random.random()
        return np.array([self.engine.place, 0]), {}

    def step(self, action):
        noise = int.from_bytes(os.urandom(4), "little") / 2**32 if self.noisy else 0
        self.engine.place += self.gain * action[0] + self.np_random.random() + noise
        self.steps += 1
        ended = self.steps == 4 + self.episodes
        return np.array([self.engine.place, self.steps]), self.engine.place, ended, False, {}

    def push(self):
        self.engine.place += 1


def normalized(noisy=False):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(Native(noisy)))


@settings(max_examples=5)
@given(st.sampled_from(vecenv.AutoresetMode), st.integers(1, 20))
def test_a_replay_resumes_at_any_step_with_calls_settings_and_statistics(mode, steps):
    def prepare(envs):
        envs.set_attr("gain", [2.0, 3.0])
        envs.call("push")

    assert_resumes(normalized, steps, 12, prepare=prepare, autoreset_mode=mode, checkpoints=True)


def test_a_replay_resumes_on_other_workers_and_leaves_no_log(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert_resumes(normalized, 9, 12, (2, 1), checkpoints=True)
    assert list(tmp_path.glob(".live-*")) == []


def test_a_replay_needs_the_option_where_it_is_loaded_too():
    with started(vector(Native, checkpoints=True)) as envs, vector(Native) as others:
        state = envs.state_dict()
        with pytest.raises(vecenv.VecEnvError, match="needs checkpoints=True"):
            others.load_state_dict(state)


def test_a_long_episode_is_replayed_whole():
    with started(vector(Native, 1, checkpoints=True)) as envs:
        envs.set_attr("episodes", 10**6)
        for _ in range(6000):  # More than the log's buffer holds.
            envs.step(np.ones((1, 1), np.float32))
        state, expected = envs.state_dict(), play(envs, 2)
        envs.load_state_dict(state)
        assert_same(play(envs, 2), expected)


def test_without_a_log_the_env_is_named_with_the_remedy():
    fns = [lambda: gym.wrappers.TransformReward(Native(), abs)] * 2
    with started(vecenv.AsyncVectorEnv(fns, num_workers=0)) as envs:
        expected = r"(?s)env 0 \(like 1 more\).*Native\.engine.*checkpoints=True.*strict=False"
        with pytest.raises(vecenv.VecEnvError, match=expected):
            envs.state_dict()
        assert len(play(envs, 2)) == 2


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("logged", [False, True])
def test_an_episode_that_is_lost_ends_as_a_truncation(mode, logged, caplog):
    make = partial(vector, partial(normalized, True), autoreset_mode=mode, checkpoints=logged)
    with started(make()) as envs:
        latest = play(envs, 3)[-1][0]
        state, statistics = envs.state_dict(strict=logged), envs.get_attr("return_rms")
    with make() as envs:
        if logged:
            with pytest.raises(vecenv.VecEnvError, match=r"(?s)env 0.*not verify.*strict=False"):
                envs.load_state_dict(state)
            with pytest.raises(gym.error.ResetNeeded, match="load_state_dict"):
                play(envs, 1)
        assert_same(envs.load_state_dict(state, strict=False if logged else None), latest)
        assert "env 0" in caplog.text
        for found, saved in zip(envs.get_attr("return_rms"), statistics, strict=True):
            assert_same(vars(found), vars(saved))
        envs.load_state_dict(envs.state_dict())  # Nothing more is lost by saving it again.
        (observations, rewards, terminated, truncated, info), following = play(envs, 2)
        assert (rewards.tolist(), terminated.any(), truncated.all()) == ([0, 0], False, True)
        assert_same(np.stack(info.get("final_obs", observations)), latest)
        assert info["restarted"].all()
        assert not (following[2] | following[3]).any()


def test_an_episode_that_had_ended_does_not_end_again():
    with started(vector(Native)) as envs:
        assert play(envs, 5)[-1][2].all()
        envs.load_state_dict(envs.state_dict(strict=False))
        ((observations, _, terminated, truncated, info),) = play(envs, 1)
        assert (observations[:, 1].tolist(), (terminated | truncated).any()) == ([0, 0], False)
        assert info["restarted"].all()
