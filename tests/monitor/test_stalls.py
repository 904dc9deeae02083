"""Stall warnings, with real processes. test_monitor.py has the long and the noisy runs."""

import multiprocessing
import os
import re
import signal
import subprocess
import time
import warnings
from functools import partial

import psutil
import pytest

import vecenv
from tests.support.timed import SERVER, Delegating, Paced, Remote, run

LONG = 40  # A bound on waits that end as soon as there is a warning.
BRISK = partial(Paced, sleep=0.025)


def only(caught):
    assert len(caught) == 1, [str(record.message) for record in caught]
    return caught[0].message


def await_warning(envs, caught):
    """Wait for a step that will not end."""
    envs.step_async([0] * envs.num_envs)
    deadline = time.monotonic() + LONG
    while not caught and time.monotonic() < deadline:
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.1)


def test_a_simulator_behind_a_socket_that_drops_from_40_to_2_is_named_as_waiting(caught, start):
    server = start(SERVER, stdout=subprocess.PIPE)
    env_fns = [BRISK] * 3 + [partial(Remote, int(server.stdout.readline()))]
    with vecenv.AsyncVectorEnv(env_fns, num_workers=4) as envs:
        envs.reset()
        run(envs, 1.5)
        assert not caught
        envs.call_at(3, "throttle", 2)
        run(envs, LONG, until=lambda: caught)
        run(envs, 1)
    warning = only(caught)
    pattern = r"env 3 slowed from (\d+) to ([\d.]+) steps a second. Cause: waiting with an idle CPU"
    before, after = map(float, re.match(pattern, str(warning)).groups())
    assert 15 < before <= 40 and 1.5 < after <= 2
    assert (warning.env_ids, warning.causes) == ((3,), ("waiting",))
    assert caught[0].filename == run.__code__.co_filename


def test_a_pool_keeps_its_other_envs_going_while_one_is_stuck(caught, impatient):
    with vecenv.Pool([BRISK] * 2, 1, num_workers=2) as pool:
        pool.async_reset()
        for _ in range(40):
            pool.send([0], pool.recv()[4]["env_id"])
        pool.set_attr("sleep", 1000, env_id=1)
        returned, deadline = [], time.monotonic() + LONG
        while not caught and time.monotonic() < deadline:
            returned += pool.recv()[4]["env_id"].tolist()
            pool.send([0], returned[-1:])
        pool.close(terminate=True)
    assert returned[-5:] == [0] * 5
    assert re.match(r"env 1 made no progress for .* down from \d+ .* waiting", str(only(caught)))


@pytest.mark.parametrize("victim", ["worker", "child"])
def test_a_stopped_process_is_named(caught, impatient, victim):
    with vecenv.AsyncVectorEnv([BRISK, partial(Delegating, 0.025)], num_workers=2) as envs:
        envs.reset()
        run(envs, 0.3)
        pid = envs.workers[1].pid if victim == "worker" else envs.get_attr("child_pid", 1)[0]
        os.kill(pid, signal.SIGSTOP)
        await_warning(envs, caught)
        os.kill(pid, signal.SIGCONT)
        envs.step_wait()
        run(envs, 0.5)
    warning = only(caught)
    assert (warning.env_ids, warning.causes) == ((1,), ("stopped",))
    assert f"kill -CONT {pid}" in str(warning)


@pytest.mark.alone
@pytest.mark.parametrize("work", [0.005, 0.0], ids=["in its steps", "between cheap steps"])
def test_a_worker_that_a_cpu_hog_crowds_out_is_named_as_starved(caught, impatient, start, work):
    cpu = max(os.sched_getaffinity(0))
    with vecenv.AsyncVectorEnv([partial(Paced, work=work)], affinity=[cpu]) as envs:
        envs.reset()
        run(envs, 1.25)
        # With the worker's priority lowered, one hog does the work of dozens.
        psutil.Process(envs.workers[0].pid).nice(19)
        psutil.Process(start("while True: pass").pid).cpu_affinity([cpu])
        run(envs, LONG, until=lambda: caught)
        envs.close(terminate=True)
    warning = only(caught)
    assert (warning.env_ids, warning.causes) == ((0,), ("starved",))


@pytest.mark.alone
def test_more_computing_in_an_envs_child_process_is_not_taken_for_waiting(caught, impatient):
    with vecenv.AsyncVectorEnv([partial(Delegating, sleep=0.005)]) as envs:
        envs.reset()
        run(envs, 1)
        envs.set_attr("work", 0.2)
        run(envs, LONG, until=lambda: caught)
    warning = only(caught)
    # On a crowded machine it really is starved as well.
    crowded = int(re.search(r"(\d+)% of a CPU", str(warning))[1]) < 25
    assert warning.causes == ("computing",) or (crowded and warning.causes == ("starved",))


@pytest.mark.alone
@pytest.mark.parametrize("num_workers", [0, 1])
def test_envs_that_mostly_wait_get_one_warning_with_a_worker_count(caught, impatient, num_workers):
    with vecenv.AsyncVectorEnv([partial(Paced, sleep=0.04)] * 3, num_workers=num_workers) as envs:
        envs.reset()
        run(envs, LONG, until=lambda: caught)
        run(envs, 1.5 * num_workers)
    assert "Pass num_workers=3 to overlap" in str(only(caught))


def test_a_slow_reset_a_slow_call_and_a_pause_in_the_caller_raise_none(caught, impatient):
    with vecenv.AsyncVectorEnv([BRISK]) as envs:
        envs.reset()
        run(envs, 1)
        envs.set_attr("reset_sleep", 1.5)
        envs.set_attr("length", envs.get_attr("steps")[0] + 1)
        run(envs, 0.5)
        envs.step_async([0])
        time.sleep(1.5)
        envs.step_wait()
        envs.set_attr("sleep", 1.5)
        envs.call("spend")
        envs.set_attr("sleep", 0.025)
        run(envs, 0.5)
        assert envs.stats().resets[0] == 2
    assert not caught


def test_a_warning_raised_as_an_error_loses_no_step(impatient):
    with vecenv.AsyncVectorEnv([BRISK]) as envs, warnings.catch_warnings():
        warnings.simplefilter("error", vecenv.StallWarning)
        envs.reset()
        os.kill(envs.workers[0].pid, signal.SIGSTOP)
        with pytest.raises(vecenv.StallWarning, match="stopped"):
            envs.step([0])
        os.kill(envs.workers[0].pid, signal.SIGCONT)
        envs.step_wait()
        assert envs.get_attr("steps") == (1,)
