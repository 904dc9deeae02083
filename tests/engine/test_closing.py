"""`close()` is safe at any moment and from anywhere, and can be repeated."""

import contextlib
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError

import vecenv
from tests.support.faults import closed
from tests.support.fronts import output_of, poisoned, probes, script
from tests.support.leaks import is_running

ZEROS = np.zeros(4, np.int64)


def close_with_ctrl_c(envs, moment):
    """Ctrl-C comes once `moment` different lines of vecenv's have run."""
    seen = set()

    def trace(frame, event, _):
        if event == "line":
            seen.add((frame.f_code, frame.f_lineno))
            if len(seen) > moment:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
        is_ours = frame.f_code.co_filename.startswith(vecenv.__path__[0])
        return trace if is_ours else None

    try:
        sys.settrace(trace)
        envs.close()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("stride", [25, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_anywhere_in_close_leaves_the_envs_open_or_their_workers_gone(stride):
    for moment in itertools.chain(range(12), itertools.count(12, stride)):
        envs = vecenv.AsyncVectorEnv(probes(1), context="fork")
        pid = envs.workers[0].pid
        interrupted = close_with_ctrl_c(envs, moment)
        assert not (envs.closed and is_running(pid)), moment
        envs.close()
        assert not is_running(pid), moment
        if not interrupted:
            break
    assert moment > 100


@pytest.mark.filterwarnings("ignore:close.. was called while")
@pytest.mark.parametrize("fault", [None, "os._exit", "hang"])
def test_a_thread_that_is_stepping_learns_that_others_have_closed(front, fault):
    envs, stepping = front(probes(), on_failure="restart", max_restarts=1000), threading.Event()
    envs.reset(seed=0)

    def keep_stepping():
        while True:
            envs.step(ZEROS)
            stepping.set()
            envs.step(poisoned(fault) if fault else ZEROS)

    with ThreadPoolExecutor() as threads:
        stepper = threads.submit(keep_stepping)
        stepping.wait()
        for closing in [threads.submit(envs.close, 0.3) for _ in range(2)]:
            closing.result()
        with pytest.raises(ClosedEnvironmentError):
            stepper.result()
    assert not any(is_running(worker.pid) for worker in envs.workers)


@pytest.mark.filterwarnings("ignore:close.. was called while")
def test_a_signal_handler_may_close_in_the_middle_of_a_step(front):
    envs = front(probes(), on_failure="restart")
    envs.reset(seed=0)
    with contextlib.ExitStack() as undo, pytest.raises(ClosedEnvironmentError):
        before = signal.signal(signal.SIGUSR1, lambda *_: envs.close(terminate=True))
        undo.callback(signal.signal, signal.SIGUSR1, before)
        arguments = threading.get_ident(), signal.SIGUSR1
        threading.Timer(0.1, signal.pthread_kill, arguments).start()
        envs.step(poisoned("hang"))
    assert closed() == {0, 1, 2, 3}
    assert [worker.restarts for worker in envs.workers] == [0, 0]


def test_an_exit_while_daemon_threads_step_is_silent_and_rebuilds_nothing():
    code = """
        import atexit, threading, time
        atexit.register(time.sleep, 0.3)  # Runs last, while the threads go on.
        from tests.support.fronts import FRONTS, probes

        def keep_stepping(envs):
            while True:
                envs.step([0] * 4)

        options = {"num_workers": 2, "context": "fork", "on_failure": "restart"}
        for envs in [front(probes(), **options) for front in FRONTS.values()]:
            envs.reset(seed=0)
            threading.Thread(target=keep_stepping, args=(envs,), daemon=True).start()
        time.sleep(0.1)
    """
    assert output_of(script(code)) == ""
    assert closed() == {0, 1, 2, 3}


def test_a_forked_child_may_leave_the_with_block_and_exit():
    code = """
        import os, sys, warnings, vecenv
        from tests.support.faults import closed
        from tests.support.fronts import probes

        warnings.simplefilter("ignore", DeprecationWarning)
        with vecenv.AsyncVectorEnv(probes(), num_workers=1, record_dir="crashes") as envs:
            envs.reset(seed=0)
            envs.step_async([0] * 4)
            if not os.fork():
                sys.exit()
            print(os.wait()[1], closed(), len(os.listdir("crashes")), envs.step_wait()[0][:, 2])
    """
    assert output_of(script(code)) == "0 set() 1 [1 1 1 1]\n"
