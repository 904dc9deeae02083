"""What a copy of an env's state keeps, where an ordinary pickle would not."""

import enum
import random
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Echo
from tests.support.fronts import output_of, script
from tests.support.resuming import assert_resumes, play, started, vector


def stacked(name):
    env = wrappers.RecordEpisodeStatistics(gym.make(name, max_episode_steps=9))
    if isinstance(env.action_space, gym.spaces.Box):
        env = wrappers.ClipAction(env)
    env = wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -5, 5))
    return wrappers.FrameStackObservation(wrappers.NormalizeObservation(env), 3)


@settings(max_examples=5)
@given(
    st.sampled_from(["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"]),
    st.sampled_from(vecenv.AutoresetMode),
    st.integers(1, 20),
    st.booleans(),
)
def test_classic_control_resumes_under_its_wrappers_at_any_step(name, mode, steps, fast):
    assert_resumes(partial(stacked, name), steps, 12, count=6, autoreset_mode=mode, fast=fast)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "minigrid:MiniGrid-DoorKey-5x5-v0"])
@pytest.mark.filterwarnings("ignore:pkg_resources", "ignore::DeprecationWarning")
def test_an_env_that_has_been_drawn_resumes(name):
    def make():
        env = gym.make(name, render_mode="rgb_array", max_episode_steps=12)
        return wrappers.FilterObservation(env, ["image"]) if "Grid" in name else env

    assert_resumes(make, 9, 20, prepare=lambda envs: envs.render(), count=1)


class Mood(enum.Enum):
    CALM, WILD = 1, 2


class Side:
    pass


LEFT, RIGHT, NOBODY = Side(), Side(), object()


class Inner(gym.Env, gym.utils.EzPickle):
    def __init__(self):
        gym.utils.EzPickle.__init__(self)
        self.count = 0


class Tangled(gym.Env):
    """Views, constants, a closure with state, an `EzPickle` inside, a log and global draws."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (9,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, draws=False):
        self.board = np.zeros((40, 40))
        self.corner, self.inner, self.draws = self.board[::-1, 3:5].T, Inner(), draws
        self.mood, self.side, self.holder = Mood.CALM, LEFT, NOBODY
        self.log = open("log.txt", "a")  # noqa: SIM115
        total = 0

        def add(number):
            nonlocal total
            total += number + self.inner.count
            return total

        self.add = add

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(9), {}

    def step(self, action):
        self.log.write("step\n")
        self.corner += self.np_random.random()
        self.inner.count += 1
        self.side = RIGHT if self.side is LEFT else LEFT
        drawn = [random.random(), np.random.rand()] if self.draws else [0, 0]
        marks = [self.side is LEFT, self.mood is Mood.CALM, self.holder is NOBODY]
        values = [self.board.sum(), self.add(action), self.action_space.n, *marks, *drawn, 0]
        return np.array(values, float), 0.0, False, False, {}

    def close(self):
        self.log.close()


def test_views_constants_closures_and_logs_survive():
    assert_resumes(Tangled, 4, 5)


@pytest.mark.parametrize("workers", [(3, 1), pytest.param((1, 3), marks=pytest.mark.slow)])
def test_the_global_generators_resume_on_any_number_of_workers(workers):
    assert_resumes(partial(Tangled, True), 5, 8, workers, count=3)


def test_shared_memory_stays_live():
    class Reader(Echo):
        def __init__(self):
            super().__init__()
            self.level = np.memmap("level", np.int64, "r")

    level = np.memmap("level", np.int64, "w+", shape=1)
    with started(vector(Reader)) as envs:
        envs.load_state_dict(envs.state_dict())
        level[0] = 7
        assert envs.apply(lambda env: int(env.level[0])) == (7, 7)


def test_an_envs_own_methods_are_used():
    class Guarded(Echo):
        def __init__(self):
            super().__init__(length=4)
            self.lock = threading.Lock()

        def state_dict(self):
            return {"place": (self.episode, self.steps)}

        def load_state_dict(self, state):
            self.episode, self.steps = state["place"]

    def make():
        return wrappers.TimeLimit(Guarded(), 3)

    assert_resumes(make, 6, 9, prepare=lambda envs: envs.set_attr("index", 5))


def test_slots_are_saved_and_a_compiled_base_class_is_refused():
    class Slotted(Echo):
        __slots__ = ("hidden",)

    class Compiled(Echo, list):
        pass

    with vector(Slotted) as envs, vector(Slotted) as others:
        envs.apply(lambda env: setattr(env, "hidden", 5))
        others.load_state_dict(envs.state_dict())
        assert others.get_attr("hidden") == (5, 5)
    with vector(Compiled) as envs, pytest.raises(vecenv.VecEnvError, match=r"env 0 .*compiled"):
        envs.state_dict()


def test_what_envs_have_in_common_is_held_once():
    def make():
        env = Echo()
        env.table = np.random.default_rng(0).random(1 << 16)
        return env

    with started(vector(make, 8, 2)) as envs:
        state = envs.state_dict()
        assert len(state["data"]) < 1.1 * 8 * (1 << 16)
        expected = play(envs, 2)
        envs.load_state_dict(state)
        envs.apply(lambda env: env.table.fill(0), env_id=0)
        assert envs.apply(lambda env: env.table.any(), env_id=[0, 1]) == (False, True)
        assert_same(play(envs, 2), expected)


def test_a_scripts_own_classes_resume_in_a_new_process():
    path = script(
        """
        import enum, pickle, sys
        import gymnasium as gym, numpy as np, vecenv

        class Phase(enum.Enum):
            UP, DOWN = 1, -1

        class Walker:
            place = 0

        class Mine(gym.Env):
            observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)

            def reset(self, *, seed=None, options=None):
                super().reset(seed=seed)
                self.phase, self.walker = Phase.UP, Walker()
                return np.zeros(1), {}

            def step(self, action):
                assert isinstance(self.walker, Walker)
                self.walker.place += self.np_random.random() * self.phase.value
                self.phase = Phase.DOWN if self.phase is Phase.UP else Phase.UP
                return np.array([self.walker.place]), 1.0, False, False, {}

        make = lambda: gym.wrappers.TransformReward(Mine(), lambda reward: np.sqrt(2 * reward))
        with vecenv.AsyncVectorEnv([make] * 2, num_workers=int(sys.argv[1])) as envs:
            if sys.argv[2] == "save":
                envs.reset(seed=0), envs.step([0, 0]), envs.step([0, 0])
                with open("state", "wb") as file:
                    pickle.dump(envs.state_dict(), file)
            else:
                with open("state", "rb") as file:
                    envs.load_state_dict(pickle.load(file))
            print([[part.tolist() for part in envs.step([0, 0])[:2]] for _ in range(3)])
        """
    )
    assert output_of(path, "0", "save") == output_of(path, "1", "load")
