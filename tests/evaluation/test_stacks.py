"""`evaluate` gives a plain loop's returns under normalisers, on pools and on hosted envs."""

import contextlib
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

import vecenv
import vecenv.envpool as envpool
from tests.evaluation.test_evaluation import cartpoles, lean, plain_loop
from tests.support.lockstep import quick

CARTPOLE = partial(gym.make, "CartPole-v1")
EXPECTED = plain_loop(range(5, 12))


def assert_evaluates(envs, policy=lean):
    result = vecenv.evaluate(envs, policy, 7, seed=5)
    assert result.returns.tolist() == result.lengths.tolist() == EXPECTED


def assert_keeps_statistics(envs, observed, rewarded):
    """`observed` and `rewarded` give what each of the two normalisers must keep."""
    before = pickle.dumps((observed(), rewarded()))
    mean, var = observed()[0].mean, observed()[0].var
    assert var.max() < 0.9  # It has learnt, so the policy must undo its work.
    assert_evaluates(envs, lambda observations: lean(observations * np.sqrt(var + 1e-8) + mean))
    assert pickle.dumps((observed(), rewarded())) == before


def stacked(*layers, env_fn=CARTPOLE):
    env = env_fn()
    for layer in layers:
        env = layer(env)
    return env


@pytest.mark.parametrize("mode", vecenv.AutoresetMode)
@pytest.mark.parametrize(
    "layers",
    [
        [wrappers.RecordEpisodeStatistics, wrappers.NormalizeReward],
        [wrappers.NormalizeReward, wrappers.RecordEpisodeStatistics],
        [wrappers.NormalizeReward],
        [
            partial(wrappers.RecordEpisodeStatistics, stats_key="game"),
            partial(wrappers.ClipReward, max_reward=0.5),
        ],
    ],
)
def test_wrappers_in_each_env_do_not_change_the_returns(layers, mode):
    env_fns = [partial(stacked, *layers)] * 3
    with vecenv.AsyncVectorEnv(env_fns, autoreset_mode=mode, num_workers=0) as envs:
        assert_evaluates(envs)
        cut = vecenv.evaluate(envs, lean, 4, max_steps=9)
    assert cut.returns.tolist() == cut.lengths.tolist() == [9] * 4


def test_a_time_limit_above_the_record_ends_an_episode():
    layers = wrappers.RecordEpisodeStatistics, partial(wrappers.ClipReward, max_reward=0.5)
    env_fn = partial(stacked, *layers, partial(wrappers.TimeLimit, max_episode_steps=9))
    with vecenv.AsyncVectorEnv([env_fn] * 2, num_workers=0) as envs:
        assert vecenv.evaluate(envs, lean, 3).returns.tolist() == [9] * 3


def test_the_envs_own_normalisers_keep_their_statistics_through_ctrl_c():
    layers = wrappers.NormalizeObservation, wrappers.NormalizeReward
    env_fn = partial(stacked, *layers, env_fn=partial(gym.make, "Hopper-v5"))
    actions = np.full((2, 3), 0.3)

    def interrupted(observations):
        envs.step_async(actions)
        envs._owes_wait = False  # As `step` leaves it when Ctrl-C breaks into its wait.
        raise KeyboardInterrupt

    def statistics():
        each = envs.get_attr("obs_rms") + envs.get_attr("return_rms")
        return [(rms.count, rms.mean.tolist(), rms.var.tolist()) for rms in each]

    with vecenv.AsyncVectorEnv([env_fn] * 2, **quick(1)) as envs:
        envs.reset(seed=0)
        for _ in range(5):
            envs.step(actions)
        before = statistics()
        result = vecenv.evaluate(envs, lambda _: actions, 2)
        with pytest.raises(KeyboardInterrupt):
            vecenv.evaluate(envs, interrupted)
        assert statistics() == before
        envs.reset(seed=0)
        envs.step(actions)
        assert all(new[0] > old[0] for new, old in zip(statistics(), before, strict=True))
    with vecenv.make_vec("Hopper-v5", 2, num_workers=0) as plain:
        assert (
            result.returns.tolist() == vecenv.evaluate(plain, lambda _: actions, 2).returns.tolist()
        )


