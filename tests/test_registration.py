"""`make_vec` builds what `gymnasium.make_vec` builds."""

import contextlib
import dataclasses
from functools import partial

import gymnasium as gym
import numpy as np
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


@pytest.mark.parametrize("options", [{}, {"autoreset_mode": "SameStep", "batch_size": 4}])
def test_an_atari_id_gives_gymnasiums_task_on_any_number_of_workers(options):
    arguments = {"id": "ale_py:ALE/Breakout-v5", "num_envs": 4, **options}
    arguments |= {"num_threads": 1, "max_num_frames_per_episode": 100}
    with (
        vecenv.make_vec(**arguments, num_workers=2, context="fork") as envs,
        contextlib.closing(gym.make_vec(**arguments)) as theirs,
    ):
        assert envs.observation_space == theirs.observation_space
        assert envs.observation_space.shape == (4, 4, 84, 84)
        (found, episodes), (expected, _) = record(envs, 30), record(theirs, 30)
    assert episodes
    for (*arrays, info), (*their_arrays, their_info) in zip(found, expected, strict=True):
        assert all(map(np.array_equal, arrays, their_arrays))
        assert info["env_id"].tolist() == [0, 1, 2, 3]
        for row in np.flatnonzero(info.get("_final_obs", [])):
            assert_same(info["final_obs"][row], their_info["final_obs"][row])
        their_info.pop("final_obs", None)
        assert_same({key: info[key] for key in their_info}, their_info)


def test_a_hosted_simulators_smaller_batch_is_refused():
    with pytest.raises(ValueError, match=r"all its 4 envs .* batch_size=2"):
        vecenv.make_vec("ale_py:ALE/Pong-v5", 4, batch_size=2, num_workers=2, context="fork")


def echo_vector(num_envs):
    return gym.vector.SyncVectorEnv([lambda: own_metadata(Echo(index=5))] * num_envs)


@pytest.mark.parametrize(
    ("entry_point", "wrappers", "index"),
    [(None, None, 5), (Echo, None, 5), (Echo, [gym.Wrapper], 0)],
)
def test_the_vector_entry_point_is_the_default_unless_there_are_wrappers(
    entry_point, wrappers, index
):
    spec = EnvSpec("Two-v0", entry_point, vector_entry_point=echo_vector, disable_env_checker=True)
    with vecenv.make_vec(spec, 2, wrappers=wrappers, num_workers=0) as envs:
        assert envs.reset()[1]["index"].tolist() == [index] * 2
        with vecenv.make_vec(envs.spec) as again:
            assert again.reset()[1]["index"].tolist() == [index] * 2


class Threaded(Echo):
    def __init__(self, threads=0):
        super().__init__(index=threads)


class Derived(Threaded):
    def __init__(self, **arguments):
        super().__init__(**arguments)


@pytest.mark.parametrize(
    "spec",
    [
        EnvSpec("Named-v0", f"{__name__}:Threaded"),
        EnvSpec("Derived-v0", Derived),
        EnvSpec("Stored-v0", lambda **arguments: Threaded(**arguments), kwargs={"threads": 1}),
        EnvSpec(
            "Hosted-v0",
            vector_entry_point=lambda num_envs, threads: gym.vector.SyncVectorEnv(
                [lambda: own_metadata(Threaded(threads))] * num_envs
            ),
        ),
    ],
    ids=lambda spec: spec.name,
)
def test_an_envs_own_argument_outranks_an_engine_option(spec):
    spec = dataclasses.replace(spec, disable_env_checker=True)
    with (
        vecenv.make_vec(spec, 2, threads=4, num_workers=0) as envs,
        contextlib.closing(gym.make_vec(spec, 2, threads=4)) as theirs,
    ):
        assert_same(envs.reset(), theirs.reset())
        assert envs.reset()[1]["index"].tolist() == [4, 4] and not envs.workers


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
