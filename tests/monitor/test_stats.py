"""`stats()`. A sleep is a lower bound on any machine, so the checks lean on those."""

import json
import math
import os
import signal
import time
from functools import partial

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError

import vecenv
from tests.support.timed import Delegating, Paced, run
from vecenv.monitor.readings import Readings, WorkerReading
from vecenv.monitor.stats import summarise


@pytest.mark.alone
@pytest.mark.parametrize("num_workers", [0, 2])
def test_each_env_has_its_own_step_and_reset_time(num_workers):
    env_fns = [Paced, partial(Paced, sleep=0.06), partial(Paced, reset_sleep=0.15, length=2)]
    with vecenv.AsyncVectorEnv(env_fns, num_workers=num_workers) as envs:
        unused = envs.stats()
        envs.reset()
        for _ in range(6):
            envs.step([0, 0, 0])
        stats = envs.stats()
    assert np.isnan(unused.step_seconds).all() and np.isnan(unused.reset_seconds).all()
    assert stats.step_seconds[1] >= 0.06 > max(stats.step_seconds[[0, 2]])
    assert stats.reset_seconds[2] >= 0.15 > max(stats.reset_seconds[:2])
    assert stats.resets.tolist() == [1, 1, 3]


@pytest.mark.alone
def test_a_workers_time_is_split_into_busy_waiting_and_idle_with_its_children():
    env_fns = [partial(Delegating, work=0.02, ballast=200 << 20), partial(Paced, sleep=0.02), Paced]
    with vecenv.AsyncVectorEnv(env_fns, num_workers=3) as envs:
        envs.reset()
        for _ in range(25):
            envs.step([0, 0, 0])
        stats = envs.stats()
        assert [w.pid for w in stats.workers] == [w.pid for w in envs.workers]
    computing, sleeping, trivial = stats.workers
    assert 0.4 < computing.busy * stats.seconds < 0.7
    assert sleeping.waiting * stats.seconds > 0.4 > sleeping.busy * stats.seconds
    assert trivial.idle > 0.8
    assert all(w.busy + w.waiting + w.idle == pytest.approx(1) for w in stats.workers)
    assert computing.memory > 200 << 20 > sleeping.memory > 10 << 20


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_callers_own_time_is_told_from_its_waits(num_workers):
    with vecenv.Pool([partial(Paced, sleep=0.3)], num_workers=num_workers) as pool:
        pool.async_reset()
        pool.recv()
        time.sleep(0.3)
        pool.step([0], [0])
        stats = pool.stats()
    assert stats.caller * stats.seconds >= 0.3
    assert (1 - stats.caller) * stats.seconds >= 0.15


def test_restarts_are_counted_and_an_envs_times_outlast_its_worker():
    with vecenv.AsyncVectorEnv([partial(Paced, sleep=0.03)], on_failure="restart") as envs:
        envs.reset()
        envs.step([0])
        os.kill(envs.workers[0].pid, signal.SIGKILL)
        envs.step([0])
        stats = envs.stats()
        (worker,) = stats.workers
        assert (worker.restarts, worker.pid) == (1, envs.workers[0].pid)
    assert stats.step_seconds[0] >= 0.03


@pytest.mark.alone
def test_stats_print_as_a_table_and_flatten_to_plain_numbers():
    env_fns = [Paced] * 39 + [partial(Paced, sleep=0.05)]
    with vecenv.AsyncVectorEnv(env_fns, num_workers=0) as envs:
        assert all(map(math.isfinite, envs.stats().as_dict().values()))
        envs.reset()
        run(envs, 0.1)
        stats = envs.stats()
    flat = stats.as_dict()
    assert json.loads(json.dumps(flat)) == flat
    assert {type(value) for value in flat.values()} == {int, float}
    assert flat["env/39/step_seconds"] == flat["step_seconds/max"] >= 0.05
    assert flat["worker/0/idle"] == stats.workers[0].idle
    assert stats.as_dict(per_env=False) == {k: v for k, v in flat.items() if k[:4] != "env/"}
    rows = [line.split() for line in str(stats).splitlines()]
    assert " ".join(rows[2]) == "worker pid envs busy waiting idle memory restarts path"
    assert rows[3][:3] == ["0", str(os.getpid()), "0-39"]
    assert rows[-2][:3] == ["39", f"{1000 * stats.step_seconds[39]:.1f}", "ms"]
    assert str(stats).endswith("(the 16 slowest of 40)")
    with pytest.raises(ClosedEnvironmentError):
        envs.stats()


@pytest.mark.parametrize(
    ("waited", "calls", "worker", "advised"),
    [
        (3.0, 0.0, {}, True),
        (1.5, 0.0, {}, False),
        (2.1, 0.0, {}, False),
        (3.0, 1.5, {}, False),
        (3.0, 0.0, {"served": 5}, False),
        (3.0, 0.0, {"restarts": 1}, False),
    ],
    ids=["a loss", "a gain", "a slight loss", "long calls", "too early", "after a crash"],
)
def test_no_workers_are_advised_if_hand_overs_cost_more_than_two_save(
    waited, calls, worker, advised
):
    each = WorkerReading(os.getpid(), range(1), 0, 1.0, "idle", None, None, 1000)._replace(**worker)
    workers = [each, each._replace(env_ids=range(1, 2))]
    stats = summarise(Readings(9.0, waited, *np.ones((4, 2)), workers, 2000, calls), {})
    assert ("num_workers=0" in stats.advice) == ("num_workers=0" in str(stats)) == advised
    assert ("waited 3.0 s for 2.0 s" in stats.advice) == advised


def test_a_run_without_workers_is_not_advised_to_drop_them():
    with vecenv.AsyncVectorEnv([Paced] * 2, num_workers=0) as envs:
        envs.reset()
        for _ in range(200):
            envs.step([0, 0])
        assert envs.stats().advice == ""
