"""Whatever the script defined or imported resolves in a worker, and the script is not run again."""

import pytest

from tests.mirror.programs import on_both, run, write


@pytest.mark.usefixtures("either_way")
def test_every_name_of_the_script_resolves_at_any_time():
    write(
        far__maze="from kit import Base\nclass Maze(Base):\n    def probe(self): return 'far'",
        maze="raise SystemExit('This is another module of the same name.')",
        gone__walls="HEIGHT = 3",
        tools="def limit():\n    from __main__ import LIMIT\n    return LIMIT",
    )
    lines = on_both("""
        import dataclasses, importlib.util, multiprocessing, pickle, sys, types
        import gymnasium as gym, tools
        from kit import Base, Vector, restart
        print("the script runs", flush=True)

        spec = importlib.util.spec_from_file_location("maze", "far/maze.py")
        sys.modules["maze"] = maze = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(maze)
        sys.path.append("gone"); import walls; sys.path.pop()
        sys.modules["old_gym"] = gym
        sys.modules["made"] = made = types.ModuleType("made")
        exec("def answer(): return 42", vars(made))
        LIMIT = 7

        @dataclasses.dataclass
        class Level:
            size: int

        class Hidden:
            word = "found"

        def square(x):
            return x * x

        class Mine(Base):
            def probe(self):
                import made, old_gym, walls
                with open("levels.pickle", "rb") as file:
                    level = pickle.load(file)
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    squares = pool.map(square, [2, 3])
                return level, squares, tools.limit(), made.answer(), old_gym is gym, walls.HEIGHT

        class Computed(Base):
            def probe(self):
                return globals()["Hid" + "den"].word

        with open("levels.pickle", "wb") as file:
            pickle.dump(Level(5), file)
        gym.register("Mine-v0", entry_point="__main__:Mine")
        envs = Vector([lambda: gym.make("Mine-v0"), maze.Maze, Computed])
        print(envs.call("probe"), envs.call("probe")[0][0] == Level(5))
        LIMIT = 8
        restart(envs)
        print(envs.call("probe"))
        envs.close()
    """)
    found = "((Level(size=5), [4, 9], 7, 42, True, 3), 'far', 'found')"
    assert lines == ["the script runs", f"{found} True", found]


@pytest.mark.usefixtures("either_way")
def test_a_factory_and_a_class_see_the_same_globals_and_each_env_owns_what_it_is_given():
    write(
        shared="OPTIONS = {'rank': None}",
        reader="""
            from kit import Base
            from shared import OPTIONS
            class Reader(Base):
                def __init__(self): self.rank = OPTIONS["rank"]
        """,
    )
    lines = on_both("""
        import functools
        from kit import Base, Vector
        from reader import Reader
        from shared import OPTIONS
        LEVEL, CONFIG, BAG = 0, {"speed": 0}, []

        class Mine(Base):
            def __init__(self, bag=None):
                self.rank, self.bag = (LEVEL, CONFIG["speed"]), bag

            def fill(self):
                self.bag.append(1)
                return len(self.bag)

        def make(rank):
            global LEVEL
            LEVEL, CONFIG["speed"] = rank, 10 * rank
            return Mine([])

        def make_reader(rank):
            OPTIONS.update(rank=rank)
            return Reader()

        makers = [functools.partial(each, rank) for each in (make, make_reader) for rank in (1, 2)]
        envs = Vector(makers)
        print(envs.get_attr("rank"))
        envs.close()
        envs = Vector([lambda: Mine(BAG)] * 3)
        print(envs.call("fill"))
        envs.close()
    """)
    assert lines == ["((1, 10), (2, 20), 1, 2)", "(1, 1, 1)"]


def test_what_the_envs_do_not_use_is_never_pickled_and_what_cannot_be_sent_is_named():
    out, err = run("""
        import sqlite3, sys
        from kit import Base, Vector

        class Costly:
            def __reduce__(self):
                print("pickled")

        replay_buffer, database = Costly(), sqlite3.connect(":memory:")

        def train():
            return replay_buffer

        class Mine(Base):
            def look_up(self, name):
                return getattr(sys.modules["__main__"], name, "absent")

        with Vector([Mine]) as envs:
            print(envs.call("look_up", "typo"))
            try:
                envs.call("look_up", "database")
            except Exception as error:
                print(error)
        database.close()
    """)
    assert out.startswith("('absent',)\n__main__.database cannot be sent to the envs (it holds a")
    assert err == ""


@pytest.mark.usefixtures("either_way")
def test_decorated_functions_of_the_script_run():
    write(rules="import functools\n@functools.cache\ndef cost(): return 1")
    lines = on_both("""
        import functools, threading, typing, numpy as np, rules
        from kit import Base, Vector
        LOCK, Score = threading.Lock(), typing.NewType("Score", int)
        local = threading.local()
        local.bonus = 3

        @functools.lru_cache(maxsize=8)
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        class ByName:
            def __init__(self, function): functools.update_wrapper(self, function)
            def __call__(self): return self.__wrapped__() + 1
            def __reduce__(self): return self.__qualname__

        @ByName
        def six(): return 5

        @functools.singledispatch
        def kind(value): return "other"
        kind.register(int, lambda value: "int")

        @np.vectorize
        def double(x): return 2 * x

        class Mine(Base):
            def __init__(self, size): self.size = size

            @functools.cached_property
            def area(self): return self.size**2

            @functools.cache
            def probe(self):
                with LOCK:
                    found = self.area, six(), kind(1), int(double(2)), rules.cost()
                return *found, Score(local.bonus), fib.cache_parameters()["maxsize"]

        rules.cost = functools.cache(functools.wraps(rules.cost)(lambda: 2))
        envs = Vector([lambda: Mine(fib(10))] * 2)
        print(set(envs.call("probe")))
        envs.close()
    """)
    assert lines == ["{(3025, 6, 'int', 4, 2, 3, 8)}"]


@pytest.mark.usefixtures("either_way")
def test_a_global_generator_is_the_workers_own_by_whatever_name_it_is_reached():
    write(dice="from random import uniform\nfrom numpy.random import rand\nHELD = None")
    lines = on_both("""
        import os, random, numpy as np, dice
        from os import environ
        from random import random as builtin, uniform
        from numpy.random import rand
        from kit import Base, Vector
        dice.HELD = [random._inst]
        wrapped = np.random.Generator(np.random.get_bit_generator())

        class Mine(Base):
            def __init__(self, *held):
                self.draws = [uniform, dice.uniform, dice.HELD[0].uniform, wrapped.uniform]
                self.draws += [each.uniform for each in held]

            def probe(self):
                random.seed(1); np.random.seed(1)
                draws = [draw(0, 1) for draw in self.draws]
                return *draws, builtin(), rand(), dice.rand(), environ is os.environ

        held = random._inst, np.random.mtrand._rand
        envs = Vector([lambda: Mine(*held)])
        print(envs.call("probe"))
        envs.close()
    """)
    assert lines[0].startswith("((0.134364")
