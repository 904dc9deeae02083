"""What differs on Windows. With the tests that `selection.py` names, it is CI's short form."""

import ctypes
import functools
import multiprocessing
import os
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest

import vecenv
from tests.mirror.programs import run, write
from tests.support.faults import Probe, closed
from tests.support.fronts import finish, output_of, poisoned, probes, script, start
from tests.support.leaks import eventually, is_running
from tests.support.lockstep import SAME_STEP, assert_equals_sync
from vecenv.cli import main
from vecenv.engine import closing

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]
DAEMON = f"import subprocess as s; print(s.Popen({SLEEP!r}, stdout=s.DEVNULL).pid)"
ZEROS = np.zeros(4, np.int64)


class Parent(Probe):
    def start_children(self):
        """One without the marker, and one that only the marker can find."""
        self.child = subprocess.Popen(SLEEP, env={"SYSTEMROOT": os.environ["SYSTEMROOT"]})
        with subprocess.Popen([sys.executable, "-c", DAEMON], stdout=subprocess.PIPE) as starter:
            return self.child.pid, int(starter.stdout.readline())


def test_results_equal_gymnasiums():
    factories = [functools.partial(gym.make, "CartPole-v1")] * 5
    assert_equals_sync(factories, 200, SAME_STEP, num_workers=2)


def test_a_script_with_no_main_guard_is_seen_as_it_is():
    write(settings="gravity = 9.8")
    out, err = run("""
        import logging, gymnasium as gym, numpy as np, settings
        from kit import Base, Vector, restart

        class Mine(Base):
            def look(self):
                logging.info("looking")
                return settings.gravity, word, int(table.sum())

        logging.basicConfig(level=logging.INFO, format="%(message)s")
        gym.register("Mine-v0", "__main__:Mine")
        settings.gravity, word, table = 1.6, "\\xe9", np.ones(1 << 20, np.uint8)
        envs = Vector([lambda: gym.make("Mine-v0").unwrapped])
        restart(envs)
        print(ascii(envs.call("look")))
    """)
    assert (out, err) == ("((1.6, '\\xe9', 1048576),)\n", "looking\n")


@pytest.mark.parametrize(
    "make",
    [
        multiprocessing.Lock,
        lambda: multiprocessing.Pipe()[0],
        lambda: np.frombuffer(multiprocessing.RawArray("d", 4)),
        lambda: np.memmap("table", mode="w+", shape=4),
    ],
)
def test_what_a_copy_would_cut_off_from_the_parent_is_refused(make):
    shared = make()
    with pytest.raises(ValueError, match="cannot be pickled"):
        vecenv.AsyncVectorEnv([lambda: Probe(shared)])


def test_workers_are_pinned_and_terminating_them_closes_their_envs():
    envs = vecenv.Pool(probes(), num_workers=2)
    assert [psutil.Process(worker.pid).cpu_affinity() for worker in envs.workers] == [
        list(worker.cpus or psutil.Process().cpu_affinity()) for worker in envs.workers
    ]
    assert envs.workers[0].cpus or os.cpu_count() == 1
    envs.async_reset(seed=0)
    envs.send(poisoned("hang", 0), np.sort(envs.recv()[4]["env_id"]))
    envs.close(terminate=True)
    assert closed() == {0, 1, 2, 3}


def test_a_restart_ends_the_envs_child_and_leaves_its_daemon_until_close(caplog):
    with vecenv.AsyncVectorEnv([Parent], on_failure="restart") as envs:
        envs.reset(seed=0)
        ((child, daemon),) = envs.call("start_children")
        assert envs.step(poisoned("segfault", 0, 1))[3][0]
        assert (is_running(child), is_running(daemon)) == (False, True)
    assert not is_running(daemon)
    assert "died of SIGSEGV in step" in caplog.text and "dereference_null" in caplog.text


