"""`envs.map`."""

import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.support import leaks
from tests.support.faults import FAULTS

CARTPOLES = [partial(gym.make, "CartPole-v1")] * 4


def play(env, seed):
    obs, _ = env.reset(seed=seed)
    for steps in range(1, 501):
        obs, _, terminated, _, _ = env.step(int(obs[2] > 0))
        if terminated:
            return steps, obs.tolist()


EXPECTED = [play(gym.make("CartPole-v1"), seed) for seed in range(12)]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize(
    "make", [vecenv.AsyncVectorEnv, vecenv.Pool, partial(vecenv.Collector, policy=print)]
)
def test_results_come_in_order_and_equal_a_plain_loops(make, workers):
    with make(CARTPOLES, num_workers=workers) as envs:
        assert envs.map(play, iter(range(12))) == EXPECTED
        assert envs.map(play, []) == []
        assert envs.map(lambda env, item: item, [None, 0], progress=True) == [None, 0]


def test_a_slow_item_holds_up_only_its_own_worker():
    def run(env, item):
        if item == 0:
            assert leaks.eventually(Path("19").exists)
        Path(str(item)).touch()
        return os.getpid()

    with vecenv.AsyncVectorEnv(CARTPOLES, num_workers=2) as envs:
        slow, *others = envs.map(run, range(20))
    assert len(set(others)) == 1 and slow not in others


def test_the_envs_need_a_reset_afterwards_and_then_step_as_ever():
    ones, sync = np.ones(4, int), gym.vector.SyncVectorEnv(CARTPOLES)
    with vecenv.AsyncVectorEnv(CARTPOLES, num_workers=2) as envs:
        envs.reset()
        envs.map(play, [])
        envs.step(ones)
        envs.map(play, [1])
        with pytest.raises(ResetNeeded, match="map"):
            envs.step(ones)
        envs.reset(seed=0), sync.reset(seed=0)
        for _ in range(15):
            assert np.array_equal(envs.step(ones)[0], sync.step(ones)[0])


def failing_once(fault, env, seed):
    if seed == 5 and not os.path.exists("failed"):
        Path("failed").touch()
        FAULTS[fault]()
    return play(env, seed)


def test_an_item_that_loses_its_worker_is_run_again_or_ends_the_run(front):
    with front(CARTPOLES, on_failure="restart", max_restarts=2) as envs:
        assert envs.map(partial(failing_once, "kill"), range(12)) == EXPECTED
        assert sum(worker.restarts for worker in envs.workers) == 1
        with pytest.raises(vecenv.WorkerCrashed, match="max_restarts=2"):
            envs.map(lambda env, item: FAULTS["kill"](), [0])


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_names_its_item_and_spoils_no_later_map(workers):
    with vecenv.AsyncVectorEnv(CARTPOLES, num_workers=workers) as envs:
        with pytest.raises(ArithmeticError, match=r"item 5 of map\(\)"):
            envs.map(partial(failing_once, "raise"), range(12))
        assert envs.map(play, range(12)) == EXPECTED


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send Ctrl-C there")
@pytest.mark.parametrize("workers", [0, 2])
def test_what_ctrl_c_abandons_reaches_no_later_call(workers):
    def interrupt(env, pid):
        os.kill(pid, signal.SIGINT)
        time.sleep(0.2)

    with vecenv.AsyncVectorEnv(CARTPOLES, num_workers=workers) as envs:
        with pytest.raises(KeyboardInterrupt):
            envs.map(interrupt, [os.getpid()])
        assert envs.map(play, range(12)) == EXPECTED
        assert envs.apply(play, 3) == (EXPECTED[3],) * 4


def test_a_bad_argument_is_named_and_changes_nothing():
    with vecenv.AsyncVectorEnv(CARTPOLES, num_workers=1) as envs:
        envs.reset()
        for text, arguments in {
            "needs a function": (None, [1]),
            "items must be": (play, 3),
            "progress must be": (play, [1], "no"),
            "An item cannot be pickled": (play, [threading.Lock()]),
            "The function cannot be pickled": (partial(play, threading.Lock()), [1]),
        }.items():
            with pytest.raises(TypeError, match=text):
                envs.map(*arguments)
        envs.step(np.ones(4, int))
    with (
        vecenv.make_vec("CartPole-v1", 2, "vector_entry_point", num_workers=0) as hosted,
        pytest.raises(ValueError, match="only as a whole"),
    ):
        hosted.map(play, [1])
