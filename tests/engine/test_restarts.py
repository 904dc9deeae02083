"""With `on_failure="restart"`, a fault costs some episodes and nothing else."""

import functools
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.support.compare import assert_same
from tests.support.faults import Probe, closed, dereference_null, following, raise_an_error
from tests.support.fronts import fuse, poisoned, probes
from tests.support.leaks import eventually, is_running

ZEROS = np.zeros(4, np.int64)


@pytest.fixture
def front(front):
    return functools.partial(front, on_failure="restart")


def kill(envs, worker):
    pid = envs.workers[worker].pid
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not is_running(pid))


def restarted(info, count=4):
    return np.flatnonzero(info.get("restarted", np.zeros(count))).tolist()


@pytest.mark.parametrize(
    "mode", [pytest.param("NextStep", marks=pytest.mark.fresh), "SameStep", "Disabled"]
)
@pytest.mark.parametrize("fault", ["segfault", "hang", "raise"])
def test_lost_episodes_are_truncated_and_the_others_match_a_run_with_no_fault(
    front, fault, mode, caplog
):
    # The culprit comes first in its slice: a pool may publish the step of an env before it.
    lost = [2] if fault == "raise" else [2, 3]
    kept = [env for env in range(4) if env not in lost]
    oracle = vecenv.SyncVectorEnv(probes(), autoreset_mode=mode)
    timeout = 1.2 if fault == "hang" else None
    with front(probes(), autoreset_mode=mode, step_timeout=timeout) as envs:

        def step(actions):
            found, expected = envs.step(actions), oracle.step(np.where(actions < 100, actions, 0))
            assert_same([part[kept] for part in found[:4]], [part[kept] for part in expected[:4]])
            return found

        envs.reset(seed=5)
        oracle.reset(seed=5)
        given = step(ZEROS + 1)[0]
        last_good = given.copy()
        given[:] = -1
        observations, rewards, terminated, truncated, info = step(poisoned(fault, 2))

        assert restarted(info) == np.flatnonzero(truncated).tolist() == lost
        assert not rewards[lost].any()
        assert not terminated.any()
        if mode == "SameStep":
            assert_same(np.stack(info["final_obs"][lost]), last_good[lost])
            assert restarted(info["final_info"]) == lost
        else:
            assert_same(observations[lost], last_good[lost])
            if mode == "NextStep":
                observations, rewards, _, truncated, info = step(ZEROS)
                assert not (rewards[lost].any() or truncated.any() or restarted(info))
            elif isinstance(envs, vecenv.Pool):
                envs.async_reset(env_id=lost)
                envs.send(ZEROS[kept], kept)
                oracle.step(ZEROS)
                observations = envs.recv()[0]
            else:
                observations, _ = envs.reset(options={"reset_mask": truncated})
        assert not observations[lost, 2].any()
        assert step(ZEROS + 2)[0][lost, 0].tolist() == following(observations[lost, 0], 2).tolist()
        assert [worker.restarts for worker in envs.workers] == [0, 1]
    (record,) = caplog.records
    assert "env 2" in record.message
    assert "restart 1 of 10" in record.message


def test_a_rebuilt_env_has_its_settings_and_a_reproducible_new_seed(front):
    def run(seed, fault):
        with front(probes()) as envs:
            envs.reset(seed=seed)
            envs.set_attr("gain", [1.0, 2.0, 3.0, 4.0])
            envs.set_attr("gain", 0.5, env_id=3)
            for _ in range(2):
                envs.step(poisoned(fault))
                envs.step(ZEROS)
                seeds.append(envs.get_attr("seeds")[3][-1])
                assert envs.get_attr("gain") == (1.0, 2.0, 3.0, 0.5)

    seeds = []
    run(0, "segfault")
    run(0, "raise")
    run(50, "raise")
    assert seeds[:2] == seeds[2:4]
    assert len({3, 53, None, *seeds}) == 3 + 4


def test_an_env_that_raises_is_closed_and_rebuilt_in_the_same_process(front):
    with front(probes()) as envs:
        envs.reset(seed=0)
        pids = [worker.pid for worker in envs.workers]
        envs.step(poisoned("raise"))
        assert closed() == {3}
        assert [worker.pid for worker in envs.workers] == pids


class HatesSeedTwo(Probe):
    def reset(self, *, seed=None, options=None):
        if seed == 2:
            self.suffer(options["fault"])
        return super().reset(seed=seed)


@pytest.mark.parametrize("fault", ["segfault", "raise"])
def test_a_seed_that_breaks_an_env_is_not_given_to_it_again(front, fault):
    with front([HatesSeedTwo] * 4) as envs:
        observations, info = envs.reset(seed=0, options={"fault": fault})
        expected, _ = vecenv.SyncVectorEnv([Probe] * 4).reset(seed=0)
        assert (observations == expected).all(1).tolist() == [True, True, False, True]
        assert 2 in restarted(info)
        assert envs.workers[1].restarts == 1
        assert not envs.step(ZEROS)[3].any()


