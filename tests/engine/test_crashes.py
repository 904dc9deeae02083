"""A worker's death is reported at once, with who, when, why and where."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.support.faults import Probe, sleep_for_ever
from tests.support.fronts import fuse, poisoned, probes, takes
from tests.support.leaks import eventually, is_running

ZEROS = np.zeros(4, np.int64)
# The signal, the exit code, and a function on the stack. Nothing runs after SIGKILL or _exit.
DEATHS = {
    "segfault": ("SIGSEGV", None, "dereference_null"),
    "abort": ("SIGABRT", None, "suffer"),
    "sys.exit": (None, 4, "suffer"),
    "os._exit": (None, 3, ""),
    "kill": ("SIGKILL", None, ""),
}


@pytest.mark.parametrize(
    "phase", ["construction", "reset", pytest.param("step", marks=pytest.mark.fresh), "call"]
)
@pytest.mark.parametrize("fault", DEATHS)
def test_a_crash_names_the_env_the_phase_and_the_cause(front, fault, phase):
    factories = probes(culprit=3, fault=fault, phase=phase)
    with pytest.raises(vecenv.WorkerCrashed) as caught, front(factories) as envs:
        envs.reset(seed=0)
        envs.step(ZEROS)
        envs.call_at(3, "suffer", fault)
    error, (name, code, function) = caught.value, DEATHS[fault]
    assert (error.env_id, error.operation, error.lost_env_ids) == (3, phase, (2,))
    assert (error.worker, error.signal, error.exit_code) == (1, name, code)
    assert function in error.stack
    for words in ("env 3", f"in {phase}", name or f"code {code}", "envs 2-3", function):
        assert words in str(error)
    assert ("out-of-memory" in str(error)) == (fault == "kill")


@pytest.mark.parametrize(
    ("front", "context"), [("vector", None), ("pool", "forkserver")], indirect=["front"]
)
def test_a_crash_is_reported_within_a_second_while_another_worker_is_busy(front, context):
    with front(probes(), context=context) as envs:
        envs.reset(seed=0)
        pid = envs.workers[1].pid
        with takes(1), pytest.raises(vecenv.WorkerCrashed, match=r"env 3 \(Probe\)") as caught:
            envs.step(poisoned("segfault") + poisoned("hang", 0))
        envs.close(terminate=True)
    assert caught.value.pid == pid
    assert "in dereference_null" in str(caught.value)
    assert 'on_failure="restart"' in str(caught.value)
    assert vars(pickle.loads(pickle.dumps(caught.value))) == vars(caught.value)


@pytest.mark.parametrize(
    "name", ["SIGKILL", "SIGSEGV", "SIGABRT", pytest.param("SIGTERM", marks=pytest.mark.fresh)]
)
def test_a_death_while_idle_is_reported_by_every_later_call(front, name):
    with front(probes()) as envs:
        envs.reset(seed=0)
        pid = envs.workers[0].pid
        os.kill(pid, getattr(signal, name))
        assert eventually(lambda: not is_running(pid))
        for call in (lambda: envs.step(ZEROS), envs.reset, lambda: envs.get_attr("gain")):
            with takes(1), pytest.raises(vecenv.WorkerCrashed, match="while idle") as caught:
                call()
            error = caught.value
            assert (error.env_id, error.signal, error.lost_env_ids) == (None, name, (0, 1))


def test_a_death_is_reported_while_the_other_worker_keeps_the_pool_going():
    with vecenv.Pool(probes(), 1, num_workers=2, context="fork") as pool:
        pool.async_reset(seed=0)
        os.kill(pool.workers[1].pid, signal.SIGKILL)
        with takes(1), pytest.raises(vecenv.WorkerCrashed):
            while True:
                pool.send([0], pool.recv()[4]["env_id"])


def test_a_death_is_reported_while_a_call_waits_behind_steady_results():
    class Steady(Probe):
        def step(self, action):
            time.sleep(0.02)
            return super().step(action)

    count = 4000  # The other worker's share takes longer than the bound, even with its slack.
    with vecenv.Pool([Steady] * count, num_workers=2, context="fork") as pool:
        pool.async_reset(seed=0)
        pool.send([0] * count, pool.recv()[4]["env_id"])
        os.kill(pool.workers[1].pid, signal.SIGKILL)
        with takes(1), pytest.raises(vecenv.WorkerCrashed):
            pool.get_attr("gain")
        pool.close(terminate=True)


@pytest.mark.fresh
def test_a_crash_is_seen_through_the_envs_children_and_ends_them(front):
    with front(probes()) as envs:
        envs.reset(seed=0)
        (children,) = envs.call_at(3, "start_children")
        with takes(1), pytest.raises(vecenv.WorkerCrashed):
            envs.step(poisoned("segfault"))
        assert not any(map(is_running, children))


class HasHelper(Probe):
    def end_a_helper(self):
        ready = multiprocessing.get_context("fork").Event()

        def help_out():
            ready.set()
            sleep_for_ever()

        helper = multiprocessing.get_context("fork").Process(target=help_out)
        helper.start()
        ready.wait()
        helper.terminate()
        helper.join()
        return helper.exitcode


def test_the_stack_is_the_workers_and_not_that_of_a_process_that_it_ended(front):
    with front([HasHelper] * 4) as envs:
        envs.reset(seed=0)
        assert envs.call_at(3, "end_a_helper") == (-signal.SIGTERM,)
        with pytest.raises(vecenv.WorkerCrashed, match="dereference_null") as caught:
            envs.step(poisoned("segfault"))
    assert "help_out" not in caught.value.stack


@pytest.mark.fresh
def test_a_crash_is_seen_by_a_caller_that_ignores_sigchld(front):
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with front(probes()) as envs:
            envs.reset(seed=0)
            with takes(1), pytest.raises(vecenv.WorkerCrashed, match="SIGCHLD") as caught:
                envs.step(poisoned("segfault"))
    finally:
        signal.signal(signal.SIGCHLD, previous)
    assert caught.value.env_id == 3
    assert "dereference_null" in caught.value.stack


class Unpicklable(Exception):
    def __init__(self, code, detail):
        super().__init__(f"code {code}: {detail}")
        self.lock = threading.Lock()


class Awkward(Probe):
    def step(self, action):
        if action == 1:
            raise Unpicklable(7, "the joint broke")
        return super().step(action)

    def lock(self):
        return threading.Lock()


@pytest.mark.fresh
def test_the_message_and_traceback_of_each_of_two_errors_survive(front):
    with front([Awkward] * 4) as envs:
        first, _ = envs.reset(seed=0)
        with pytest.raises(Unpicklable, match="code 7: the joint broke") as caught:
            envs.step(np.array([0, 1, 0, 0]) + poisoned("raise"))
        assert caught.value.env_id == 1
        assert "env 3 raised in step: ArithmeticError: the simulation diverged" in str(caught.value)
        for words in ("raise Unpicklable(7", "in raise_an_error"):
            assert words in str(caught.value.__cause__)
        with pytest.raises((ResetNeeded, vecenv.SlotOwnershipError)):
            envs.step(ZEROS)
        assert np.array_equal(envs.reset(seed=0)[0], first)
        assert envs.step(ZEROS)[0][:, 2].tolist() == [1] * 4


def test_a_bad_call_fails_alone(front):
    with front([Awkward] * 4) as envs:
        envs.reset(seed=0)
        workers = envs.workers
        with pytest.raises(AttributeError, match="typo"):
            envs.get_attr("typo")
        with pytest.raises(TypeError, match="pickle"):
            envs.call("lock")
        with pytest.raises(TypeError, match="pickle"):
            envs.set_attr("gain", threading.Lock())
        assert envs.step(ZEROS)[0][:, 2].tolist() == [1] * 4
        assert envs.workers == workers


@pytest.mark.fresh
def test_an_exception_in_construction_keeps_its_type_and_is_not_retried(front):
    factories = probes(culprit=2, fault="raise", phase="construction", fuse=fuse())
    with pytest.raises(ArithmeticError, match="env 2 in construction"):
        front(factories, on_failure="restart")


class TerminatedInAFinalizer(Probe):
    def step(self, action):
        if action:
            weakref.finalize(Probe(), signal.raise_signal, signal.SIGTERM)
            self.suffer("hang")
        return super().step(action)


def test_a_sigterm_that_lands_in_a_finalizer_still_ends_the_worker(front, capfd):
    with front([TerminatedInAFinalizer] * 2) as envs:
        envs.reset(seed=0)
        with pytest.raises(vecenv.WorkerCrashed, match="died of SIGTERM"):
            envs.step([0, 1])
    assert not capfd.readouterr().err


class TerminatedTwice(Probe):
    def step(self, action):
        if action:
            sys.stdout = self  # A worker flushes that as its last act.
            signal.raise_signal(signal.SIGTERM)
        return super().step(action)

    def flush(self):
        signal.raise_signal(signal.SIGTERM)


def test_a_second_sigterm_does_not_change_how_a_worker_ends(front, capfd):
    with front([TerminatedTwice] * 2) as envs:
        envs.reset(seed=0)
        with pytest.raises(vecenv.WorkerCrashed, match="died of SIGTERM"):
            envs.step([0, 1])
    assert not capfd.readouterr().err
