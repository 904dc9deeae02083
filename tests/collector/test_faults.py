"""Crashes, hangs, exceptions, interrupts and closing, in the middle of a rollout."""

import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import vecenv
from tests.collector.oracle import (
    MEMORY,
    Loop,
    Walk,
    assert_consistent,
    assert_equal,
    remember,
    steer,
    walks,
)
from tests.support import leaks
from tests.support.compare import assert_same
from tests.support.faults import FAULTS, POISON
from tests.support.fronts import finish, probes, start, takes

RESTARTING = {"num_workers": 2, "on_failure": "restart"}
LOCK = threading.Lock()


@pytest.fixture(autouse=True)
def fuse(leak_check):
    Path("fuse").touch()


def marked(batch):
    return np.argwhere(batch.restarted).tolist()


def test_a_crash_names_its_env_and_leaves_a_recording_that_repeats_it():
    def policy(_, obs):
        return np.where((obs[:, 1] == 3) & (obs[:, 2] == 12), POISON["segfault"], 1)

    with vecenv.Collector(probes(), policy, 8, num_workers=2, record_dir="crashes") as collector:
        collector.collect()
        for _ in range(2):
            with pytest.raises(vecenv.WorkerCrashed, match=r"env 3 .*SIGSEGV in step") as caught:
                collector.collect()
    assert finish(start("-m", "vecenv", "replay", caught.value.recording))[0] == -signal.SIGSEGV


@pytest.mark.parametrize("policy_in", ["workers", "caller"])
@pytest.mark.parametrize(("fault", "lost"), [("kill", [2, 3]), ("hang", [2, 3]), ("raise", [3])])
def test_a_restart_costs_one_marked_row_and_no_finished_step(fault, lost, policy_in):
    expected = Loop(walks(), remember, 20, initial_state=MEMORY).collect()
    options = {"step_timeout": 0.5 if fault == "hang" else None, "policy_in": policy_in}
    env_fns = walks(culprit=3, fault=fault, at=10)
    with vecenv.Collector(
        env_fns, remember, 20, initial_state=MEMORY, **options, **RESTARTING
    ) as c:
        batch, after = c.collect(), c.collect()
    assert sorted(env for _, env in marked(batch)) == lost and not marked(after)
    assert [10, 3] in marked(batch)
    assert_consistent(batch), assert_consistent(after)
    for name in ("obs", "actions"):
        assert_same(getattr(batch, name)[:11], expected[name][:11])
        assert_same(getattr(batch, name)[:, :2], expected[name][:, :2])
    assert np.array_equal(batch.extras["count"], batch.obs[:-1, :, 1])
    assert_same(after.obs[0], batch.obs[-1])


def test_an_episode_that_ended_just_before_a_crash_in_its_reset_is_delivered():
    expected = Loop(walks(), steer, 12).collect()
    total, length, _ = next(each for each in expected["episodes"] if each[2] == 2)
    env_fns = walks(culprit=2, fault="kill", in_reset=True)
    with vecenv.Collector(env_fns, steer, 12, **RESTARTING) as collector:
        batch = collector.collect()
    assert_consistent(batch)
    assert marked(batch) == [[length - 1, 3]]
    assert batch.episodes.returns[batch.episodes.env_ids == 2][0] == total


@pytest.mark.parametrize("at", [0, 7])
def test_a_crash_in_the_policy_is_named_or_survived(at):
    def policy(calls, obs):
        calls.append(0)
        if len(calls) > at and len(obs) == 1 and os.path.exists("fuse"):
            os.unlink("fuse")
            FAULTS["kill"]()
        return steer(None, obs)

    with vecenv.Collector(walks(3), policy, 12, **RESTARTING) as collector:
        assert_consistent(batch := collector.collect([]))
        assert marked(batch) == [[at, 2]]
    Path("fuse").touch()
    with (
        vecenv.Collector(walks(3), policy, 12, num_workers=2) as collector,
        pytest.raises(vecenv.WorkerCrashed, match=r"worker 1 .*SIGKILL in the policy"),
    ):
        collector.collect([])


@pytest.mark.parametrize("fault", ["kill", "hang"])
def test_a_worker_that_is_lost_while_the_learner_is_busy_goes_on_at_the_next_call(fault):
    env_fns = walks(culprit=0, fault=fault, at=13)
    with vecenv.Collector(env_fns, steer, 10, lag=1, step_timeout=0.5, **RESTARTING) as collector:
        collector.collect()
        assert leaks.eventually(lambda: not os.path.exists("fuse"))
        assert_consistent(batch := collector.collect())
        assert marked(batch) == [[3, 0], [3, 1]]


def test_a_worker_that_dies_between_rollouts_marks_the_first_row():
    with vecenv.Collector(walks(), steer, 5, **RESTARTING) as collector:
        before = collector.collect()
        os.kill(collector.workers[1].pid, signal.SIGKILL)
        assert_consistent(batch := collector.collect())
        assert marked(batch) == [[0, 2], [0, 3]]
        assert_same(batch.obs[0], before.obs[-1])


def test_a_hosted_simulator_that_crashes_costs_one_marked_row():
    def simulator(num_envs):
        env_fns = walks(num_envs, culprit=2, fault="kill", at=5)
        return SyncVectorEnv(env_fns, autoreset_mode=AutoresetMode.SAME_STEP)

    with vecenv.Collector(simulator, steer, 12, num_envs=5, **RESTARTING) as collector:
        assert_consistent(batch := collector.collect())
    assert marked(batch) == [[5, 0], [5, 1], [5, 2]]


