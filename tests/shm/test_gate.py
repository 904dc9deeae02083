"""A worker may die at any moment, and `max_concurrency` stays what it was."""

import functools
import os
import signal
import time
from pathlib import Path

import pytest

import vecenv
from tests.support.faults import Probe
from tests.support.leaks import eventually
from vecenv.workers import server


class Treacherous:
    """A semaphore that kills its process just before or after one use, while the file exists."""

    def __init__(self, permits):
        self._permits = permits

    def _use(self, name):
        self._perhaps_die(f"before {name}")
        getattr(self._permits, name)()
        self._perhaps_die(f"after {name}")

    def _perhaps_die(self, moment):
        try:
            os.unlink(moment)
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    acquire = functools.partialmethod(_use, "acquire")
    release = functools.partialmethod(_use, "release")


class Guest(Probe):
    """With action n, stays until n envs have been inside at once, and reports the most it saw."""

    def step(self, action):
        (mine := Path(f"inside-{os.getpid()}")).touch()

        def company():
            return len(list(Path().glob("inside-*")))

        if action and not Path("met").exists():
            assert eventually(lambda: company() >= action or Path("met").exists())
            Path("met").touch()
        time.sleep(0.03 if action else 0)
        seen = company()
        mine.unlink()
        return *super().step(0)[:4], {"company": seen}


@pytest.mark.parametrize("permits", [1, 2])
@pytest.mark.parametrize(
    "moment", ["before acquire", "after acquire", "before release", "after release"]
)
def test_a_worker_that_dies_at_the_gate_neither_loses_a_permit_nor_adds_one(
    moment, permits, monkeypatch
):
    for name in ("take_permit", "return_permit"):
        real = getattr(server, name)
        monkeypatch.setattr(server, name, lambda gate, words, f=real: f(Treacherous(gate), words))
    options = {"num_workers": 4, "context": "fork", "on_failure": "restart"}
    factories = [functools.partial(Guest, endless=True)] * 4
    with vecenv.AsyncVectorEnv(factories, max_concurrency=permits, **options) as envs:
        envs.reset(seed=0)
        Path(moment).touch()

        def has_restarted():
            envs.step([0] * 4)
            return sum(worker.restarts for worker in envs.workers) == 1

        assert eventually(has_restarted)
        for _ in range(3):
            envs.step([0] * 4)
        assert envs.step([permits] * 4)[4]["company"].max() <= permits
        assert sum(worker.restarts for worker in envs.workers) == 1
