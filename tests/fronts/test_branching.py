"""`get_state` and `set_state`, against plain envs that are played up to the same point."""

import pickle
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Echo, echoes
from tests.support.resuming import play, started, vector


def normalized(name, length=6):
    return gym.wrappers.NormalizeObservation(gym.make(name, max_episode_steps=length))


def assert_branches(make, before, chosen, mode="NextStep", workers=0):
    """The oracle gives the chosen envs the seed and the actions of env 1, from the start."""
    sources = [1 if env in chosen else env for env in range(6)]
    oracle = gym.vector.SyncVectorEnv([make] * 6, autoreset_mode=gym.vector.AutoresetMode(mode))
    with vector(make, 6, workers, autoreset_mode=mode) as envs:
        envs.action_space.seed(0)
        envs.reset(seed=0)
        latest, _ = oracle.reset(seed=sources)
        for _ in range(before):
            envs.step(actions := envs.action_space.sample())
            latest, *_ = oracle.step(actions[sources])
        state = pickle.loads(pickle.dumps(envs.get_state(1)))
        assert_same(envs.set_state(state, chosen), latest)
        actions = [envs.action_space.sample() for _ in range(9)]
        expected = [oracle.step(each)[:4] for each in actions]
        assert_same([envs.step(each)[:4] for each in actions], expected)
        for _ in range(2):  # The same state again, into envs that have moved on.
            envs.set_state(state)
            found = [envs.step(each)[0][chosen] for each in actions]
            assert_same(found, [each[0][chosen] for each in expected])
    oracle.close()


@settings(max_examples=8)
@given(
    st.integers(0, 14),
    st.lists(st.integers(0, 5), min_size=1, unique=True),
    st.sampled_from(["NextStep", "SameStep"]),
)
def test_chosen_envs_go_on_as_the_source_would_and_the_others_as_before(before, chosen, mode):
    assert_branches(partial(normalized, "CartPole-v1"), before, chosen, mode)


def test_mujoco_branches_across_workers():
    assert_branches(partial(normalized, "Hopper-v5", 12), 8, [0, 4, 5], workers=2)


def test_a_changed_model_and_the_global_generators_go_with_the_state():
    def make():
        return gym.wrappers.TransformReward(gym.make("Hopper-v5"), lambda r: r + random.random())

    with started(vector(make, 3, 2)) as envs:
        envs.apply(lambda env: env.unwrapped.model.body_mass.fill(9), env_id=0)
        play(envs, 2)
        envs.set_state(envs.get_state(0))
        for _ in range(5):
            observations, rewards, *_ = envs.step(np.ones((3, 3)))
            assert (observations == observations[0]).all() and len(set(rewards)) == 1


class Heavier(gym.Wrapper):
    def step(self, action):
        self.unwrapped.model.body_mass[1:] += 1
        return self.env.step(action)


@pytest.mark.parametrize("wrapper", [gym.wrappers.ClipAction, Heavier])
def test_a_model_is_put_back_however_often_and_by_whatever_it_was_changed(wrapper):
    with started(vector(lambda: wrapper(gym.make("InvertedPendulum-v5")), 2, 1)) as envs:
        light = envs.get_state(0)
        envs.apply(lambda env: env.unwrapped.model.body_mass.fill(9))
        states, expected = {"light": light, "heavy": envs.get_state(0)}, {}
        for name in ("heavy", "light", "light", "light", "heavy", "heavy", "apply", "heavy"):
            if name == "apply":
                envs.apply(lambda env: env.unwrapped.model.body_mass.fill(2))
                continue
            envs.set_state(states[name])
            found = envs.step(np.ones((2, 1), np.float32))[0]
            assert_same(found, expected.setdefault(name, found))
        assert (expected["light"] != expected["heavy"]).any()


def test_a_rank_is_copied_with_the_state():
    with vecenv.AsyncVectorEnv(echoes(3), num_workers=0) as envs:
        envs.reset()
        assert envs.set_state(envs.get_state(2), 0)[:, 0].tolist() == [2, 1, 2]


def test_a_pool_drops_what_the_chosen_envs_have_in_flight():
    with vecenv.Pool(echoes(3), 1, context="fork", num_workers=2) as pool:
        pool.async_reset()
        pool.drain()
        state = pool.get_state(2)
        pool.send([5, 6], [0, 1])
        assert pool.set_state(state, 0).tolist() == [[2, 0, 0, -1], [1, 0, 1, 6], [2, 0, 0, -1]]
        assert pool.drain()[4]["env_id"].tolist() == [1]
        assert pool.step([7], [0])[0].tolist() == [[2, 0, 1, 7]]


def test_sb3s_class_takes_the_state_of_another_class():
    pytest.importorskip("stable_baselines3")
    from vecenv.sb3 import SubprocVecEnv

    with started(vector(Echo, autoreset_mode="SameStep")) as envs:
        envs.step([3, 4])
        state = envs.get_state(1)
    with SubprocVecEnv([Echo] * 2, num_workers=0) as envs:
        envs.reset()
        assert envs.set_state(state, -1).tolist() == [[0, 0, 0, -1], [0, 0, 1, 4]]
        assert envs.step(np.array([1, 1]))[0][:, 2].tolist() == [1, 2]


CARTPOLE = partial(gym.make, "CartPole-v1")


def state_of(make, **options):
    with started(vector(make, **options)) as envs:
        return envs.get_state(0)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda envs: state_of(Echo), "shapes"),
        (lambda envs: state_of(CARTPOLE, autoreset_mode="SameStep"), "autoreset mode"),
        (lambda envs: state_of(lambda: gym.wrappers.ClipReward(CARTPOLE(), 0, 1)), "ClipReward"),
        (lambda envs: state_of(partial(CARTPOLE, max_episode_steps=3)), "max_episode_steps"),
        (lambda envs: envs.state_dict(), r"found the result of state_dict\(\)"),
        (lambda envs: {**envs.get_state(0), "data": b"?"}, "damaged"),
        (lambda envs: None, "get_state"),
    ],
)
def test_a_state_of_another_kind_changes_nothing(spoil, problem):
    with started(vector(CARTPOLE)) as envs, started(vector(CARTPOLE)) as twin:
        with pytest.raises(vecenv.VecEnvError, match=problem):
            envs.set_state(spoil(envs))
        assert_same(play(envs, 9), play(twin, 9))


def test_one_env_of_another_kind_keeps_all_as_they_are():
    fns = [CARTPOLE, CARTPOLE, lambda: gym.wrappers.NormalizeReward(CARTPOLE())]
    with vecenv.AsyncVectorEnv(fns, num_workers=0) as envs:
        observations, _ = envs.reset(seed=0)
        with pytest.raises(vecenv.VecEnvError, match="env 2 does not fit"):
            envs.set_state(envs.get_state(0))
        assert_same(envs.set_state(envs.get_state(0), 0), observations)


def test_bad_ids_and_a_pending_step_are_refused():
    with started(vector(CARTPOLE)) as envs:
        state = envs.get_state(0)
        for env_id in (None, [0, 1]):
            with pytest.raises(TypeError, match="one env"):
                envs.get_state(env_id)
        with pytest.raises((IndexError, ValueError), match="2"):
            envs.set_state(state, [2])
        envs.step_async([0, 0])
        with pytest.raises(gym.error.AlreadyPendingCallError, match="set_state"):
            envs.set_state(state)
        envs.step_wait()
