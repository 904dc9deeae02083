"""Workers start under any launcher, outlive what the trainer does, and leave the caller alone."""

import os
import signal
import threading
from multiprocessing import resource_tracker

import pytest

import vecenv
from tests.mirror.programs import on_both, run
from tests.support.faults import Probe


def test_envs_are_built_in_joblib_and_in_a_daemonic_pool():
    out, err = run("""
        import multiprocessing, joblib
        from kit import Base, Vector

        class Mine(Base):
            word = "built"

        def trial(_):
            with Vector([Mine]) as envs:
                return envs.get_attr("word")

        if __name__ == "__main__":
            print(joblib.Parallel(2)([joblib.delayed(trial)(0)]))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(trial, [0]))
    """)
    assert (out, err) == ("[('built',)]\n" * 2, "")


def test_workers_outlive_the_signals_that_the_trainer_handles():
    lines = on_both("""
        import os, signal, psutil
        from kit import Base, Vector

        caught, numbers = set(), [signal.SIGUSR1, signal.SIGTERM, signal.SIGVTALRM]
        for number in numbers:
            signal.signal(number, lambda number, _: caught.add(number))
        envs = Vector([Base])
        if hasattr(envs, "stats"):  # A fork would not have a handler that is set only now.
            numbers.append(signal.SIGUSR2)
            signal.signal(signal.SIGUSR2, lambda number, _: caught.add(number))
        envs.reset()
        job = [psutil.Process(), *psutil.Process().children(recursive=True)]
        for number in numbers:
            for process in job:
                process.send_signal(number)
            print(end="truncated" * bool(envs.step([0])[3][0]))
        print(caught == set(numbers), [p for p in job if p.status() == psutil.STATUS_ZOMBIE])
        envs.close()
    """)
    assert lines == ["True []"]


def test_a_signal_that_the_trainer_does_not_handle_ends_a_worker():
    with vecenv.AsyncVectorEnv([Probe], context="fork") as envs:
        os.kill(envs.processes[0].pid, signal.SIGUSR1)
        with pytest.raises(vecenv.WorkerCrashed, match="died of SIGUSR1"):
            envs.reset()


def test_starting_workers_changes_nothing_in_the_caller_even_for_a_moment():
    out, err = run(
        """
        import multiprocessing, os, signal, sys, threading, vecenv
        from kit import Base

        def state():
            return (
                sys.modules["__main__"], multiprocessing.current_process().daemon,
                multiprocessing.get_start_method(allow_none=True), os.getenv("PYTHONHASHSEED"),
                len(sys.meta_path), threading.active_count(),
            )

        multiprocessing.current_process().daemon = True
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        seen = {state()}
        sys.setprofile(lambda frame, event, _: event == "c_call" and frame.f_code.co_name in (
            "_execute_child", "spawnv_passfds", "dump") and seen.add(state()))
        with vecenv.AsyncVectorEnv([Base], context="forkserver") as envs:
            sys.setprofile(None)
            print(len(seen | {state()}), signal.pthread_sigmask(signal.SIG_SETMASK, ()) == {2})
        multiprocessing.current_process().daemon = False
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            print(pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, ())))
    """.replace("from kit import Base", "from kit import Base; del __file__")
    )
    assert (out, err) == ("1 True\nset()\n", "")


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_worker_that_is_forked_while_another_thread_holds_the_trackers_lock_starts(monkeypatch):
    fork, lock = os.fork, resource_tracker._resource_tracker._lock

    def fork_at_the_worst_moment():
        held, forked = threading.Event(), threading.Event()
        thread = threading.Thread(
            target=lambda: [lock.acquire(), held.set(), forked.wait(), lock.release()]
        )
        thread.start()
        held.wait()
        if pid := fork():
            forked.set()
            thread.join()
        return pid

    monkeypatch.setattr(os, "fork", fork_at_the_worst_moment)
    with vecenv.AsyncVectorEnv([Probe], context="fork", start_timeout=30) as envs:
        assert envs.reset(seed=0)[0][0, 0] == Probe().reset(seed=0)[0][0]


def test_four_threads_build_forked_envs_at_once():
    out, err = run("""
        import warnings, vecenv
        from concurrent.futures import ThreadPoolExecutor
        from kit import Base

        def trial(_):
            with vecenv.AsyncVectorEnv([Base], context="fork", start_timeout=60) as envs:
                return len(envs.reset()[0])

        warnings.simplefilter("ignore", DeprecationWarning)
        print(sum(ThreadPoolExecutor(4).map(trial, range(16))))
    """)
    assert (out, err) == ("16\n", "")


def test_an_error_before_a_workers_first_line_is_in_the_report(monkeypatch, tmp_path):
    (tmp_path / "vecenv.py").write_text("raise ImportError('this is not the package')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(vecenv.WorkerCrashed, match="ImportError: this is not the package"):
        vecenv.AsyncVectorEnv([Probe], context="spawn")
