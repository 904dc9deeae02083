"""Ordinary programs, which print the same on Gymnasium's forked workers and on ours.

Each defines `make(rank)`, and may define `after()`, which runs once the envs are built.
"""

import textwrap

import pytest

from tests.mirror.programs import run, write

HEAD = """
import argparse, collections, dataclasses, functools, itertools, os, random, sys
import gymnasium as gym, numpy as np, settings
from kit import Base, Default

class Env(Base):
    def __init__(self, *held):
        self.held = held

    def reset(self, *, seed=None, options=None):
        self.start(seed)
        return 0, {}

    def start(self, seed):
        pass

    def step(self, action):
        return 0, float(self.reward(int(action))), False, False, {}

def after():
    pass
"""
TAIL = """
envs = Default([functools.partial(make, rank) for rank in range(2)], cores=1)
after()
envs.reset(seed=5)
print([envs.step((np.arange(2) + step) % 3)[1].tolist() for step in range(5)])
envs.close()
"""
SETTINGS = """
import collections
SCALE, TABLE, visits, current = 1, [1, 2, 3], collections.Counter(), None

def configure(value):
    global current
    current = value
"""

PROGRAMS = {
    "a dict that all factories capture holds each env's running state": """
        state = {"total": 0}
        class Mine(Env):
            def reward(self, action):
                self.held[0]["total"] += action
                return self.held[0]["total"]
        def make(rank): return Mine(state)
    """,
    "a factory writes its rank into the shared arguments": """
        args = argparse.Namespace(rank=None)
        class Mine(Env):
            def reward(self, action): return self.held[0].rank
        def make(rank):
            args.rank = rank
            return Mine(args)
    """,
    "the env reads the global arguments, into which a factory wrote its rank": """
        args = argparse.Namespace(rank=None)
        class Mine(Env):
            def reward(self, action): return args.rank
        def make(rank):
            args.rank = rank
            return Mine()
    """,
    "a factory configures the env's module": """
        class Mine(Env):
            def reward(self, action): return settings.current
        def make(rank):
            settings.configure(rank)
            return Mine()
    """,
    "a wrapper counts visits in a module": """
        class Bonus(gym.Wrapper):
            def step(self, action):
                settings.visits[int(action)] += 1
                obs, _, *rest = self.env.step(action)
                return obs, 1 / settings.visits[int(action)], *rest
        def make(rank): return Bonus(Base())
    """,
    "a step counts in a global": """
        steps = 0
        class Mine(Env):
            def reward(self, action):
                global steps
                steps += 1
                return steps
        def make(rank): return Mine()
    """,
    "a default argument is a list": """
        class Mine(Env):
            def reward(self, action, seen=[]):
                seen.append(action)
                return sum(seen)
        def make(rank): return Mine()
    """,
    "levels come from a global iterator": """
        LEVELS = itertools.cycle([3, 1, 4, 1, 5])
        class Mine(Env):
            def start(self, seed): self.level = next(LEVELS)
            def reward(self, action): return self.level
        def make(rank): return Mine()
    """,
    "a reset shuffles a global deck": """
        DECK = list(range(20))
        class Mine(Env):
            def start(self, seed): random.Random(seed).shuffle(DECK)
            def reward(self, action): return DECK[action]
        def make(rank): return Mine()
    """,
    "a step writes into a class's array": """
        class Mine(Env):
            board = np.zeros(3)
            def reward(self, action):
                self.board[action] += 1
                return self.board @ [1, 10, 100]
        def make(rank): return Mine()
    """,
    "an env changes an alias of a global table": """
        class Mine(Env):
            def start(self, seed): self.table = settings.TABLE
            def reward(self, action):
                self.table[action] += 1
                return sum(self.table)
        def make(rank): return Mine()
    """,
    "the simulator is a singleton": """
        class Simulator:
            time = 0
            def advance(self, by):
                self.time += by
                return self.time
        @functools.cache
        def simulator(): return Simulator()
        class Mine(Env):
            def reward(self, action): return simulator().advance(action)
        def make(rank): return Mine()
    """,
    "a global object changes itself": """
        @dataclasses.dataclass
        class Meter:
            total: int = 0
            def add(self, value):
                self.total += value
                return self.total
        METER = Meter()
        class Mine(Env):
            def reward(self, action): return METER.add(action)
        def make(rank): return Mine()
    """,
    "a decorator keeps a count in its closure": """
        def counted(function):
            calls = 0
            def wrapper(*args):
                nonlocal calls
                calls += 1
                return function(*args) + calls
            return wrapper
        class Mine(Env):
            @counted
            def reward(self, action): return action
        def make(rank): return Mine()
    """,
    "a function keeps state in an attribute of its own": """
        def clock():
            clock.now += 1
            return clock.now
        clock.now = 0
        class Mine(Env):
            def reward(self, action): return clock()
        def make(rank): return Mine()
    """,
    "each env works in a folder of its own": """
        HOME = os.getcwd()
        class Mine(Env):
            def reward(self, action): return int(os.getcwd()[-1])
        def make(rank):
            os.makedirs(f"{HOME}/run{rank}", exist_ok=True)
            os.chdir(f"{HOME}/run{rank}")
            return Mine()
    """,
    "factories seed the global generators, as old scripts do": """
        class Mine(Env):
            def reward(self, action): return np.random.rand() + random.random()
        def make(rank):
            np.random.seed(rank); random.seed(rank)
            return Mine()
    """,
    "a seeded generator is captured": """
        rng = np.random.RandomState(1)
        class Mine(Env):
            def reward(self, action): return self.held[0].rand()
        def make(rank): return Mine(rng)
    """,
    "a reward function closes over a running mean": """
        def normaliser():
            seen = collections.deque(maxlen=3)
            return lambda reward: seen.append(reward) or sum(seen)
        shape = normaliser()
        class Mine(Env):
            def reward(self, action): return action
        def make(rank): return gym.wrappers.TransformReward(Mine(), shape)
    """,
    "the script changes its data and its settings after the envs are built": """
        prices = np.arange(3.0)
        class Mine(Env):
            def reward(self, action): return prices[action] * settings.SCALE + settings.TABLE[0]
        def make(rank): return Mine()
        def after():
            prices[:] = -1
            settings.SCALE = settings.TABLE[0] = 100
    """,
    "the script patches a method of a registered env, and registers another": """
        from gymnasium.envs.toy_text import FrozenLakeEnv
        step = FrozenLakeEnv.step
        FrozenLakeEnv.step = lambda self, action: (step(self, action)[0], 7.0, False, False, {})
        gym.register("Lake-v0", FrozenLakeEnv, kwargs={"is_slippery": False})
        def make(rank): return gym.make("Lake-v0")
    """,
    "a factory changes an attribute of the env's class": """
        class Mine(Env):
            speed = 0
            def reward(self, action): return self.speed
        def make(rank):
            setattr(Mine, "speed", rank)
            return Mine()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_prints_what_it_does_on_gymnasium(name, monkeypatch):
    write(settings=SETTINGS)
    code = HEAD + textwrap.dedent(PROGRAMS[name]) + TAIL
    expected = run(code, "gymnasium")
    assert run(code) == expected
    monkeypatch.setenv("KIT_CONTEXT", "spawn")
    assert run(code) == expected
