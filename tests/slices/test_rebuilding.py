"""A rebuilt env keeps all that the user set, applied or loaded."""

import logging
import os
import pickle
import signal
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from tests.support.envs import Echo
from tests.support.resuming import play, started, vector

restarting = partial(vector, num_workers=1, on_failure="restart")


class Body(Echo):
    mass = 1.0

    def step(self, action):
        if action == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

    def grow(self, factor):
        self.mass *= factor
        return self.mass


def fail(envs, action):
    """-1 has env 0 rebuilt, and 1 its worker."""
    assert envs.step([action, 0])[4]["restarted"][0]
    envs.step([0, 0])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_mujoco_mass_outlasts_a_restart(context):
    def masses(envs):
        return envs.apply(lambda env: float(env.unwrapped.model.body_mass[1]))

    make = partial(gym.make, "InvertedPendulum-v5")
    with started(restarting(make, context=context)) as envs:
        envs.apply(lambda env: env.unwrapped.model.body_mass.fill(7), env_id=1)
        expected = masses(envs)
        os.kill(envs.workers[0].pid, signal.SIGKILL)
        assert play(envs, 1)[0][4]["restarted"].all()
        assert masses(envs) == expected and expected[1] == 7


@pytest.mark.parametrize("action", [-1, 1])
def test_calls_and_settings_are_repeated_in_their_order(action):
    with started(restarting(Body)) as envs:
        envs.set_attr("mass", 2.0)
        envs.call("grow", 3)
        envs.apply(lambda env: setattr(env, "weight", env.mass))
        envs.apply(lambda env: setattr(env, "resets_seen", len(env.resets[0])))  # Needs a reset.
        envs.set_attr("mass", 5.0)
        envs.call_async("grow", 2)
        envs.call_wait()
        fail(envs, action)
        assert envs.apply(lambda env: (env.mass, env.weight, env.resets_seen)) == ((10, 6, 2),) * 2


@pytest.mark.parametrize("action", [-1, 1])
@pytest.mark.parametrize("branch", [False, True])
def test_what_was_loaded_outlasts_a_restart(action, branch):
    with started(vector(Body)) as envs:
        envs.call("grow", 3)
        state = envs.get_state(0) if branch else envs.state_dict()
    with restarting(Body) as envs:
        envs.call("grow", 100)
        (envs.set_state if branch else envs.load_state_dict)(state)
        envs.call("grow", 2)
        fail(envs, action)
        assert envs.get_attr("mass") == (6, 6)


@pytest.mark.parametrize("action", [-1, 1])
def test_what_an_occasional_call_did_outside_the_env_is_not_done_again(action):
    def report(env):
        env.mass = 4.0
        with open("reports", "a") as file:
            file.write("x")

    with started(restarting(Body)) as envs:
        envs.apply(report)
        fail(envs, action)
        assert (envs.get_attr("mass"), Path("reports").read_text()) == ((4, 4), "xx")


def test_an_apply_in_every_step_takes_bounded_memory_and_loses_nothing():
    def add(env, amounts):
        env.mass += amounts.sum()

    with started(restarting(Body)) as envs:
        sizes = []
        for _ in range(650):
            envs.apply(add, np.ones(100))
            envs.step([0, 0])
            sizes.append(len(pickle.dumps(envs._engine._ledger.settings)))
        assert max(sizes) < 2 * 200 * 2000  # For each env, 200 calls of under 2 kB.
        for action in (-1, 1):
            fail(envs, action)
            assert envs.get_attr("mass") == (65001, 65001)


class Locked(Body):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def test_an_env_that_cannot_be_copied_keeps_the_latest_call_and_says_so(monkeypatch):
    handler = logging.FileHandler("log")
    monkeypatch.setattr(logging.getLogger("vecenv"), "handlers", [handler])
    with started(restarting(Locked)) as envs:
        for mass in range(100):
            envs.apply(lambda env, mass: setattr(env, "mass", mass), mass)
        fail(envs, -1)
        assert envs.get_attr("mass") == (99, 99)
    handler.close()
    assert "The rebuilt env 0 may lack" in Path("log").read_text()
