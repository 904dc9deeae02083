"""Workers start from any kind of parent, and say so when the system has too little for them."""

import resource
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.faults import Probe
from tests.support.fronts import finish, output_of, probes, script, start
from tests.support.namespaces import own_dev_shm

UNGUARDED = """
import gymnasium as gym, numpy as np, vecenv
print("the script runs")

class Mood(Exception):
    pass

class Doubler(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(100)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if action == 13:
            raise Mood("unlucky")
        return 2 * action, 0.0, False, False, {}

gym.register("Doubler-v0", Doubler)
envs = vecenv.AsyncVectorEnv([Doubler, lambda: gym.make("Doubler-v0")], num_workers=1)
pool = vecenv.Pool([lambda: gym.make("Doubler-v0")], context="forkserver")
envs.reset(); pool.async_reset(); pool.recv()
print(envs.step([1, 2])[0], pool.step([3], [0])[0])
try:
    envs.step([0, 13])
except Mood:
    print("caught")

"""
# A notebook's cells run in a `__main__` that has no file, with `sys.argv` naming the kernel.
NOTEBOOK = f"""
import sys, types
sys.modules["__main__"] = cell = types.ModuleType("__main__")
sys.argv = ["/no/such/ipykernel_launcher.py", "-f", "kernel.json"]
exec(compile({UNGUARDED!r}, "<cell 1>", "exec"), vars(cell))
"""


@pytest.mark.parametrize("way", ["file", "-c", "stdin", "notebook"])
def test_a_script_with_no_main_guard_and_no_close_runs_once_and_exits_silently(way):
    arguments = {
        "file": [script(UNGUARDED)],
        "-c": ["-c", UNGUARDED],
        "stdin": ["-"],
        "notebook": ["-c", NOTEBOOK],
    }
    result = finish(start("-W", "error", *arguments[way]), UNGUARDED)
    assert result == (0, "the script runs\n[2 4] [6]\ncaught\n", "")


def test_fresh_workers_import_what_their_envs_need_and_not_what_the_parent_did():
    Path("huge.py").write_text(
        "import gymnasium as gym\n"
        "print('importing huge', flush=True)\n"
        "class Giant(gym.Env): pass\n"
        "gym.register('Giant-v0', Giant)\n"
    )
    code = """
        import huge, vecenv
        with vecenv.make_vec("CartPole-v1", 2, num_workers=1, context="spawn") as envs:
            print(envs.reset()[0].shape)
    """
    assert output_of(script(code)) == "importing huge\n(2, 4)\n"


def test_a_worker_can_host_a_vector_env_of_its_own_and_both_go_when_it_is_killed():
    class Nest(Probe):
        def hatch(self):
            self.inner = vecenv.AsyncVectorEnv([Probe], context="fork")
            return self.inner.reset(seed=0)[0][0, 0]

    with vecenv.AsyncVectorEnv([Nest], context="fork") as envs:
        assert envs.call("hatch") == (Probe().reset(seed=0)[0][0],)
        with pytest.raises(vecenv.WorkerCrashed):
            envs.call("suffer", "kill")


def test_a_factory_that_cannot_be_pickled_is_forked_and_can_be_restarted(front):
    names = (name for name in range(9))
    with front([lambda: Probe(next(names))] * 2, context=None, on_failure="restart") as envs:
        envs.reset(seed=0)
        assert envs.step([100, 0])[3].tolist() == [True, False]


def patched_in_the_parent():
    return Probe(gym.patched)


def test_a_name_that_the_parent_added_to_gymnasium_reaches_the_envs(monkeypatch):
    monkeypatch.setattr(gym, "patched", 5, raising=False)
    with vecenv.AsyncVectorEnv([patched_in_the_parent], context="spawn") as envs:
        assert envs.get_attr("name") == (5,)


def test_a_small_dev_shm_is_an_error_at_construction():
    code = """
        import os, gymnasium as gym, numpy as np, vecenv

        class Camera(gym.Env):
            observation_space = gym.spaces.Box(0, 255, (1000, 1000), np.uint8)
            action_space = gym.spaces.Discrete(2)

            def reset(self, *, seed=None, options=None):
                return np.full((1000, 1000), 7, np.uint8), {"map": np.ones(20_000)}

        for front in (vecenv.AsyncVectorEnv, vecenv.Pool):
            try:
                front([Camera] * 9, context="fork")
            except vecenv.VecEnvError as error:
                print(str(error).splitlines()[0], os.listdir("/dev/shm"))
        with vecenv.AsyncVectorEnv([Camera] * 7, context="fork") as envs:
            with open("/dev/shm/hog", "wb", 0) as hog:
                print("filled", hog.write(bytes(8 << 20)) < 8 << 20)
            observations, info = envs.reset()
            print(observations.mean(), info["map"].sum())
    """
    out = output_of(script(code), prefix=own_dev_shm("size=8m")).splitlines()
    for line in out[:2]:
        assert line.startswith("These envs need 9,0")
        assert "--shm-size" in line
        assert line.endswith("[]")
    assert out[2:] == ["filled True", "7.0 140000.0"]


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_512_envs_run_with_1024_descriptors(front, few_descriptors):
    with front(probes(512), record_dir="crashes") as envs:
        envs.reset(seed=0)
        assert envs.step(np.zeros(512, int))[0][:, 1].tolist() == list(range(512))


def test_more_workers_than_descriptors_allow_are_refused(front, few_descriptors):
    with pytest.raises(vecenv.VecEnvError, match=r"512 workers need .*ulimit -n"):
        front(probes(512), num_workers=512)
