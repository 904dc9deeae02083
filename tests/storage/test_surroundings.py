"""What an env shares with its script, its module and its neighbours, and what it was built with."""

import dataclasses
import itertools
import multiprocessing.heap
import os
import pathlib
import random
import threading
import types
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.resuming import assert_resumes, play, started, vector

STARTS = {
    "none": {"num_workers": 0},
    "fork": {"num_workers": 1, "context": "fork"},
    "spawn": {"num_workers": 1, "context": "spawn"},
}
starts = pytest.mark.parametrize("options", STARTS.values(), ids=STARTS)


class Reading(gym.Env):
    """Observes what its `read` returns."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4), {}

    def step(self, action):
        return np.resize(np.array(self.read(), float), 4), 0.0, False, False, {}


def observed(envs):
    return envs.step([0] * envs.num_envs)[0].tolist()


class Student(Reading):
    def __init__(self, levels, gate, data, out):
        self.raw, self.gate, self.data = levels, gate, data
        self.levels = np.frombuffer(levels)
        self.out, self.files = out, {"log": pathlib.Path(out, "log")}

    def reset(self, *, seed=None, options=None):
        self.last, self.window = self.levels[1:], self.data[5:9]
        self.episode_file = os.path.join(self.out, "episode")
        return super().reset(seed=seed)

    def read(self):
        return self.raw[0], self.last[0], self.gate.value, self.window[0]


@pytest.fixture
def own_heap():
    """multiprocessing keeps the file behind its arrays open for as long as their heap lives."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing.heap.BufferWrapper, "_heap", multiprocessing.heap.Heap())
        yield


@starts
def test_shared_memory_large_data_and_the_new_runs_folder_stay(options, own_heap):
    data = np.arange(2.0**21)  # 16 MB.

    def build(out):
        levels = multiprocessing.RawArray("d", 2)
        gate = multiprocessing.get_context("spawn").Value("d")
        fns = [partial(Student, levels, gate, data, out)] * 8
        return vecenv.AsyncVectorEnv(fns, **options), levels, gate

    envs, *_ = build("old")
    with started(envs):
        state = envs.state_dict()
    envs, levels, gate = build("new")
    with envs:
        process = psutil.Process(envs.workers[0].pid if envs.workers else None)
        before = process.memory_info().rss - process.memory_info().shared
        envs.load_state_dict(state)
        assert process.memory_info().rss - process.memory_info().shared < before + 3 * data.nbytes
        levels[:], gate.value = [1, 2], 3
        assert observed(envs) == [[1, 2, 3, 5]] * 8
        assert envs.apply(lambda env: np.shares_memory(env.data, env.window)) == (True,) * 8
        paths = envs.apply(lambda env: (env.out, env.files["log"], env.episode_file), env_id=7)
        assert paths == (("new", pathlib.Path("new", "log"), os.path.join("new", "episode")),)


@pytest.mark.parametrize(("old", "new"), [("a", "b"), ("a", None), (None, "b")])
def test_a_folder_may_be_changed_dropped_or_added(old, new, tmp_path):
    class Logging(Reading):
        def __init__(self, log_dir):
            self.log_dir = log_dir and tmp_path / log_dir

    with vector(partial(Logging, old)) as envs, vector(partial(Logging, new)) as resumed:
        resumed.load_state_dict(envs.state_dict())
        assert [each and str(each) for each in resumed.get_attr("log_dir")] == [
            new and str(tmp_path / new)
        ] * 2


def test_with_no_workers_the_script_still_shares_what_the_factory_captured():
    class Holding(Reading):
        def __init__(self, config, level):
            self.config, self.level = config, level

        def read(self):
            self.config["steps"] += 1
            return self.config["steps"], self.config["bonus"][0], self.level[0], 0

    def build():
        config, level = {"steps": 0, "bonus": [0]}, np.zeros(2)
        return started(vector(lambda: Holding(config, level))), config, level

    (envs, *_), (resumed, config, level) = build(), build()
    with envs, resumed:
        observed(envs)
        resumed.load_state_dict(envs.state_dict())
        config["bonus"][0], level[0] = 5, 6
        assert observed(resumed) == [[3, 5, 6, 0], [4, 5, 6, 0]]


def test_a_copy_of_a_shared_template_stays_a_copy():
    template = np.zeros(1000)

    class Painter(Reading):
        def __init__(self):
            self.board = template

        def reset(self, *, seed=None, options=None):
            self.board = template.copy()
            return super().reset(seed=seed)

        def read(self):
            self.board += 1
            return self.board[0]

    assert_resumes(Painter, 1, 3)
    with started(vector(Painter)) as envs, vector(Painter) as resumed:
        resumed.load_state_dict(envs.state_dict())
        assert observed(resumed) == [[1] * 4] * 2 and not template.any()


RNG = np.random.default_rng()
COUNTER, STEPS = itertools.count(), 0


