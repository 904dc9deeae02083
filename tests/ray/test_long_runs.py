"""Outages, suspensions, a lost `record_dir` and a month's crashes, on a cluster."""

import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import vecenv
from tests.support.envs import echoes
from tests.support.fronts import probes
from tests.support.jobs import suspended
from tests.support.outages import Client
from vecenv.shm import restarts
from vecenv.system import clock

ZEROS = np.zeros(4, int)


def test_an_outage_is_logged_while_it_lasts(on_ray, cluster, caplog, tmp_path):
    def make():
        os.chdir(tmp_path)
        return Client("raise", "construction")

    with on_ray.AsyncVectorEnv([make] * 4, num_nodes=1, on_failure="restart") as envs:
        envs.reset(seed=0)
        Client.cut_off(1000)
        envs.step_async(ZEROS)
        while "in 0.2 s, as restart 3 of 10" not in caplog.text:
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(0.05)
        Client.cut_off(0)
        assert envs.step_wait()[3][0]


def test_a_node_that_is_lost_every_day_is_rebuilt_even_with_no_record_dir(
    on_ray, cluster, caplog, monkeypatch
):
    days = []
    monkeypatch.setattr(restarts, "monotonic", lambda: 86400 * len(days))
    options = {"on_failure": "restart", "max_restarts": 1, "record_dir": "crashes"}
    with on_ray.AsyncVectorEnv(probes(), num_nodes=1, num_workers=1, **options) as envs:
        envs.reset(seed=0)
        shutil.rmtree("crashes")
        Path("crashes").touch()

        def lose_the_node():
            days.append(None)
            os.kill(envs.nodes[0].pid, signal.SIGKILL)
            return envs.step(ZEROS)[3].all()

        assert lose_the_node()
        for _ in range(110):
            envs.step(ZEROS)
        assert caplog.text.count("record_dir on node") == 1
        assert lose_the_node()
        with pytest.raises(vecenv.WorkerCrashed, match="used up max_restarts=1"):
            lose_the_node()


def test_a_suspension_is_no_timeout(on_ray, cluster, tmp_path):
    """The node really stops. This process, which is the test's, only sees its clock jump."""
    with on_ray.AsyncVectorEnv(echoes(4), num_nodes=1, num_workers=1, step_timeout=3) as envs:
        envs.reset()
        envs.set_attr("gate", str(tmp_path / "open"), 3)

        def look():
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(0.2)

        envs.step_async(ZEROS)
        look()
        with suspended(envs.nodes[0].pid):
            time.sleep(3.2)
            counted, then, *rest = clock._last
            clock._last = counted, then - 3600, *rest
            look()
        look()
        Path("open").touch()
        assert envs.step_wait()[0][:, 2].tolist() == [1] * 4