def test_far_more_episodes_than_a_ring_holds_may_end_while_the_caller_is_away():
    loop = Loop(walks(1), steer, 1500)
    with vecenv.Collector(walks(1), steer, 1500, lag=1, on_failure="restart") as collector:
        assert_equal(collector.collect(), loop.collect())
        assert_equal(collector.collect(), loop.collect())


class Slow(Walk):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


def test_step_timeout_means_one_step_and_stats_tell_of_each_env():
    with vecenv.Collector([Slow] * 2, steer, 70, step_timeout=0.7, num_workers=2) as collector:
        collector.collect()
        stats = collector.stats()
    assert (stats.step_seconds >= 0.02).all() and stats.resets.min() > 5
    assert all(worker.idle < 0.5 for worker in stats.workers) and not stats.advice
    env_fns = walks(culprit=1, fault="hang", at=3)
    with (
        vecenv.Collector(env_fns, steer, 8, step_timeout=0.3) as collector,
        pytest.raises(vecenv.StepTimeout, match=r"env 1 .*step_timeout=0.3 s in step"),
    ):
        collector.collect()


WAYS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "policy_in": "caller"}]


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("culprit", ["env", "policy"])
def test_after_an_exception_a_reset_is_needed_and_is_enough(way, culprit):
    def policy(params, obs):
        if params and obs[:, 1].max() > 1:
            raise ArithmeticError("the policy diverged")
        return steer(None, obs)

    env_fns = walks(culprit=3 if culprit == "env" else None, fault="raise", at=2)
    with vecenv.Collector(env_fns, policy, 6, **way) as collector:
        text = "env 3 in step" if culprit == "env" else "the policy diverged"
        with pytest.raises(ArithmeticError, match=text):
            collector.collect(culprit == "policy")
        with pytest.raises(ResetNeeded, match=r"reset\(\)"):
            collector.collect(False)
        collector.reset(seed=0)
        assert_equal(collector.collect(False), Loop(walks(), steer, 6).collect())


class Interrupting(Walk):
    def __init__(self, pid, times):
        super().__init__()
        self.pid, self.times = pid, times

    def step(self, action):
        for _ in range(self.times if self.lived in (3, 11) else 0):
            os.kill(self.pid, signal.SIGINT)
            time.sleep(0.1)
        return super().step(action)


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send Ctrl-C there")
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_after_ctrl_c_the_same_rollout_goes_on(way):
    env_fns = [*walks(3), partial(Interrupting, os.getpid(), 1)]
    loop = Loop(walks(), remember, 8, initial_state=MEMORY)
    with vecenv.Collector(env_fns, remember, 8, initial_state=MEMORY, **way) as collector:
        for version in range(2):
            with pytest.raises(KeyboardInterrupt):
                collector.collect()
            assert_equal(batch := collector.collect(), loop.collect())
            assert batch.version == version


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send Ctrl-C there")
def test_a_second_ctrl_c_breaks_into_an_env_in_this_process():
    with vecenv.Collector([partial(Interrupting, os.getpid(), 2)], steer, 5, num_workers=0) as c:
        with pytest.raises(KeyboardInterrupt):
            c.collect()
        with pytest.raises(ResetNeeded):
            c.collect()
        c.set_attr("times", 0)
        c.reset(seed=0)
        assert_equal(c.collect(), Loop(walks(1), steer, 5).collect())


class Closing(Walk):
    pause = 0.0

    def step(self, action):
        time.sleep(self.pause if self.lived >= 1000 else 0)
        return super().step(action)

    def close(self):
        Path(f"closed-{self.lived}").touch()


def test_close_ends_a_rollout_in_flight_after_its_current_step():
    with takes(at_most=1.5), vecenv.Collector([Closing], steer, 1000, lag=1) as collector:
        collector.set_attr("pause", 0.2)
        batch = collector.collect()
    (closed,) = Path().glob("closed-*")
    assert 1000 <= int(closed.name.partition("-")[2]) < 1008
    assert_consistent(batch)
    with pytest.raises(ClosedEnvironmentError, match="collect"):
        collector.collect()


def needs_the_lock(params, obs):
    with LOCK:
        return steer(None, obs) if params else (np.zeros((len(obs), 1)), {})


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks, and tells of a deadlock")
def test_a_policy_that_deadlocks_in_a_fork_gets_fresh_workers_unnoticed():
    with LOCK:
        collector = vecenv.Collector(walks(2), needs_the_lock, 6, num_workers=1)
    with collector:
        collector.set_attr("gain", 3.0)
        loop = Loop(walks(2), steer, 6)
        loop.envs.set_attr("gain", 3.0)
        assert_equal(collector.collect(True), loop.collect())
        assert collector.workers[0].start_method == "spawn"


class Tallying(Walk):
    resets = []  # noqa: RUF012

    def reset(self, **arguments):
        self.resets.append(0)
        return super().reset(**arguments)


def test_envs_that_cannot_share_a_process_get_one_each_before_the_first_batch():
    count = os.cpu_count() + 1
    if count > 9:
        pytest.skip("It would start too many workers.")
    with vecenv.Collector([Tallying] * count, remember, 6, initial_state=MEMORY) as collector:
        assert_equal(collector.collect(), Loop(walks(count), remember, 6, 0, MEMORY).collect())
        assert len(collector.workers) == count
