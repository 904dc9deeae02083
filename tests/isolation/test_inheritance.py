"""What envs inherit from the script: its seeds, its C libraries, its handlers and its data."""

import ast

import pytest

from tests.mirror.programs import on_both, run, write


@pytest.mark.usefixtures("either_way")
def test_a_seed_governs_a_global_generator_by_whatever_name():
    write(dice="from numpy.random import rand\nfrom random import gauss as noise")
    on_both("""
        import functools, random, numpy as np, dice
        from random import uniform
        from kit import Base, Default

        class Mine(Base):
            pick = functools.partial(random.randint, 0, 999)

            def reset(self, *, seed=None, options=None):
                random.seed(seed); np.random.seed(seed)
                return 0, {}

            def step(self, action):
                return self.pick(), uniform(0, 1) + dice.rand() + dice.noise(0, 1), False, False, {}

        envs = Default([Mine] * 4)
        envs.reset(seed=3)
        print([[part.tolist() for part in envs.step([0] * 4)[:2]] for _ in range(6)])
        envs.close()
    """)


def test_a_setting_inside_a_c_library_reaches_the_envs_and_their_replacements():
    lines = on_both("""
        import ctypes
        from kit import Base, Vector, restart

        def setting():
            return ctypes.c_int.in_dll(ctypes.CDLL(None), "optind")

        class Mine(Base):
            def read(self):
                return setting().value

        setting().value = 42
        envs = Vector([Mine] * 2)
        setting().value = 7
        restart(envs)
        print(envs.call("read"))
        envs.close()
    """)
    assert lines == ["(42, 42)"]


@pytest.mark.usefixtures("either_way")
def test_the_scripts_seeds_fix_what_constructors_draw_for_any_number_of_workers():
    code = """
        import random, sys, numpy as np
        from kit import Base, Vector

        class Maze(Base):
            def __init__(self):
                self.map = np.random.randint(9, size=5).tolist(), random.random()

        np.random.seed(0); random.seed(0)
        with Vector([Maze] * 4, num_workers=int(sys.argv[1])) as envs:
            print(envs.get_attr("map"))
    """
    assert run(code, "vecenv", "1") == run(code, "vecenv", "3")


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("workers", ["num_workers=2", "num_workers=None"])
def test_envs_never_draw_alike_from_a_generator_that_nobody_seeded(workers):
    env = """
        import numpy as np
        from kit import Base
        RNG = np.random.default_rng()

        class Noisy(Base):
            def draw(self):
                return RNG.random()
    """
    write(early=env, late=env)
    out, _ = run(f"""
        import early
        from kit import Default

        def imports_late():
            import late
            return late.Noisy()

        with Default([early.Noisy] * 4 + [imports_late] * 4, {workers}) as envs:
            print(envs.call("draw") + envs.call("draw"))
    """)
    assert len(set(ast.literal_eval(out))) == 16


@pytest.mark.usefixtures("either_way")
def test_a_seeded_generator_of_a_module_gives_each_env_the_same_stream():
    write(world="import numpy as np\nRNG = np.random.default_rng(5)")
    on_both("""
        import world
        from kit import Base, Default

        class Mine(Base):
            def step(self, action):
                return 0, world.RNG.random(), False, False, {}

        envs = Default([Mine] * 4)
        envs.reset()
        print([envs.step([0] * 4)[1].tolist() for _ in range(3)])
        envs.close()
    """)


@pytest.mark.usefixtures("either_way")
def test_an_envs_alarm_runs_the_scripts_handler_and_the_jobs_signal_does_not():
    out, err = run("""
        import os, signal, threading
        from kit import Base, Default

        class TooSlow(Exception):
            pass

        def give_up(*_):
            raise TooSlow

        class Solver(Base):
            def step(self, action):
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                try:
                    threading.Event().wait()
                except TooSlow:
                    return 1, 0.0, False, False, {}

        signal.signal(signal.SIGALRM, give_up)
        with Default([Solver] * 4) as envs:
            envs.reset()
            print(envs.step([0] * 4)[0])
            for worker in envs.workers:
                os.kill(worker.pid, signal.SIGALRM)
            print(envs.step([0] * 4)[0])
    """)
    assert (out, err) == ("[1 1 1 1]\n" * 2, "")


@pytest.mark.usefixtures("either_way")
def test_a_list_of_small_arrays_is_held_once_and_each_envs_writes_stay_its_own():
    out, _ = run("""
        import numpy as np, psutil
        from kit import Base, Default

        class Mine(Base):
            def __init__(self, rows, rank):
                self.rows = rows
                rows[-1][0] += rank

            def probe(self):
                return int(sum(row[0] + row[-1] for row in self.rows[1::100] + self.rows[-1:]))

        used = []
        for count in (1, 25_000):
            rows = [np.full(250, float(row)) for row in range(count)]
            with Default([lambda rank=rank: Mine(rows, rank) for rank in range(16)]) as envs:
                total = Mine(rows, 0).probe()
                assert envs.call("probe") == tuple(range(total, total + 16))
                job = [psutil.Process(), *psutil.Process().children(recursive=True)]
                used.append(sum(process.memory_full_info().pss for process in job) / 1e6)
        print(used[1] - used[0] - 50)
    """)
    # One copy is 50 MB, and 16 are 800. Each process adds 10 MB, and a header for each array.
    assert float(out) < 300
