"""Gymnasium's `AsyncVectorEnv` API: arguments, attributes, methods and errors."""

import contextlib
import inspect
import multiprocessing
import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Echo, Scripted, echoes
from tests.support.lockstep import DISABLED, MODES, assert_equals_sync, oracle, quick, record

cartpole = partial(gym.make, "CartPole-v1")


@pytest.fixture(params=[0, 2], ids=["no workers", "two workers"])
def envs(request):
    with vecenv.AsyncVectorEnv(echoes(3), **quick(request.param)) as envs:
        yield envs


@pytest.fixture
def local():
    with vecenv.AsyncVectorEnv(echoes(3), num_workers=0) as envs:
        yield envs


def test_the_package_has_all_of_gymnasiums_vector_names():
    assert set(gym.vector.__all__) <= set(vecenv.__all__) == set(dir(vecenv))
    for name in set(gym.vector.__all__) - {"AsyncVectorEnv"}:
        assert getattr(vecenv, name) is getattr(gym.vector, name)
    assert all(hasattr(vecenv, name) for name in vecenv.__all__)


def test_arguments_have_gymnasiums_order_and_defaults():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(cls.__init__).parameters.values()]
        for cls in (vecenv.AsyncVectorEnv, gym.vector.AsyncVectorEnv)
    )
    assert ours[: len(theirs)] == theirs


def test_attributes_equal_gymnasiums():
    def env_fn():
        env = cartpole(render_mode="rgb_array")
        env.metadata = dict(env.metadata)
        return env

    arguments = {"env_fns": [env_fn] * 3, "shared_memory": False, "context": "fork"}
    with (
        contextlib.closing(gym.vector.AsyncVectorEnv(**arguments)) as theirs,
        vecenv.AsyncVectorEnv(**arguments, num_workers=2) as ours,
    ):
        assert isinstance(ours, gym.vector.VectorEnv) and ours.unwrapped is ours
        assert repr(ours) == repr(theirs)
        assert_same(ours.reset(seed=1), theirs.reset(seed=1))
        assert_same(ours.render(), theirs.render())
        assert_same(ours.observations, theirs.observations)
        assert [g.random() for g in ours.np_random] == [g.random() for g in theirs.np_random]
        names = {name for name in dir(theirs) if not name.startswith("_")}
        absent = {"parent_pipes", "error_queue"}
        assert names - set(dir(ours)) == absent
        for name in names - absent - {"processes", "observations", "np_random", "unwrapped"}:
            if not callable(getattr(theirs, name)):
                assert getattr(ours, name) == getattr(theirs, name), name


def test_workers_and_processes_list_each_slice():
    with vecenv.AsyncVectorEnv(echoes(7), **quick(3)) as envs:
        assert [list(worker.env_ids) for worker in envs.workers] == [[0, 1, 2], [3, 4], [5, 6]]
        pids = [worker.pid for worker in envs.workers]
        assert [process.pid for process in envs.processes] == pids
        envs.set_attr("pid", os.getpid)
        assert envs.call("pid") == tuple(np.repeat(pids, [3, 2, 2]))


def test_each_factory_runs_once_and_never_in_the_parent(tmp_path):
    def env_fn():
        with open(tmp_path / "built", "a") as log:
            print(os.getpid(), file=log)
        return Echo()

    with vecenv.AsyncVectorEnv((env_fn for _ in range(2)), **quick(2)) as envs:
        built = sorted(map(int, (tmp_path / "built").read_text().split()))
        assert built == sorted(worker.pid for worker in envs.workers)


def test_metadata_belongs_to_the_instance(monkeypatch):
    monkeypatch.setattr(Echo, "metadata", {})  # Gymnasium 1.2's own classes write into it.
    with (
        vecenv.AsyncVectorEnv(echoes(1), num_workers=0, autoreset_mode="SameStep") as one,
        vecenv.AsyncVectorEnv(echoes(1), num_workers=0) as other,
    ):
        assert one.metadata["autoreset_mode"] is vecenv.AutoresetMode.SAME_STEP
        assert other.metadata["autoreset_mode"] is vecenv.AutoresetMode.NEXT_STEP
    assert "autoreset_mode" not in Echo.metadata


