import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.support.envs import echoes
from tests.support.lockstep import quick
from vecenv.evaluation import Evaluation


def lean(observations):
    return (observations[..., 2] > 0).astype(int)


def cartpoles(count, **options):
    return vecenv.AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * count, **options)


def plain_loop(seeds):
    env, lengths = gym.make("CartPole-v1"), []
    for seed in seeds:
        observation, ended, length = env.reset(seed=seed)[0], False, 0
        while not ended:
            observation, _, ended, _, _ = env.step(lean(observation))
            length += 1
        lengths.append(length)
    return lengths


@settings(max_examples=10)
@given(
    st.integers(1, 6), st.integers(1, 9), st.integers(0, 99), st.sampled_from(vecenv.AutoresetMode)
)
def test_episode_k_is_that_of_a_plain_loop_from_seed_plus_k(count, episodes, seed, mode):
    with cartpoles(count, num_workers=0, autoreset_mode=mode) as envs:
        result = vecenv.evaluate(envs, lean, episodes, seed)
    expected = plain_loop(range(seed, seed + episodes))
    assert result.returns.tolist() == result.lengths.tolist() == expected


def test_workers_wrappers_and_gymnasiums_class_give_the_same():
    with cartpoles(3, num_workers=2, context="fork") as envs:
        doubled = gym.wrappers.vector.TransformReward(envs, lambda rewards: 2 * rewards)
        assert (vecenv.evaluate(doubled, lean, 7).returns / 2).tolist() == plain_loop(range(7))
    serial = gym.make_vec("CartPole-v1", 2, "sync")
    assert vecenv.evaluate(serial, lean, 7).lengths.tolist() == plain_loop(range(7))


@pytest.mark.parametrize("by_name", [False, True])
def test_a_recurrent_policy_is_told_where_episodes_start(by_name):
    told = []

    def positional(observations, starts):
        told.append(starts.tolist() == (observations[:, 2] == 0).tolist())
        return [1, 1]

    def named(observations, state=None, episode_start=None):
        return positional(observations, episode_start)

    with vecenv.AsyncVectorEnv([*echoes(1, 2), *echoes(1, 3)], num_workers=0) as envs:
        result = vecenv.evaluate(envs, named if by_name else positional, 5)
    assert result.lengths.tolist() == [2, 3, 2, 3, 2]
    assert told == [True] * 6


@pytest.mark.parametrize(
    ("returns", "text"),
    [([1, 3], "2 ± 12.706"), ([*range(10)], "4.5 ± 2.1659"), ([7], "return 7 (1 episode")],
)
def test_it_prints_the_mean_with_students_interval(returns, text):
    assert text in str(Evaluation(np.array(returns, float), np.ones(len(returns), int)))


@pytest.mark.parametrize("progress", [False, True])
def test_progress_is_shown_on_request(progress, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with cartpoles(2, num_workers=0) as envs:
        vecenv.evaluate(envs, lean, 2, progress=progress)
    assert ("Evaluating" in capsys.readouterr().err) == progress


@pytest.mark.parametrize("mode", vecenv.AutoresetMode)
def test_it_gives_each_episodes_last_info(mode):
    with vecenv.AsyncVectorEnv(echoes(2, 3), num_workers=0, autoreset_mode=mode) as envs:
        result = vecenv.evaluate(envs, lambda observations: observations[:, 2], 3)
    assert result.infos == tuple({"index": env, "half": 1.0} for env in (0, 1, 0))


@pytest.mark.parametrize("kind", ["vector", "wrapped", "pool"])
def test_episodes_begin_with_the_options_of_automatic_resets(kind):
    with (vecenv.Pool if kind == "pool" else vecenv.AsyncVectorEnv)(
        echoes(3, 2), **quick(2)
    ) as envs:
        envs.set_autoreset_options([{"level": 7}, {"level": 8}, None])
        stack = gym.wrappers.vector.NormalizeObservation(envs) if kind == "wrapped" else envs
        vecenv.evaluate(stack, lambda _: [0, 0, 0], 6, seed=10)
        resets = [[each for each in own if each[0]] for own in envs.get_attr("resets")]
    assert resets == [
        [(10 + env, options), (13 + env, options)]
        for env, options in enumerate([{"level": 7}, {"level": 8}, None])
    ]


def test_an_endless_episode_gets_a_warning_that_names_max_steps():
    with vecenv.make_vec("CliffWalking-v1", 2, num_workers=0) as envs:
        result = vecenv.evaluate(envs, lambda _: [0, 0], 3, max_steps=40)
        assert result.lengths.tolist() == (-result.returns).tolist() == [40] * 3
    with (
        vecenv.make_vec("CliffWalking-v1", num_workers=0) as envs,
        pytest.raises(UserWarning, match=r"seed 4 has not ended .* max_steps"),
    ):
        vecenv.evaluate(envs, lambda _: [0], seed=4)  # The tests make each warning an error.


def test_max_steps_cuts_only_longer_episodes():
    with cartpoles(3, num_workers=0) as envs:
        result = vecenv.evaluate(envs, lean, 9, max_steps=38)
    expected = np.minimum(plain_loop(range(9)), 38)
    assert result.lengths.tolist() == expected.tolist() and expected.min() < expected.max() == 38


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_episode_that_a_restart_cut_short_is_not_counted(mode):
    options = {"context": "fork", "on_failure": "restart", "autoreset_mode": mode}
    with (
        vecenv.AsyncVectorEnv(echoes(2, 3), num_workers=1, **options) as envs,
        pytest.raises(vecenv.VecEnvError, match=r"env 1 was restarted .* seed 6"),
    ):
        vecenv.evaluate(envs, lambda _: [1, -1], 2, seed=5)


def test_bad_arguments_are_named():
    with cartpoles(1, num_workers=0) as envs:
        with pytest.raises(ValueError, match="episodes"):
            vecenv.evaluate(envs, lean, 0)
        with pytest.raises(ValueError, match="seed"):
            vecenv.evaluate(envs, lean, seed=-1)
        with pytest.raises(TypeError, match="policy"):
            vecenv.evaluate(envs, None)
        with pytest.raises(ValueError, match="max_steps"):
            vecenv.evaluate(envs, lean, max_steps=0)
    with pytest.raises(TypeError, match=r"vector envs or pools.* found <TimeLimit"):
        vecenv.evaluate(gym.make("CartPole-v1"), lean)
