"""Workers are forked where that serves, and fresh where it does not. No fork hangs in silence."""

import threading

import pytest

import vecenv
from tests.mirror.programs import run
from tests.support.faults import Probe
from tests.support.fronts import takes

REPORT = """
        envs.reset()
        print(envs.call("work"), {worker.start_method for worker in envs.workers})
        envs.close()
"""


def test_torch_and_blas_run_in_envs_after_the_script_has_run_their_threads():
    out, err = run("""
        import numpy as np, torch
        from kit import Base, Default

        class Mine(Base):
            def work(self):
                product = torch.ones(300, 300) @ torch.ones(300, 300)
                return int(product.exp2().isinf().sum() + (np.ones((400, 400)) @ np.ones(400))[0])

        torch.set_num_threads(2)
        expected = Mine().work()
        for options in ({}, {"threads": 2, "num_workers": 1}):
            with Default([Mine] * 2, **options) as envs:
                envs.reset()
                print(envs.call("work") == (expected,) * 2, envs.workers[0].start_method)
    """)
    assert (out, err) == ("True fork\nTrue spawn\n", "")


def test_opencv_runs_in_forks_after_the_script_has_resized_an_image():
    code = """
        import cv2, numpy as np
        from kit import Base, Default

        class Mine(Base):
            def work(self):
                return int(cv2.resize(np.ones((2000, 2000, 3), np.uint8), (1500, 1500)).mean())

        cv2.setNumThreads(4)
        Mine().work()
        envs = Default([Mine] * 2)
    """
    assert run(code.rstrip() + REPORT) == ("(1, 1) {'fork'}\n", "")


@pytest.mark.needs("OpenGL")
@pytest.mark.parametrize("backend", ["egl", "osmesa"])
def test_envs_draw_what_the_script_drew_before_them(backend, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", backend)
    out, _ = run("""
        import gymnasium as gym
        from kit import Default

        def make():
            return gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=32, height=32)

        own = make()
        own.reset(seed=0)
        frame = own.render()
        with Default([make]) as envs:
            envs.reset(seed=0)
            print((envs.render()[0] == frame).all(), frame.any(), envs.workers[0].start_reason)
        own.close()
    """)
    assert out == "True True the script has started OpenGL\n"


USES_A_POOL = """
        from concurrent.futures import ThreadPoolExecutor
        from kit import Base, Default

        pool, level = ThreadPoolExecutor(1), 1
        pool.submit(int).result()

        class Mine(Base):
            def {method}(self, **_):
                self.loaded = pool.submit(lambda: level).result()
                return None if "{method}" == "__init__" else (0, {{}})

            def work(self):
                return self.loaded

        envs = Default([Mine] * 2)
        level = 2
"""


@pytest.mark.parametrize("method", ["__init__", "reset"])
def test_forks_that_deadlock_at_the_start_give_way_to_fresh_workers_with_the_script_as_it_was(
    method,
):
    assert run(USES_A_POOL.format(method=method) + REPORT) == ("(1, 1) {'spawn'}\n", "")


def test_forks_that_a_library_refuses_give_way_to_fresh_workers():
    code = """
        import os, sys, types
        from kit import Base, Default

        class Mine(Base):
            def __init__(self):
                if getattr(sys.modules["__main__"], "__file__", "") and sys.modules.get("cuda"):
                    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

            def work(self):
                return 1

        sys.modules["cuda"] = os
        envs = Default([Mine] * 2)
    """
    assert run(code.rstrip() + REPORT) == ("(1, 1) {'spawn'}\n", "")


def test_a_later_deadlock_is_an_error_that_names_the_remedy(front):
    class Stuck(Probe):
        def step(self, action):
            threading.Event().wait()

    with front([Stuck] * 2) as envs, takes(5):
        envs.reset()
        with pytest.raises(vecenv.StepTimeout, match=r'(?s)env \d.*context="spawn"'):
            envs.step([0, 0])


def test_an_env_that_waits_for_another_process_is_not_deadlocked():
    code = """
        import multiprocessing, threading
        from kit import Base, Default

        lock = multiprocessing.Lock()

        class Mine(Base):
            def work(self):
                with lock:
                    return 1

        envs = Default([Mine])
        lock.acquire()
        threading.Timer(2.5, lock.release).start()
    """
    assert run(code.rstrip() + REPORT) == ("(1,) {'fork'}\n", "")


def test_a_loggers_thread_is_no_reason_not_to_fork_and_nothing_warns():
    code = """
        import threading, warnings
        from kit import Base, Default

        class Mine(Base):
            def work(self):
                return 1

        warnings.simplefilter("error")
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        envs = Default([Mine] * 2)
    """
    assert run(code.rstrip() + REPORT) == ("(1, 1) {'fork'}\n", "")