@pytest.mark.parametrize("name", ["np_random", "np_random_seed"])
def test_generators_are_read_only(local, name):
    with pytest.raises(AttributeError):
        setattr(local, name, 1)


@pytest.mark.parametrize(
    "arguments", [{"shared_memory": False}, {"max_concurrency": np.int64(1)}, {"daemon": False}]
)
def test_gymnasiums_other_arguments_give_the_same_results(arguments):
    assert_equals_sync([cartpole] * 3, 60, **quick(2), **arguments)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_without_copy_the_same_array_is_written_over(shared_memory):
    with vecenv.AsyncVectorEnv(echoes(2), shared_memory, False, **quick(2)) as envs:
        first, _ = envs.reset()
        second, rewards, *_ = envs.step([4, 5])
        assert second is first is envs.observations and second.flags.writeable
        assert envs.step([6, 7])[1] is not rewards
    assert first[:, 3].tolist() == [6, 7]
    assert rewards.tolist() == [4, 5]


def test_observations_is_a_live_buffer_apart_from_the_copies(local):
    live = local.observations
    assert_same(live, np.zeros((3, 4), np.int64))
    returned, _ = local.reset()
    returned[:] = 99
    assert live[:, 0].tolist() == [0, 1, 2]
    assert_same(local.step([1, 2, 3])[0], live)


def test_results_are_new_and_writable(envs):
    envs.reset()
    first = envs.step([1, 2, 3])
    for array in (*first[:4], *first[4].values()):
        array[...] = 1
    observations, rewards, terminated, truncated, info = envs.step([4, 5, 6])
    assert observations.tolist() == [[0, 0, 2, 4], [1, 0, 2, 5], [2, 0, 2, 6]]
    assert rewards.tolist() == [4, 5, 6] and info["index"].tolist() == [0, 1, 2]
    assert not terminated.any() and not truncated.any()
    assert (first[0] == 1).all()


def test_a_later_change_to_the_spaces_dtype_changes_no_result(local):
    local.single_observation_space = spaces.Box(0, 1, (4,), np.int64)
    local.single_observation_space.dtype = np.float32
    assert local.reset()[0].dtype == np.int64


def boxed(high, shape=(2,), actions=2):
    return partial(Scripted, spaces.Box(0, high, shape), spaces.Discrete(actions))


def test_differing_spaces_are_batched_as_gymnasium_does():
    env_fns = [boxed(1), boxed(2), boxed(3)]
    with (
        vecenv.AsyncVectorEnv(env_fns, observation_mode="different", **quick(2)) as envs,
        oracle(env_fns, observation_mode="different") as sync,
    ):
        assert envs.observation_space == sync.observation_space
        assert envs.single_observation_space == sync.single_observation_space
        assert_same(record(envs, 2), record(sync, 2))


def test_a_pair_of_spaces_is_the_batched_and_the_single_one():
    pair = spaces.Box(0, 9, (2, 2)), spaces.Box(0, 9, (2,))
    with vecenv.AsyncVectorEnv([boxed(1), boxed(2)], observation_mode=pair, num_workers=0) as envs:
        assert (envs.observation_space, envs.single_observation_space) == pair
        assert envs.reset()[0] in pair[0]


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize(
    ("odd", "mode", "message"),
    [
        (boxed(2), "same", 'observation space of env 2 .*observation_mode="different"'),
        (boxed(1, shape=(3,)), "different", "observation space of env 2, .* shape and dtype"),
        (boxed(1, actions=3), "different", r"action space of env 2 is Discrete\(3\)"),
    ],
)
def test_unequal_spaces_are_refused(odd, mode, message, num_workers):
    with pytest.raises(RuntimeError, match=message):
        vecenv.AsyncVectorEnv(
            [boxed(1), boxed(1), odd], observation_mode=mode, **quick(num_workers)
        )


def test_calls_return_a_value_for_each_env(envs):
    assert envs.call("add", 10, times=2) == (20, 22, 24)
    assert envs.call("index") == envs.get_attr("index") == (0, 1, 2)
    assert envs.get_attr("render") == envs.render() == tuple(f"env {i} at step 0" for i in range(3))
    envs.call_async("add", number=1)
    assert envs.call_wait(timeout=60) == (1, 2, 3)


