"""What the envs may want of the script is sent to the nodes with their factories."""

import functools
import importlib
import os
import sys
import types

import gymnasium as gym
import numpy as np
import pytest

from tests.support.envs import Echo

SCRIPT = """
import sys, gymnasium as gym, numpy as np, lunar_config
TABLE, UNUSED = np.ones(2_000_000), np.zeros(2_000_000)

class Mood(gym.spaces.Discrete):
    pass

class Mine(gym.Env):
    observation_space = action_space = Mood(2)

    def probe(self):
        return lunar_config.GRAVITY, TABLE.sum(), "".join(set("abcdefghijklmnop"))

    def look_up(self, name):
        return getattr(sys.modules["__main__"], name)
"""


def test_names_and_module_data_reach_the_nodes(on_ray, cluster, monkeypatch, tmp_path):
    (tmp_path / "lunar_config.py").write_text("GRAVITY = 9.8")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("lunar_config").GRAVITY = 1.6
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec(SCRIPT, vars(script))
    spec = gym.envs.registration.EnvSpec("Mine-v0", "__main__:Mine")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with on_ray.AsyncVectorEnv([lambda: gym.make("Mine-v0")] * 2, cpus_per_node=1) as envs:
        first, second = envs.call("probe")
        assert first == second
        assert first[:2] == (1.6, 2e6)
        assert type(envs.single_action_space) is script.Mood
        with pytest.raises(Exception, match=r"__main__\.UNUSED cannot be sent .* is over"):
            envs.call("look_up", "UNUSED")


def test_shared_memory_is_refused_by_name(on_ray, cluster):
    level = np.memmap("level.bin", int, "w+", shape=1)
    with pytest.raises(ValueError, match=r"env 0 .* 'memmap' object: it is shared memory"):
        on_ray.AsyncVectorEnv([lambda: Echo(level[0])])


def test_envs_that_keep_state_in_their_process_get_one_each(on_ray, cluster):
    def make(port):
        os.environ["SIM_PORT"] = str(port)
        return Echo()

    factories = [functools.partial(make, port) for port in range(4)]
    with on_ray.AsyncVectorEnv(factories, cpus_per_node=1) as envs:
        assert envs.apply(lambda _: os.environ["SIM_PORT"]) == ("0", "1", "2", "3")