def test_all_is_gone_after_a_parent_that_was_killed_while_envs_are_stuck():
    code = """
        import functools, psutil, vecenv
        from tests.support.fronts import poisoned
        from tests.windows.test_windows import Parent

        factories = [functools.partial(Parent, env) for env in range(4)]
        envs = vecenv.AsyncVectorEnv(factories, num_workers=2, record_dir="crashes")
        envs.reset(seed=0)
        (children,) = envs.call_at(0, "start_children")
        envs.step_async(poisoned("deadlock") + poisoned("hang", 0))
        print(*children, *(child.pid for child in psutil.Process().children()), flush=True)
        envs.step_wait()
    """
    parent = start(script(code))
    family = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
    parent.kill()
    finish(parent)
    assert len(family) == 5
    assert eventually(lambda: not any(is_running(process.pid) for process in family), 3)
    assert closed() >= {0, 1}
    assert not os.listdir("crashes")


def test_ctrl_c_in_a_console_reaches_the_caller_only_and_an_exit_is_silent():
    code = """
        import ctypes, os, signal, threading, time, vecenv
        from tests.support.fronts import poisoned, probes

        def press_ctrl_c():
            os.kill(0, signal.CTRL_C_EVENT)

        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # Its starter may ignore it.
        envs = vecenv.AsyncVectorEnv(probes(), num_workers=2)
        first, _ = envs.reset(seed=0)
        try:
            threading.Timer(0.2, press_ctrl_c).start()
            while True:
                envs.step(poisoned("nap"))
        except KeyboardInterrupt:
            print((envs.reset(seed=0)[0] == first).all())
        caught = []
        signal.signal(signal.SIGINT, lambda *_: caught.append(1))
        threading.Timer(0.2, press_ctrl_c).start()
        while not caught:
            envs.step(poisoned("nap"))
        print(envs.step([0] * 4)[0][:, 1])
    """
    own_console = subprocess.CREATE_NO_WINDOW
    assert output_of(script(code), creationflags=own_console) == "True\n[0 1 2 3]\n"
    assert closed() == {0, 1, 2, 3}


def test_close_waits_for_more_workers_than_one_wait_takes():
    class Running:
        """Stands for a worker and its link, since 70 interpreters would take minutes."""

        def __init__(self):
            self.process = self.snapshot = self
            self.sentinel = ctypes.windll.kernel32.CreateEventW(None, True, False, None)
            self.words, self.answer = [0] * 64, bool

        def has_ended(self):
            return time.monotonic() > end

    end, workers = time.monotonic() + 0.1, [Running() for _ in range(70)]
    closing._wait([(worker, worker) for worker in workers], 60, 0)
    assert time.monotonic() > end


def test_workers_start_in_a_virtual_environment():
    code = """
        import os, sys, vecenv
        from tests.support.faults import Probe

        with vecenv.AsyncVectorEnv([Probe]) as envs:
            (found,) = envs.apply(lambda _: (os.getpid(), sys.prefix))
            print(found == (envs.workers[0].pid, sys.prefix))
        print(sys.prefix != sys.base_prefix)
    """
    output_of("-m", "venv", "--without-pip", "--system-site-packages", "venv")
    python = os.path.abspath("venv/Scripts/python.exe")
    assert subprocess.check_output([python, script(code)], text=True) == "True\nTrue\n"


def test_a_crash_is_recorded_and_replayed():
    factories = [functools.partial(Probe, endless=True)]
    with vecenv.AsyncVectorEnv(factories, record_dir="crashes") as envs:
        for _ in range(2):  # Each is long enough to go on to disk.
            envs.reset(seed=0)
            for _ in range(4000):
                envs.step(ZEROS[:1])
        with pytest.raises(vecenv.WorkerCrashed, match="exited with code 3") as caught:
            envs.step(poisoned("os._exit", 0, 1))
    code, out, _ = finish(start("-m", "vecenv", "replay", caught.value.recording))
    assert (code, "step 4001" in out) == (3, True)
    assert os.listdir("crashes") == [os.path.basename(caught.value.recording)]


class Untidy(Parent):
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        super().__init__()
        self.start_children()


def test_the_check_finds_the_processes_that_an_env_leaves(capsys):
    assert main(["check", "tests.windows.test_windows:Untidy", "--steps=4"]) == 1
    assert "left 2 running" in capsys.readouterr().out