class CrashesWhenRead:
    def __array__(self, *_, **__):
        dereference_null()


class TwoHalves(Probe):
    observation_space = gym.spaces.Dict(
        a=Probe.observation_space, b=Probe.observation_space, text=gym.spaces.Text(20)
    )

    def reset(self, **arguments):
        half, info = super().reset(**arguments)
        return {"a": half, "b": half, "text": str(half[0])}, info

    def step(self, action):
        half, *rest = super().step(0)
        return {"a": half, "b": CrashesWhenRead() if action else half, "text": str(half[0])}, *rest


def test_an_observation_that_was_half_written_is_never_returned(front):
    with front([functools.partial(TwoHalves, endless=True)] * 4) as envs:
        envs.reset(seed=0)
        before = envs.step(ZEROS)[0]
        after = envs.step([0, 0, 1, 0])[0]
    for key in ("a", "b", "text"):
        assert_same(after[key][2:], before[key][2:])


@pytest.mark.parametrize(("copy", "count"), [(False, 4), (True, 40)], ids=["shared", "lent"])
def test_writing_to_an_observation_does_not_change_the_last_good_one(copy, count):
    options = {"num_workers": 1, "on_failure": "restart", "context": "fork", "copy": copy}
    with vecenv.AsyncVectorEnv(probes(count), **options) as envs:
        given, _ = envs.reset(seed=0)
        good = given.copy()
        given[:] = -1
        assert_same(envs.step(poisoned("segfault", count - 1, count))[0], good)


def test_an_episode_that_had_ended_is_not_ended_twice(front):
    with front(probes(endless=False)) as envs:
        envs.reset(seed=0)
        while not envs.step(ZEROS)[2][3]:
            pass
        kill(envs, 1)
        observations, _, terminated, truncated, info = envs.step(ZEROS)
    assert (observations[3, 2], terminated[3], truncated[3]) == (0, False, False)
    assert restarted(info) == [2, 3]


def test_results_that_were_ready_outlive_their_worker():
    with vecenv.Pool(probes(2), 1, num_workers=1, context="fork", on_failure="restart") as pool:
        pool.async_reset(seed=0)
        first = pool.recv()[0]
        pool.get_attr("gain")  # Comes after the reset of env 1.
        kill(pool, 0)
        pool.send([0], [0])
        second, _, _, truncated, info = pool.recv()
        assert (info["env_id"].tolist(), truncated.tolist()) == ([1], [False])
        pool.send([0], [1])
        for good in (first, second):
            observation, _, _, truncated, _ = pool.recv()
            assert_same((observation, truncated.tolist()), (good, [True]))


@pytest.mark.fresh
def test_a_call_that_crashes_fails_but_the_run_goes_on(front):
    with front(probes()) as envs:
        envs.reset(seed=0)
        with pytest.raises(vecenv.WorkerCrashed, match=r"env 3 .* in call"):
            envs.call_at(3, "suffer", "segfault")
        kill(envs, 0)
        assert envs.get_attr("steps") == (0, 0, 0, 0)
        assert envs.step(ZEROS)[3].all()


@pytest.mark.parametrize(
    ("fault", "error"), [("segfault", vecenv.WorkerCrashed), ("raise", ArithmeticError)]
)
def test_past_max_restarts_the_error_is_raised(front, fault, error):
    with front(probes(), max_restarts=2, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        for _ in range(2):
            assert envs.step(poisoned(fault))[3][3]
        with pytest.raises(error, match="max_restarts=2"):
            envs.step(poisoned(fault))


@pytest.mark.fresh
@pytest.mark.parametrize("fault", ["segfault", "raise"])
def test_a_replacement_that_fails_in_construction_is_replaced_in_turn(front, fault):
    factories = probes(culprit=2, fault=fault, phase="construction", fuse="fuse")
    with front(factories) as envs:
        before, _ = envs.reset(seed=0)
        fuse()
        assert_same(envs.step(poisoned("kill", 2))[0][2:], before[2:])
        assert envs.workers[1].restarts == 2


def needs_a_licence(name):
    if Path("expired").exists():
        raise_an_error()
    return Probe(name, endless=True)


def test_an_env_that_could_not_be_rebuilt_is_built_by_a_later_reset(front):
    with front([functools.partial(needs_a_licence, n) for n in range(4)], max_restarts=2) as envs:
        first, _ = envs.reset(seed=0)
        Path("expired").touch()
        with pytest.raises(ArithmeticError, match="env 3 in construction"):
            envs.step(poisoned("raise"))
        with pytest.raises(ResetNeeded, match="could not be rebuilt"):
            envs.get_attr("gain")
        with pytest.raises(ArithmeticError):
            envs.reset(seed=0)
        Path("expired").unlink()
        assert_same(envs.reset(seed=0)[0], first)
        assert envs.get_attr("seeds")[3] == [3]