def test_calls_to_chosen_envs_keep_the_given_order(envs):
    assert envs.call_at([2, 0], "add", 1) == (3, 1)
    assert envs.get_attr("index", env_id=np.int8(1)) == (1,)
    assert envs.call_at([], "index") == ()
    envs.set_attr("length", ["two", "zero"], env_id=[2, 0])
    assert envs.get_attr("length") == ("zero", None, "two")
    with pytest.raises(ValueError, match="env_id 3 is out of range"):
        envs.get_attr("index", env_id=3)


def test_set_attr_shares_out_only_lists_and_tuples(envs):
    envs.set_attr("length", (4, 5, 6))
    with pytest.raises(ValueError, match="each of 3 envs; found 2"):
        envs.set_attr("length", [1, 2])
    assert envs.get_attr("length") == (4, 5, 6)
    envs.set_attr("weights", np.arange(3))
    assert_same(envs.get_attr("weights"), (np.arange(3),) * 3)


def test_set_attr_reaches_the_layer_that_has_the_name():
    with vecenv.AsyncVectorEnv([cartpole] * 2, **quick(1)) as envs, oracle([cartpole] * 2) as sync:
        for each in (envs, sync):
            each.set_attr("gravity", [1.0, 50.0])
        assert_same(record(envs, 20), record(sync, 20))
        assert [env.gravity for env in envs.get_attr("unwrapped")] == [1.0, 50.0]


@pytest.mark.parametrize("name", ["reset", "step", "close"])
def test_a_call_cannot_bypass_the_vector_env(local, name):
    with pytest.raises(ValueError, match=rf"use its own {name}\(\)"):
        local.call(name)


STARTS = {
    "reset": lambda envs: envs.reset_async(),
    "step": lambda envs: envs.step_async([1, 2, 3]),
    "call": lambda envs: envs.call_async("index"),
}


@pytest.mark.parametrize("kind", STARTS)
def test_one_call_is_pending_at_a_time(envs, kind):
    envs.reset()
    with pytest.raises(NoAsyncCallError) as caught:
        getattr(envs, f"{kind}_wait")()
    assert caught.value.name == kind
    STARTS[kind](envs)
    others = [lambda e: e.set_attr("a", 1), lambda e: e.reset(), lambda e: e.step([0, 0, 0])]
    for start in (*STARTS.values(), *others):
        with pytest.raises(AlreadyPendingCallError) as pending:
            start(envs)
        assert pending.value.name == kind
    for other in STARTS.keys() - {kind}:
        with pytest.raises(NoAsyncCallError) as caught:
            getattr(envs, f"{other}_wait")()
        assert caught.value.name == other
    getattr(envs, f"{kind}_wait")()
    assert envs.get_attr("steps") == (kind == "step",) * 3


def test_use_after_close_is_refused(envs):
    envs.close()
    envs.close()
    assert envs.closed
    waits = [lambda e, kind=kind: getattr(e, f"{kind}_wait")() for kind in STARTS]
    for use in (*STARTS.values(), *waits, lambda e: e.set_attr("a", 1), lambda e: e.stats()):
        with pytest.raises(ClosedEnvironmentError):
            use(envs)


def test_closing_with_a_call_pending_warns(envs):
    envs.reset_async()
    with pytest.warns(UserWarning, match="while a reset is pending"):
        envs.close()
    assert envs.closed


@pytest.fixture
def stalled(tmp_path):
    """Envs whose step with the actions 1, 2, 3 has timed out. Env 2 waits for the file."""
    with vecenv.AsyncVectorEnv(echoes(3), **quick(2)) as envs:
        envs.reset()
        envs.set_attr("gate", tmp_path / "gate", env_id=2)
        envs.step_async([1, 2, 3])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.05)
        with pytest.raises(AlreadyPendingCallError, match=r"step_wait\(\) first, or reset\(\)"):
            envs.step([7, 7, 7])
        (tmp_path / "gate").touch()
        yield envs


def test_a_wait_that_timed_out_can_be_repeated(stalled):
    assert stalled.step_wait()[1].tolist() == [1, 2, 3]
    assert stalled.step([4, 5, 6])[1].tolist() == [4, 5, 6]


