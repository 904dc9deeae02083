"""`make_vec` builds what `gymnasium.make_vec` builds."""

import contextlib
from functools import partial

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec, VectorizeMode

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Echo
from tests.support.lockstep import SAME_STEP, record


def own_metadata(env):
    """Gymnasium 1.2 writes the autoreset mode into whichever dict it finds."""
    env.metadata = dict(env.metadata)
    return env


ARGUMENTS = {
    "id": "Pendulum-v1",
    "num_envs": 3,
    "wrappers": [partial(gym.wrappers.FrameStackObservation, stack_size=2), own_metadata],
    "vector_kwargs": {"autoreset_mode": SAME_STEP},
    "g": 3.0,
    "max_episode_steps": 6,
}


@pytest.mark.parametrize("mode", [None, VectorizeMode.SYNC])
def test_envs_and_spec_equal_gymnasiums(mode):
    with (
        vecenv.make_vec(vectorization_mode=mode, **ARGUMENTS) as envs,
        contextlib.closing(gym.make_vec(vectorization_mode="sync", **ARGUMENTS)) as sync,
    ):
        assert_same(record(envs, 15), record(sync, 15))
        assert bool(envs.workers) == (mode is None)
        assert repr(envs) == "AsyncVectorEnv(Pendulum-v1, num_envs=3)"
        recorded = "async" if mode is None else "sync"
        assert envs.spec.kwargs == {**sync.spec.kwargs, "vectorization_mode": recorded}


def test_a_spec_builds_the_same_again_and_is_left_as_it_was():
    with vecenv.make_vec(**ARGUMENTS, num_workers=1, context="fork") as envs:
        kwargs = dict(envs.spec.kwargs)
        with vecenv.make_vec(envs.spec) as again:
            assert len(again.workers) == 1 and again.context == "fork"
            assert_same(record(again, 15), record(envs, 15))
    assert envs.spec.kwargs == kwargs
    assert gym.spec("Pendulum-v1").kwargs == {}


def test_an_id_that_only_the_parent_registered_works(monkeypatch):
    class Local(Echo):
        pass

    spec = EnvSpec("Local-v0", Local, kwargs={"index": 4}, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with vecenv.make_vec("Local-v0", 2, vector_kwargs={"num_workers": 1}, length=9) as envs:
        assert envs.get_attr("index") == (4, 4) and envs.get_attr("length") == (9, 9)
        assert len(envs.workers) == 1


def test_an_id_can_name_its_module():
    with vecenv.make_vec("ale_py:ALE/Pong-v5", 1, "sync") as envs:
        assert envs.reset(seed=0)[0].shape == (1, 210, 160, 3)


def test_gymnasiums_own_make_vec_can_be_redirected(monkeypatch):
    monkeypatch.setattr(gym.vector, "AsyncVectorEnv", vecenv.AsyncVectorEnv)
    with gym.make_vec("CartPole-v1", 2, "async", {"context": "fork"}) as envs:
        assert isinstance(envs, vecenv.AsyncVectorEnv) and envs.spec.id == "CartPole-v1"
        assert envs.reset(seed=0)[0] in envs.observation_space


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"id": 3}, gym.error.Error, "string or an EnvSpec"),
        ({"id": "CartPol-v1"}, gym.error.NameNotFound, "CartPole"),
        ({"num_envs": 0}, ValueError, "num_envs must be an integer from 1 to"),
        ({"vectorization_mode": "parallel"}, ValueError, "vectorization_mode must be one of"),
        ({"vectorization_mode": "sync", "num_workers": 2}, ValueError, "num_workers must be 0"),
        ({"num_workers": 1, "vector_kwargs": {"num_workers": 2}}, TypeError, "given twice"),
        ({"vector_kwargs": {"typo": 1}}, TypeError, "Unknown option 'typo'"),
        ({"vectorization_mode": "sync", "typo": 1}, TypeError, "typo"),
        ({"wrappers": gym.wrappers.ClipAction}, TypeError, "wrappers must be a list"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        vecenv.make_vec(**{"id": "CartPole-v1", **arguments})
