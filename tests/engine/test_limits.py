"""What is too large is refused at once, and what a run has taken is given back."""

import pytest

from tests.mirror.programs import run
from tests.support.fronts import finish, script, start, takes
from tests.support.namespaces import own_dev_shm


def test_the_next_run_clears_up_after_a_job_whose_processes_were_all_killed_at_once():
    code = """
        import os, psutil, signal, subprocess, sys
        RUN = '''if True:
            import sys, vecenv
            envs = vecenv.make_vec("CartPole-v1", 4, num_workers=2, on_failure="restart")
            envs.reset(); print(flush=True); sys.stdin.readline(); envs.close()
        '''
        def launch():
            run = subprocess.Popen([sys.executable, "-c", RUN], stdin=-1, stdout=-1)
            run.stdout.readline()
            return run

        living, killed = launch(), launch()
        job = [psutil.Process(killed.pid), *psutil.Process(killed.pid).children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in job:
                process.send_signal(number)
        killed.communicate()
        both = len(os.listdir("/dev/shm"))
        launch().communicate(b"\\n")
        print(both == 2 * len(os.listdir("/dev/shm")) > 0)
        living.communicate(b"\\n")
        print(living.returncode, os.listdir("/dev/shm"))
    """
    assert finish(start(script(code), prefix=own_dev_shm("size=64m"))) == (0, "True\n0 []\n", "")


def test_the_memory_of_one_huge_info_is_given_back():
    out, _ = run("""
        import glob, os, vecenv
        from kit import Base

        class Reporter(Base):
            def step(self, action):
                return 0, 0.0, False, False, {"report": bytes(int(action) * 100_000_000)}

        def in_files():
            paths = filter(os.path.isfile, glob.glob("/proc/self/fd/*"))
            return sum(os.stat(path).st_blocks * 512 for path in paths if os.path.exists(path))

        with vecenv.AsyncVectorEnv([Reporter]) as envs:
            envs.reset()
            print(len(envs.step([1])[4]["report"][0]))
            for _ in range(3):
                envs.step([0])
            print(in_files() < 5_000_000)
    """)
    assert out == "100000000\nTrue\n"


@pytest.mark.parametrize(
    ("setup", "call", "words"),
    [
        (
            "resource.setrlimit(resource.RLIMIT_AS, (1_300_000_000,) * 2)",
            "vecenv.make_vec('CartPole-v1', 10_000_000)",
            "num_envs is 10,000,000",
        ),
        ("", "vecenv.AsyncVectorEnv([Camera] * 100_000)", "bytes"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_by_name_at_once(setup, call, words, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with takes(5):
        out, _ = run(f"""
            import resource, gymnasium as gym, vecenv
            from kit import Base

            class Camera(Base):
                observation_space = gym.spaces.Box(0, 255, (4000, 4000), "uint8")

            {setup}
            try:
                {call}
            except (vecenv.VecEnvError, ValueError) as error:
                print(error)
        """)
    assert words in out
