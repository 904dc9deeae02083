"""The core of vecenv under an emulation of macOS, and the waits that only such a system uses."""

import os

import pytest

from tests.support import macos
from tests.support.fronts import ROOT, finish, output_of, script, start

CORE = [
    "tests/test_pool.py",
    "tests/test_vector.py",
    "tests/shm/test_lending.py",
    "tests/engine/test_state.py",
    "tests/engine/test_crashes.py",
    "tests/engine/test_hangs.py",
    "tests/engine/test_restarts.py",
    "tests/engine/test_cleanup.py",
]
QUICK = [
    "trajectory_is_that_of_a_plain_loop and NEXT_STEP",
    "in_which_they_finished or holds_up_no_other or polling_with_no_timeout",
    "gymnasiums_other_arguments or calls_return_a_value or timed_out_can_be_repeated",
    "kept_batches or forked_child_keeps or any_line_of_a_step or signal_handlers_exception",
    "a_crash_names and segfault or death_while_idle and SIGKILL",
    "a_timeout_names and vector-step-hang",
    "lost_episodes_are_truncated and NEXT_STEP or ready_outlive_their_worker",
    "gone_within_three_seconds and group or guardian_was_killed_too or ctrl_c_in_a_terminal",
]
# Without Linux's marks, nothing shows whose a fork of a forked worker is once that worker is dead.
# Without `os.waitid`, a worker must search for its children.
ALL = "not (fork-everyone or envs_children_and_ends_them[pool] or does_not_search_the_machine)"


@pytest.fixture
def emulation(tmp_path, monkeypatch):
    for name, value in macos.environment(tmp_path).items():
        monkeypatch.setenv(name, value)


def test_the_emulation_reaches_workers_where_a_timed_wait_polls_and_vecenvs_own_does_not(emulation):
    path = script("""
        import multiprocessing, os, resource
        import gymnasium as gym
        import vecenv
        from vecenv.system import files, semaphores, usage

        def naps(wait):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            wait()
            return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before

        def look(_):
            semaphore = multiprocessing.Semaphore(0)
            tokens = semaphores.tokens_of(semaphore)
            tokens.block(0.01), tokens.count()
            timed, ours = naps(lambda: semaphore.acquire(True, 1)), naps(lambda: tokens.block(1))
            linux = files.LINUX or usage.COUNTS_QUEUEING or hasattr(os, "sched_setaffinity")
            return linux, timed > 5 >= ours

        with vecenv.AsyncVectorEnv([lambda: gym.make("CartPole-v1")], num_workers=1) as envs:
            print(*envs.apply(look))
    """)
    assert output_of(path) == "(False, True)\n"


@pytest.mark.parametrize(
    "selection",
    [" or ".join(QUICK), pytest.param(ALL, marks=[pytest.mark.slow, pytest.mark.timeout(900)])],
    ids=["quick", "all"],
)
def test_the_core_tests_pass(emulation, selection):
    arguments = ["-q", "-x", "-p", "no:cacheprovider", "--basetemp", os.path.abspath("inner")]
    process = start("-m", "pytest", *arguments, "-k", selection, *CORE, cwd=ROOT)
    code, out, err = finish(process, seconds=850)
    assert code == 0, out + err


def test_alarms_end_waits_and_are_never_counted_as_tokens(emulation):
    path = script("""
        import multiprocessing, random, threading, time
        from vecenv.system.semaphores import tokens_of

        semaphore, posted = multiprocessing.Semaphore(0), 0
        tokens = tokens_of(semaphore)

        def post():
            global posted
            for _ in range(300):
                time.sleep(random.random() / 500)
                posted += 1
                semaphore.release()

        threading.Thread(target=post).start()
        while (count := tokens.count()) < 300:
            assert count <= posted
            tokens.block(random.random() / 1000)
        for _ in range(3):
            tokens.block(0.01)
            assert tokens.count() == 300
        print(tokens._alarms_posted > 0)
    """)
    assert output_of(path) == "True\n"


def test_an_alarm_that_falls_due_as_its_thread_goes_to_sleep_still_rings(emulation):
    path = script("""
        import itertools, multiprocessing
        from vecenv.system import semaphores

        # On this clock, each reading brings a deadline a nanosecond nearer.
        semaphores.monotonic = (ticks * 1e-9 for ticks in itertools.count(1)).__next__
        tokens = semaphores.tokens_of(multiprocessing.Semaphore(0))
        for wait in range(2000):
            tokens.block(wait % 10 * 1e-9)
            assert tokens.count() == 0
        print("woken")
    """)
    assert output_of(path) == "woken\n"