def test_a_reset_after_a_timeout_leaves_nothing_stale(stalled):
    assert stalled.reset()[0][:, 1:].tolist() == [[1, 0, -1]] * 3
    assert stalled.step([4, 5, 6])[1].tolist() == [4, 5, 6]


def test_an_env_that_raised_is_named_and_works_after_a_reset(envs):
    envs.reset()
    with pytest.raises(ArithmeticError, match=r"no negative actions: -5\n.*env 2 in step"):
        envs.step([1, 1, -5])
    with pytest.raises(ResetNeeded, match="env 2"):
        envs.step([1, 1, 1])
    envs.reset(options={"reset_mask": np.array([False, False, True])})
    assert envs.step([7, 8, 9])[0].tolist() == [[0, 0, 2, 7], [1, 0, 2, 8], [2, 1, 1, 9]]


@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (None, [None] * 3),
        (5, [5, 6, 7]),
        (2**70, [2**70, 2**70 + 1, 2**70 + 2]),
        (np.int64(5), [5, 6, 7]),
        (np.uint8(255), [255, 256, 257]),
        (np.array([9, 0, 4]), [9, 0, 4]),
        ((None, 3, np.int32(1)), [None, 3, 1]),
    ],
)
def test_each_env_gets_its_seed_as_a_python_int(local, seed, expected):
    local.reset(seed=seed, options={"level": 2})
    assert_same(local.get_attr("resets"), tuple([(s, {"level": 2})] for s in expected))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seed": [1, 2]}, ValueError, "each of 3 envs; found 2"),
        ({"seed": 1.5}, TypeError, "integer or None; found 1.5"),
        ({"seed": [1, "2", 3]}, TypeError, "integer or None"),
        ({"seed": -1}, ValueError, "negative"),
        ({"options": {"reset_mask": [True] * 3}}, TypeError, "NumPy array; found a list"),
        ({"options": {"reset_mask": np.ones(2)}}, ValueError, r"shape \(3,\); found \(2,\)"),
        ({"options": {"reset_mask": np.zeros(3)}}, TypeError, "bool; found float64"),
        ({"options": {"reset_mask": np.zeros(3, bool)}}, ValueError, "selects no env"),
    ],
)
def test_a_refused_reset_resets_no_env(local, arguments, error, message):
    with pytest.raises(error, match=message):
        local.reset(**arguments)
    assert local.get_attr("resets") == ([], [], [])


@pytest.mark.parametrize("rest", [{}, {"level": 2}])
def test_a_reset_mask_is_left_with_the_caller_and_kept_from_the_envs(envs, rest):
    options = {"reset_mask": np.array([True, False, True]), **rest}
    observations, info = envs.reset(seed=10, options=options)
    assert list(options) == ["reset_mask", *rest]
    assert envs.get_attr("resets") == ([(10, rest or None)], [], [(12, rest or None)])
    assert observations.tolist() == [[0, 0, 0, -1], [0, 0, 0, 0], [2, 0, 0, -1]]
    assert info["_index"].tolist() == [True, False, True]


@pytest.mark.parametrize("copy", [True, False])
def test_a_partial_reset_repeats_the_other_rows_even_if_the_caller_wrote_on_them(copy):
    with vecenv.AsyncVectorEnv(echoes(2), copy=copy, **quick(2)) as envs:
        envs.reset()
        envs.step([5, 6])[0][:] = 99
        observations, _ = envs.reset(options={"reset_mask": np.array([True, False])})
        assert observations.tolist() == [[0, 1, 0, -1], [1, 0, 1, 6]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shared_memory", [True, False])
def test_the_action_after_a_manual_reset_is_played(mode, shared_memory):
    arguments = {"autoreset_mode": mode, "num_workers": 0}
    with vecenv.AsyncVectorEnv(echoes(1, length=1), shared_memory, **arguments) as envs:
        envs.reset()
        assert envs.step([3])[2].all()
        envs.reset()
        assert envs.step([4])[1].tolist() == [4]


def test_with_autoreset_disabled_an_ended_env_is_just_stepped():
    with vecenv.AsyncVectorEnv(echoes(1, length=1), autoreset_mode=DISABLED, num_workers=0) as envs:
        envs.reset()
        envs.step([3])
        assert envs.step([4])[0].tolist() == [[0, 0, 2, 4]]