@pytest.mark.parametrize("make", [partial(vecenv.make_vec, **quick(2)), gym.make_vec])
def test_gymnasiums_vector_normalisers_keep_their_statistics(make):
    mode = "sync" if make is gym.make_vec else None
    with contextlib.closing(make("CartPole-v1", 3, mode)) as base:
        inner = wrappers.vector.NormalizeObservation(base)
        envs = wrappers.vector.NormalizeReward(inner)
        envs.reset(seed=0)
        for _ in range(5):
            envs.step(np.arange(3) % 2)
        assert_keeps_statistics(
            envs,
            lambda: (inner.obs_rms, inner.update_running_mean),
            lambda: (envs.return_rms, envs.update_running_mean, envs.epsilon),
        )


@pytest.mark.parametrize("mode", vecenv.AutoresetMode)
@pytest.mark.parametrize("outermost", [wrappers.vector.DictInfoToList, gym.vector.VectorWrapper])
def test_a_vector_wrappers_record_counts(mode, outermost):
    with cartpoles(3, num_workers=0, autoreset_mode=mode) as base:
        recorded = wrappers.vector.RecordEpisodeStatistics(base, stats_key="game")
        assert_evaluates(outermost(wrappers.vector.ClipReward(recorded, max_reward=0.5)))


def test_the_legacy_autoreset_wrapper_changes_nothing():
    with vecenv.wrappers.LegacyAutoreset(cartpoles(3, num_workers=0)) as envs:
        assert_evaluates(envs)


@pytest.mark.parametrize("ours", [False, True])
def test_sb3s_normaliser_keeps_its_statistics(ours):
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    from vecenv.sb3 import SubprocVecEnv

    if ours:
        envs = VecNormalize(SubprocVecEnv([lambda: Monitor(CARTPOLE())] * 3, num_workers=0))
    else:
        envs = VecMonitor(VecNormalize(DummyVecEnv([CARTPOLE] * 3), clip_obs=1e9))
    envs.clip_obs = 1e9
    with contextlib.closing(envs):
        envs.reset()
        for _ in range(5):
            envs.step(np.arange(3) % 2)
        assert_keeps_statistics(
            envs, lambda: (envs.obs_rms, envs.training), lambda: (envs.ret_rms, envs.norm_reward)
        )
        assert vecenv.evaluate(envs, lean, 2, max_steps=4).returns.tolist() == [4, 4]


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_each_envs_monitor_outranks_a_vecmonitor():
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    env_fn = partial(stacked, Monitor, partial(wrappers.ClipReward, max_reward=0.5))
    with contextlib.closing(VecMonitor(DummyVecEnv([env_fn] * 3))) as envs:
        assert_evaluates(envs)
        envs.reset()
        envs.step(np.zeros(3, int))
        assert envs.episode_returns.tolist() == [0.5] * 3


@pytest.mark.parametrize("mode", vecenv.AutoresetMode)
@pytest.mark.parametrize("ordered", [False, True])
def test_a_pool_under_our_normalisers(mode, ordered):
    with vecenv.Pool([CARTPOLE] * 3, 2, ordered=ordered, autoreset_mode=mode, **quick(2)) as pool:
        inner = vecenv.wrappers.NormalizeObservation(vecenv.wrappers.RecordEpisodeStatistics(pool))
        envs = vecenv.wrappers.NormalizeReward(inner)
        envs.async_reset(seed=0)
        for _ in range(5):  # It is left with steps in flight.
            ids = envs.recv()[4]["env_id"]
            envs.send(ids % 2, ids)
        assert_keeps_statistics(
            envs,
            lambda: (inner.obs_rms, inner.update_running_mean),
            lambda: (envs.return_rms, envs.update_running_mean),
        )
        assert_evaluates(pool)


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize("flavour", ["gymnasium", "legacy", "dm"])
def test_each_of_envpools_flavours(flavour, batch_size):
    make = envpool.make_dm if flavour == "dm" else envpool.make_gym
    options = {"num_envs": 3, "batch_size": batch_size, "legacy_api": flavour == "legacy"}
    with make("CartPole-v1", **options, **quick(2)) as envs:
        envs.async_reset()
        assert_evaluates(envs, lambda observed: lean(getattr(observed, "obs", observed)))
        envs.async_reset()
        assert len(envs.recv()[1]) == batch_size


def test_envpool_under_gymnasiums_normaliser():
    with envpool.make_gym("CartPole-v1", num_envs=3, num_workers=0) as envs:
        assert_evaluates(wrappers.vector.NormalizeReward(envs))


def test_a_hosted_simulator_plays_its_own_episodes():
    def make(num_envs):
        return gym.make_vec("CartPole-v1", num_envs, "sync")

    with vecenv.make_vec(make, 3, "vector_entry_point", **quick(2)) as envs:
        assert_evaluates(envs)
