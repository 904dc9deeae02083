"""Nothing is left behind, however the parent goes. The leak check follows each test, too."""

import contextlib
import json
import multiprocessing
import os
import pty
import signal
import time

import numpy as np
import psutil
import pytest

import vecenv
from tests.support.faults import Probe, closed
from tests.support.fronts import finish, output_of, poisoned, probes, script, start
from tests.support.leaks import eventually, is_running, shared_files

PARENT = """
    import json, sys, time
    from tests.support.fronts import FRONTS, poisoned, probes

    envs = FRONTS[sys.argv[1]](probes(), num_workers=2, context=sys.argv[2], record_dir="crashes")
    envs.reset(seed=0)
    print(json.dumps(envs.call_at(0, "start_children")[0]), flush=True)
    envs.step(poisoned("deadlock") + poisoned("hang", 0))
"""


def is_gone(pids, files):
    return not (any(map(is_running, pids)) or any(map(os.path.exists, files)))


@pytest.mark.parametrize(
    ("name", "context", "victims", "number"),
    [
        ("vector", "spawn", "parent", signal.SIGKILL),
        ("pool", "forkserver", "group", signal.SIGKILL),
        ("vector", "fork", "parent", signal.SIGTERM),
        ("pool", "fork", "everyone", signal.SIGTERM),
    ],
)
def test_all_is_gone_within_three_seconds_of_a_parent_killed_while_envs_are_stuck(
    name, context, victims, number
):
    parent = start(script(PARENT), name, context)
    try:
        children = json.loads(parent.stdout.readline())
        family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        files = shared_files([parent.pid])
        assert set(children) < set(family)
        assert files
        time.sleep(0.3)
        (os.killpg if victims == "group" else os.kill)(parent.pid, number)
        for pid in family if victims == "everyone" else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        assert eventually(lambda: is_gone(family, files), 3)
    finally:
        parent.kill()
        finish(parent)
    assert closed() >= {0, 1}
    assert not os.listdir("crashes")


def test_the_log_of_envs_in_a_killed_caller_is_removed(tmp_path):
    code = f"""
        import tempfile, time, vecenv
        from tests.support.fronts import probes

        tempfile.tempdir = {str(tmp_path)!r}
        envs = vecenv.AsyncVectorEnv(probes(), num_workers=0, checkpoints=True)
        print(flush=True)
        time.sleep(100)
    """
    parent = start(script(code))
    try:
        parent.stdout.readline()
        assert list(tmp_path.glob(".live-*"))
    finally:
        parent.kill()
        finish(parent)
    assert eventually(lambda: not list(tmp_path.glob(".live-*")), 3)


@pytest.mark.fresh
@pytest.mark.parametrize("way", ["close", "terminate", "drop", "drop after a crash"])
def test_workers_their_children_and_their_files_go_with_the_object(front, way):
    envs = front(probes())
    observations, _ = envs.reset(seed=0)
    pids = [worker.pid for worker in envs.workers]
    files = shared_files(pids)
    pids += envs.call_at(0, "start_children")[0]
    if "crash" in way:
        with contextlib.suppress(vecenv.WorkerCrashed):
            envs.step(poisoned("segfault"))
    if "drop" not in way:
        envs.close(terminate=way == "terminate")
    else:
        del envs
    assert files
    assert is_gone(pids, files)
    assert closed() == ({0, 1} if "crash" in way else {0, 1, 2, 3})
    assert observations[:, 1].tolist() == [0, 1, 2, 3]


def test_an_exit_without_close_closes_the_envs_and_is_not_held_up_by_a_stuck_one():
    code = """
        import vecenv
        from tests.support.fronts import poisoned, probes

        envs = vecenv.AsyncVectorEnv(probes(), num_workers=2)
        envs.reset(seed=0)
        envs.call_at(0, "start_children")
        envs.step_async(poisoned("deadlock"))
    """
    assert output_of(script(code)) == ""
    assert closed() == {0, 1}


def test_workers_leave_by_themselves_if_the_guardian_was_killed_too():
    code = """
        import os, psutil, vecenv
        from tests.support.faults import Probe

        envs = vecenv.AsyncVectorEnv([Probe])
        for child in psutil.Process().children():
            if "vecenv.engine.guardian" in " ".join(child.cmdline()):
                child.kill()
                print("killed", envs.reset()[0].shape, flush=True)
        os.kill(os.getpid(), 9)
    """
    assert finish(start(script(code)))[1].startswith("killed (1, ")
    assert closed() == {0}
    vecenv.AsyncVectorEnv([Probe], context="fork").close()  # It removes the dead run's last file.


@pytest.mark.fresh
def test_a_fork_of_the_parent_neither_uses_nor_closes_its_envs(front):
    def in_the_fork():
        with pytest.raises(vecenv.VecEnvError, match="fork"):
            envs.reset()
        envs.close()

    with front(probes()) as envs:
        envs.reset(seed=0)
        fork = multiprocessing.get_context("fork").Process(target=in_the_fork)
        fork.start()
        fork.join()
        assert fork.exitcode == 0
        fork.close()
        assert envs.step(np.zeros(4, int))[0][:, 2].tolist() == [1] * 4
        assert not closed()


class UsesAPool(Probe):
    def square(self, numbers):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(np.square, numbers)


@pytest.mark.fresh
def test_an_env_may_use_multiprocessing(front):
    with front([UsesAPool]) as envs:
        assert envs.call("square", [2, 3]) == ([4, 9],)


@pytest.mark.parametrize("name", ["vector", "pool"])
def test_ctrl_c_in_a_terminal_reaches_the_caller_only(name):
    code = """
        import fcntl, os, subprocess, sys, termios, traceback
        from tests.support.faults import Probe
        from tests.support.fronts import FRONTS

        class Noisy(Probe):
            def step(self, action):
                if action:
                    subprocess.run(["sh", "-c", "stty sane; read line"], stderr=subprocess.DEVNULL)
                    wait = "echo stepping; until [ -e go ]; do sleep 0.05; done"
                    subprocess.run(["sh", "-c", wait], check=True)
                return super().step(action)

        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        envs = FRONTS[sys.argv[1]]([Noisy] * 2, num_workers=2, context=sys.argv[2])
        first, _ = envs.reset(seed=0)
        try:
            envs.step([1, 0])
        except KeyboardInterrupt:
            traceback.print_exc()
        open("go", "w").close()
        print((envs.reset(seed=0)[0] == first).all(), envs.step([0, 0])[0][:, 2])
    """
    keyboard, terminal = pty.openpty()
    try:
        parent = start(script(code), name, "fork" if name == "pool" else "spawn", stdin=terminal)
        assert parent.stdout.readline() == "stepping\n"
        os.write(keyboard, b"\x03")
        code, out, err = finish(parent)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (code, out) == (0, "True [1 1]\n")
    assert (err.count("Traceback"), err.count("KeyboardInterrupt")) == (1, 1)


def test_ctrl_c_in_construction_leaves_nothing():
    code = """
        import vecenv
        from tests.support.faults import sleep_for_ever

        vecenv.AsyncVectorEnv([lambda: print("building", flush=True) or sleep_for_ever()])
    """
    parent = start(script(code))
    assert parent.stdout.readline() == "building\n"
    family = [child.pid for child in psutil.Process(parent.pid).children()]
    files = shared_files([parent.pid])
    os.killpg(parent.pid, signal.SIGINT)
    assert finish(parent)[2].count("Traceback") == 1
    assert eventually(lambda: is_gone(family, files))
