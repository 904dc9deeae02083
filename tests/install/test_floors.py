"""The oldest versions that pyproject.toml allows really work."""

import re
import sys

import pytest

from tests.install.test_install import run
from tests.support.pages import ROOT

# It uses each dependency: rich for the table, threadpoolctl for a fork and for OpenMP's threads.
PROGRAM = """
import ctypes, functools, os, signal
os.environ["OMP_NUM_THREADS"] = "2"
ctypes.CDLL("libgomp.so.1")
import gymnasium as gym, numpy as np, vecenv
from vecenv.monitor.openmp import OpenMPThreads

def make():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))

for context in ("spawn", "fork"):
    options = dict(num_workers=2, context=context, on_failure="restart", record_dir="crashes")
    with vecenv.AsyncVectorEnv([make] * 48, **options) as envs:
        envs.load_state_dict(envs.state_dict())
        oracle = gym.vector.SyncVectorEnv([make] * 48)
        assert np.array_equal(envs.reset(seed=0)[0], oracle.reset(seed=0)[0])
        for _ in range(30):
            actions = envs.action_space.sample()
            assert all(map(np.array_equal, envs.step(actions)[:4], oracle.step(actions)))
        os.kill(envs.workers[0].pid, signal.SIGKILL)
        assert envs.step(actions)[4]["restarted"][:24].all()
        assert "restarts" in str(envs.stats())
        assert vecenv.evaluate(envs, lambda _: actions, 3).lengths.all()

threads = OpenMPThreads(10**4, waiter=None, paused=lambda: True)
threads._search()
assert threads._runtimes
"""


def floors():
    listed = re.search(
        r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )
    pins = {name: f"{name}=={floor}" for name, floor in re.findall(r'"(.+)>=(.+)"', listed[1])}
    assert len(pins) == listed[1].count(",")
    if sys.version_info >= (3, 12):  # The oldest NumPy was never built for these.
        pins["numpy"] = "numpy"
    return pins.values()


@pytest.mark.timeout(600)
def test_the_oldest_version_of_every_dependency(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    run(sys.executable, "-m", "venv", "--without-pip", "oldest")
    python = tmp_path / "oldest/bin/python"
    install = ("install", "--no-compile", "--only-binary=:all:")
    run(sys.executable, "-m", "pip", "--python", python, *install, *floors())
    run(python, "-c", PROGRAM)