def draw():
    return RNG.random()


class Drawing(Reading):
    history = []  # noqa: RUF012
    total = 0

    def read(self):
        global STEPS
        STEPS += 1
        self.history.append(draw())
        type(self).total += 1
        return sum(self.history), STEPS, self.total, next(COUNTER)


class Frozen(Reading):
    def __init__(self):
        from scipy import stats

        self.noise, self.own = stats.norm(0, 2), stats.uniform(0, 1)

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.own.random_state = self.np_random
        return result

    def read(self):
        return self.noise.rvs(), self.own.rvs(), self.np_random.random(), random.random()


@starts
@pytest.mark.filterwarnings("ignore:.*itertools:DeprecationWarning")
def test_module_and_class_state_and_a_frozen_distribution_resume(options):
    pytest.importorskip("scipy")
    with started(vecenv.AsyncVectorEnv([Drawing, Drawing, Frozen], **options)) as envs:
        play(envs, 3)
        state, expected = envs.state_dict(), play(envs, 4)
    with vecenv.AsyncVectorEnv([Drawing, Drawing, Frozen], **options) as envs:
        envs.load_state_dict(state)
        assert_same(play(envs, 4), expected)


@pytest.mark.filterwarnings("ignore:.*itertools:DeprecationWarning")
def test_state_of_the_process_is_refused_where_other_envs_would_share_it():
    with started(vector(Drawing, 2, 2)) as envs, vector(Drawing, 2, 1) as together:
        with pytest.raises(vecenv.VecEnvError, match=r"keeps state in .*as many workers"):
            together.load_state_dict(envs.state_dict())
        with pytest.raises(vecenv.VecEnvError, match="Give each env a worker"):
            together.set_state(envs.get_state(0))
        observed(envs)
        envs.set_state(envs.get_state(0))
        first, second = observed(envs)
        assert first == second


def test_enclosed_state_and_a_change_that_no_code_shows_resume():
    rng, deck = np.random.default_rng(), list(range(52))

    class Dealer(Reading):
        def read(self):
            rng.shuffle(deck)
            return deck[:4]

    with started(vector(Dealer, 1, 1)) as envs:
        observed(envs)
        state, expected = envs.state_dict(), observed(envs)
    with vector(Dealer, 1, 1) as envs:
        envs.load_state_dict(state)
        assert observed(envs) == expected


def test_a_default_argument_and_a_class_attribute_that_apply_set_resume():
    class Remembering(Reading):
        scale = 1

        def read(self, seen=[]):  # noqa: B006
            seen.append(0)
            return len(seen), self.scale

    def prepare(envs):
        envs.apply(lambda env: setattr(type(env), "scale", 3))

    assert_resumes(Remembering, 2, 3, (1, 1), prepare, count=1)


SERVER = None


def test_a_global_that_cannot_be_saved_is_named():
    class Client(Reading):
        def read(self):
            global SERVER
            SERVER = SERVER or threading.Lock()
            return 0

    with started(vector(Client, 1, 1)) as envs:
        observed(envs)
        with pytest.raises(vecenv.VecEnvError, match=r"Client uses .*SERVER"):
            envs.state_dict()


@dataclasses.dataclass
class Config:
    wind: float = 0.0
    run_name: str = "first"


class Ground:
    def __init__(self, size):
        self._size = size


class Planet(Reading):
    def __init__(self, gravity=9.8, size=(1, 2), config=None, spread=1.0):
        self.g = float(gravity)
        self.config = config or Config()
        self.ground = Ground(size)
        self.start = np.random.default_rng().uniform(0, spread)

    def read(self):
        return self.g, self.config.wind, self.start, 0


@starts
def test_another_argument_is_refused_by_name(options):
    others = [{"gravity": 1.6}, {"size": (1, 3)}, {"config": Config(wind=2.0)}]
    with started(vecenv.AsyncVectorEnv([partial(Planet, **k) for k in others], **options)) as envs:
        state = envs.state_dict()
    with started(vector(Planet, 3)) as envs:
        expected = r"(?s)gravity=9.8\) where the saved one had 1.6.*size.*config.wind=0.0"
        with pytest.raises(vecenv.VecEnvError, match=expected):
            envs.load_state_dict(state)
        assert envs.get_attr("g") == (9.8,) * 3


def test_what_is_drawn_set_or_unused_is_no_other_argument():
    with started(vector(Planet)) as envs, vector(partial(Planet, config=Config(0.0, "2"))) as new:
        envs.set_attr("g", 1.6)
        new.load_state_dict(envs.state_dict())
        assert observed(new) == observed(envs)


def test_a_view_of_objects_is_refused():
    def make():
        env = Reading()
        env.things = np.array([types.SimpleNamespace(), None, 1])
        env.some = env.things[1:]
        return env

    with vector(make) as envs, pytest.raises(vecenv.VecEnvError, match="array of objects"):
        envs.state_dict()
