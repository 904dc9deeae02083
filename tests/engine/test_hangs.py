"""Every wait can be made to end, and `close()` always does."""

import functools
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError

import vecenv
from tests.support.compare import assert_same
from tests.support.faults import Probe, closed
from tests.support.fronts import poisoned, probes, takes
from tests.support.leaks import is_running

ZEROS = np.zeros(4, np.int64)
STUCK_IN = {"hang": "sleep_for_ever", "deadlock": "hold_the_gil", "stop": "stop_itself"}


@pytest.mark.parametrize(
    ("phase", "fault"),
    [
        ("construction", "hang"),
        ("reset", "hang"),
        *(pytest.param("step", fault, marks=pytest.mark.fresh) for fault in STUCK_IN),
    ],
)
def test_a_timeout_names_the_env_and_shows_where_it_is_stuck(front, phase, fault):
    option, limit = ("start_timeout", 2.5) if phase == "construction" else ("step_timeout", 1.2)
    factories = probes(culprit=2, fault=fault, phase=phase)
    stuck = pytest.raises(vecenv.StepTimeout, match=f"env 2 .*{option}={limit} s in {phase}")
    with takes(limit + 4, limit), stuck as caught, front(factories, **{option: limit}) as envs:
        envs.reset(seed=0)
        envs.step(ZEROS)
    error = caught.value
    assert (error.env_id, error.operation, error.lost_env_ids) == (2, phase, (3,))
    assert error.timeout == limit
    assert STUCK_IN[fault] in error.stack
    assert STUCK_IN[fault] in str(error)
    assert ("SIGSTOP" in str(error)) == (fault == "stop")
    assert not is_running(error.pid)
    if phase != "construction":  # Native code cannot be broken into, and keeps its neighbours.
        assert closed() == ({0, 1} if fault == "deadlock" else {0, 1, 2, 3})


def test_a_worker_that_is_stopped_while_idle_times_out(front):
    with front(probes(), step_timeout=1) as envs:
        envs.reset(seed=0)
        os.kill(envs.workers[1].pid, signal.SIGSTOP)
        with pytest.raises(vecenv.StepTimeout, match="SIGSTOP") as caught:
            envs.step(ZEROS)
    assert (caught.value.env_id, caught.value.lost_env_ids) == (None, (2, 3))


def test_a_call_may_be_slow_but_not_stopped(front):
    with front(probes(), step_timeout=1) as envs:
        envs.set_attr("nap", functools.partial(time.sleep, 1.5))
        assert envs.call_at(0, "nap") == (None,)
        with pytest.raises(vecenv.StepTimeout, match=r"env 3 .* in call"):
            envs.call_at(3, "suffer", "stop")


class Slow(Probe):
    def __init__(self, seconds=0.15):
        super().__init__()
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


@pytest.mark.parametrize("front", ["vector"], indirect=True)
def test_only_one_envs_work_in_flight_is_timed(front):
    with front([Slow] * 10, num_workers=1, step_timeout=1.2) as envs:
        envs.reset(seed=0)
        time.sleep(1.3)
        with takes(5, at_least=1.5):
            assert envs.step([0] * 10)[0][:, 2].tolist() == [1] * 10


def test_a_turn_at_the_gate_is_not_timed_and_a_dead_worker_gives_its_turn_back():
    options = {"num_workers": 6, "max_concurrency": 1, "step_timeout": 1.5, "context": "fork"}
    with vecenv.AsyncVectorEnv(
        [functools.partial(Slow, 0.4)] * 6, on_failure="restart", **options
    ) as envs:
        envs.reset(seed=0)
        truncated = envs.step(poisoned("kill", 0, 6))[3]
        assert truncated.tolist() == [True] + [False] * 5


def test_a_wait_that_timed_out_can_be_repeated_or_reset_but_not_stepped_over():
    oracle = vecenv.SyncVectorEnv(probes())
    with vecenv.AsyncVectorEnv(probes(), num_workers=2, context="fork") as envs:
        envs.reset(seed=0)
        oracle.reset(seed=0)
        for abandon in (False, True):
            os.kill(envs.workers[1].pid, signal.SIGSTOP)
            envs.step_async(poisoned("nap"))
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(0.01)
            with pytest.raises(AlreadyPendingCallError):
                envs.step(ZEROS)
            os.kill(envs.workers[1].pid, signal.SIGCONT)
            if abandon:
                assert_same(envs.reset(seed=1), oracle.reset(seed=1))
            else:
                assert_same(envs.step_wait(), oracle.step(poisoned("nap")))
            assert_same(envs.step(ZEROS + 1), oracle.step(ZEROS + 1))


def test_close_ends_within_five_seconds_when_nothing_responds():
    """Each pair of envs has a worker. Both fronts close at once, to share the wait."""
    factories = probes(12)
    factories[2] = probes(12, culprit=2, fault="hang", phase="close")[2]
    factories[5] = probes(12, culprit=5, fault="deadlock", phase="close")[5]
    actions = poisoned("hang", 6, 12) + poisoned("deadlock", 8, 12)
    vector = vecenv.AsyncVectorEnv(factories, num_workers=6, context="fork")
    pool = vecenv.Pool(factories, num_workers=6, context="fork")
    vector.reset(seed=0)
    vector.step_async(actions)
    pool.async_reset(seed=0)
    pool.send(actions, np.sort(pool.recv()[4]["env_id"]))
    for wait in (vector.step_wait, pool.recv):
        with pytest.raises(multiprocessing.TimeoutError):
            wait(0.1)
    pids = [worker.pid for envs in (vector, pool) for worker in envs.workers]
    for envs in (vector, pool):
        os.kill(envs.workers[5].pid, signal.SIGSTOP)
    cut_short = pytest.warns(RuntimeWarning, match=r"close\(\) of env 2 and env 5 was cut short")
    with takes(5), cut_short, ThreadPoolExecutor() as threads:
        closing = threads.submit(pool.close)
        vector.close()
        closing.result()
    assert not any(map(is_running, pids))
    assert closed() == {0, 1, 3, 4, 6, 7, 10, 11}


class WritesAVideo(Probe):
    def close(self):
        time.sleep(3.3)
        super().close()


class EncodesAVideo(Probe):
    def close(self):
        end = time.monotonic() + 4.5
        while time.monotonic() < end:
            pass
        super().close()


def test_an_env_that_is_working_in_its_close_gets_its_time():
    vecenv.AsyncVectorEnv([EncodesAVideo], context="fork").close()
    assert closed() == {0}


def test_an_env_that_is_slow_to_close_can_be_given_longer():
    envs = vecenv.AsyncVectorEnv([WritesAVideo], context="fork")
    with takes(10, at_least=3.3):
        envs.close(timeout=30)
    assert closed() == {0}


@pytest.mark.fresh
@pytest.mark.parametrize("fault", ["segfault", "raise"])
def test_a_failure_in_close_does_not_stop_the_closing(front, fault):
    envs = front(probes(culprit=2, fault=fault, phase="close"))
    with takes(2):
        envs.close()
    assert closed() == ({0, 1, 3} if fault == "raise" else {0, 1})
