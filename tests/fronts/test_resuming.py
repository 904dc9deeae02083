"""Checkpoints on each front, and those that are refused."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
import vecenv.envpool
from tests.support.compare import assert_same
from tests.support.envs import Echo, Scripted, Word, echoes
from tests.support.fronts import poisoned, probes
from tests.support.resuming import assert_resumes, play, started, vector

CARTPOLE = partial(gym.make, "CartPole-v1", max_episode_steps=6)


@pytest.mark.parametrize(("workers", "options"), [((2, 3), {}), ((1, 0), {"copy": False})])
def test_settings_options_and_a_due_autoreset_resume_on_other_workers(workers, options):
    def prepare(envs):
        envs.set_attr("gravity", [1.6, 3.7, 9.8])
        envs.set_autoreset_options({"low": 0.1, "high": 0.11}, env_id=1)

    assert_resumes(CARTPOLE, 6, 9, workers, prepare, count=3, **options)


def test_loose_observations_and_long_rewards_resume():
    make = partial(Scripted, Word(), first={"word": "z"}, reward=np.array([1.0, 2.0]))
    assert_resumes(make, 1, 2)


def test_a_checkpoint_from_before_the_first_reset_loads():
    with vector(CARTPOLE) as envs, vector(CARTPOLE) as others:
        others.load_state_dict(envs.state_dict())
        assert_same(others.reset(seed=0), envs.reset(seed=0))


@pytest.mark.parametrize("fault", ["raise", "segfault"])
def test_a_restart_after_resuming_has_the_settings_and_seed_of_the_unbroken_run(fault):
    def rest(envs):
        results = [envs.step(poisoned(fault, 1, 2)), envs.step([0, 0]), envs.step([0, 0])]
        return results, envs.get_attr("mark"), envs.get_attr("np_random_seed")

    make = partial(vecenv.AsyncVectorEnv, probes(2), context="fork", num_workers=2)
    with make(on_failure="restart") as envs:
        envs.reset(seed=0)
        envs.set_attr("mark", [4, 5])
        envs.step(poisoned(fault, 1, 2))
        state, expected = envs.state_dict(), rest(envs)
    with make(on_failure="restart") as envs:
        envs.load_state_dict(state)
        assert_same(rest(envs), expected)


def turns(pool, count):
    results = []
    for _ in range(count):
        results.append(batch := pool.recv())
        batch[4].get("episode", {}).pop("t", None)
        pool.send(batch[4]["env_id"] % 2, batch[4]["env_id"])
    return results


@settings(max_examples=8)
@given(
    st.integers(1, 5), st.sampled_from(["NextStep", "SameStep"]), st.integers(0, 25), st.booleans()
)
def test_a_wrapped_pool_resumes_with_results_in_flight(size, mode, before, ordered):
    def make():
        pool = vecenv.Pool(
            [CARTPOLE] * 5, size, ordered=ordered, autoreset_mode=mode, num_workers=0
        )
        pool = vecenv.wrappers.RecordEpisodeStatistics(pool)
        return vecenv.wrappers.NormalizeReward(vecenv.wrappers.NormalizeObservation(pool))

    with make() as unbroken, make() as saved, make() as resumed:
        for pool in (unbroken, saved):
            pool.async_reset(seed=0)
            turns(pool, before)
            held = pool.recv()[4]["env_id"]
        resumed.load_state_dict(saved.state_dict())
        for pool in (unbroken, saved, resumed):
            pool.send(held % 2, held)
        expected = turns(unbroken, 20)
        assert_same(turns(saved, 20), expected)
        assert_same(turns(resumed, 20), expected)


@pytest.mark.parametrize("size", [2, 4])
def test_a_pool_resumes_on_other_workers_whatever_it_was_doing(size):
    make = partial(vecenv.Pool, echoes(4, 2), size, ordered=True, context="fork")
    with make(num_workers=2) as pool:
        pool.async_reset(seed=0)
        turns(pool, 3)
        state, expected = pool.state_dict(), turns(pool, 9)
    with make(num_workers=3) as pool:
        pool.async_reset(seed=9)
        assert pool.load_state_dict(state)[:, 0].tolist() == [0, 1, 2, 3]
        assert_same(turns(pool, 9), expected)


@pytest.mark.parametrize("size", [2, 3])
def test_envpools_front_resumes(size):
    def rest(pool):
        results = []
        for _ in range(30):
            results.append(batch := pool.recv())
            pool.send(np.ones(size, int), batch[4]["env_id"])
        return results

    make = partial(vecenv.envpool.make_gymnasium, "CartPole-v1", num_envs=3, batch_size=size)
    with make(num_workers=0, seed=1) as pool, make(num_workers=0, seed=2) as other:
        pool.async_reset()
        rest(pool)
        assert other.load_state_dict(pool.state_dict()).shape == (3, 4)
        assert_same(rest(other), rest(pool))


def test_an_env_that_raised_is_named_or_truncated():
    with vecenv.AsyncVectorEnv(echoes(2), num_workers=0) as envs:
        envs.reset()
        with pytest.raises(ArithmeticError):
            envs.step([0, -1])
        with pytest.raises(vecenv.VecEnvError, match=r"env 1 cannot be saved.*Reset it"):
            envs.state_dict()
        envs.load_state_dict(envs.state_dict(strict=False))
        assert envs.step([0, 0])[3].tolist() == [False, True]


def changed(state, **changes):
    return {**state, **changes}


def of(*arguments, front=vector, **options):
    with front(*arguments, **options) as envs:
        return envs.state_dict()


def mixed():
    fns = [CARTPOLE, partial(CARTPOLE, sutton_barto_reward=True)]
    with started(vecenv.AsyncVectorEnv(fns, num_workers=0)) as envs:
        return envs.state_dict()


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda state: {"envs": state}, "not a vecenv checkpoint"),
        (lambda state: pickle.dumps(state), "not a vecenv checkpoint"),
        (lambda state: changed(state, version=3), "version 3"),
        (lambda state: changed(state, data=state["data"][:-1]), "damaged"),
        (lambda state: changed(state, data=state["data"].replace(b"Pole", b"Pale")), "damaged"),
        (lambda _: of(CARTPOLE, 3), "number of envs 3"),
        (lambda _: of(CARTPOLE, autoreset_mode="SameStep"), "autoreset mode"),
        (lambda _: of(Echo), "shapes"),
        (lambda _: of([CARTPOLE] * 2, front=vecenv.Pool, num_workers=0), "class Pool"),
        (lambda _: of(lambda: gym.wrappers.NormalizeReward(CARTPOLE())), "env 0.*NormalizeReward"),
        (lambda _: mixed(), "env 1 does not fit.*sutton_barto_reward=True"),
    ],
)
def test_a_damaged_checkpoint_or_one_of_other_envs_changes_nothing(spoil, problem):
    with started(vector(CARTPOLE)) as envs, started(vector(CARTPOLE)) as twin:
        state = spoil(envs.state_dict())
        assert_same(play(envs, 3), play(twin, 3))
        with pytest.raises(vecenv.VecEnvError, match=problem):
            envs.load_state_dict(state)
        assert_same(play(envs, 9), play(twin, 9))


def test_a_pools_wrappers_must_be_those_that_were_saved():
    with vecenv.Pool([CARTPOLE], num_workers=0) as pool:
        wrapped = vecenv.wrappers.NormalizeReward(pool)
        for saver, loader in ((pool, wrapped), (wrapped, pool)):
            with pytest.raises(vecenv.VecEnvError, match="NormalizeReward"):
                loader.load_state_dict(saver.state_dict())


def test_a_pending_step_a_hosted_env_and_a_bad_option_are_refused():
    with started(vector(CARTPOLE)) as envs:
        envs.step_async([0, 0])
        with pytest.raises(gym.error.AlreadyPendingCallError, match="state_dict"):
            envs.state_dict()
        envs.step_wait()
    hosted = partial(vecenv.make_vec, "CartPole-v1", 2, "vector_entry_point", num_workers=0)
    with hosted() as envs, pytest.raises(ValueError, match="no checkpoints"):
        envs.state_dict()
    with pytest.raises(ValueError, match="checkpoints=True"):
        hosted(checkpoints=True)
    with pytest.raises(TypeError, match="True or False"):
        vector(CARTPOLE, checkpoints="folder")
