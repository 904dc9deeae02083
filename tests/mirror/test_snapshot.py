"""Envs see the script as it was when they were built, whenever they first look."""

import sqlite3

import pytest

from tests.mirror.programs import on_both, write


@pytest.mark.usefixtures("either_way")
def test_later_changes_reach_no_env_that_looks_late_or_is_restarted():
    write(
        market="prices = volumes = fee = None\ndef rule(): return 'old'",
        broker="import market\ndef volume(): return float(market.volumes[-1])",
        unseen="def total():\n    import market\n    return float(market.prices.sum())",
    )
    lines = on_both("""
        import importlib, sys, numpy as np, broker, market
        from kit import Base, Vector, restart
        LEVELS = [1]

        class Mine(Base):
            def probe(self, fee, levels):
                import broker, unseen
                market = importlib.import_module("market")
                computed = getattr(market, fee), getattr(sys.modules["__main__"], levels)
                return unseen.total(), broker.volume(), *computed, market.rule()

        market.prices, market.volumes, market.fee = np.ones(2_000_000), np.ones(2_000_000), [1]
        envs = Vector([Mine])
        market.prices = np.zeros(5)
        market.volumes[:] = market.fee[0] = LEVELS[0] = 2
        with open("market.py") as file:
            source = file.read()
        with open("market.py", "w") as file:
            file.write(source.replace("old", "edited"))
        for _ in range(2):
            print(envs.call("probe", "fee", "LEVELS"))
            restart(envs)
        envs.close()
        with open("market.py", "w") as file:
            file.write(source)
    """)
    assert lines == ["((2000000.0, 1.0, [1], [1], 'old'),)"] * 2


@pytest.mark.needs("dm_control")
@pytest.mark.usefixtures("either_way")
def test_a_constant_that_the_script_sets_in_dm_control_reaches_the_task(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    lines = on_both("""
        from dm_control import suite
        from kit import Base, Vector

        class Mine(Base):
            def __init__(self):
                self.speed = suite.load("walker", "run").task._move_speed
                self.step_time = suite.load("hopper", "hop").control_timestep()

        def main():
            from dm_control.suite import hopper
            suite.walker._RUN_SPEED, hopper._CONTROL_TIMESTEP = 3, 0.01
            envs = Vector([Mine])
            print(envs.get_attr("speed"), envs.get_attr("step_time"))
            envs.close()

        main()
    """)
    assert lines == ["(3,) (0.01,)"]


@pytest.mark.usefixtures("either_way")
def test_sqlite_connections_in_globals_can_be_used():
    for name in ("default", "chosen"):
        database = sqlite3.connect(f"{name}.db")
        database.executescript(f"create table levels(name); insert into levels values ('{name}')")
        database.close()
    write(
        levels="""
            import sqlite3
            from kit import Base
            AT_IMPORT, REPLACED, SET_UP = *(sqlite3.connect("default.db") for _ in "ab"), None
            AT_IMPORT.create_function("shout", 1, str.upper)

            def set_up(path):
                global SET_UP
                SET_UP = sqlite3.connect(path)

            class Levels(Base):
                def probe(self):
                    rest = [db.execute("select * from levels") for db in (REPLACED, SET_UP)]
                    first = AT_IMPORT.execute("select shout(name) from levels")
                    return [rows.fetchone()[0] for rows in (first, *rest)]
        """
    )
    lines = on_both("""
        import sqlite3, levels
        from kit import Base, Vector
        levels.set_up("chosen.db")
        levels.REPLACED = sqlite3.connect("chosen.db")
        DB = sqlite3.connect(":memory:")
        DB.row_factory = sqlite3.Row
        DB.executescript("create table t(size); insert into t values (7)")

        class Mine(Base):
            def probe(self): return DB.execute("select * from t").fetchone()["size"]

        envs = Vector([levels.Levels, Mine])
        print(envs.call("probe"))
        envs.close()
    """)
    assert lines == ["(['DEFAULT', 'chosen', 'chosen'], 7)"]


@pytest.mark.usefixtures("either_way")
def test_the_script_and_the_envs_number_a_set_of_strings_alike(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    write(words="NOUNS = set('abcdefghijkl')\nIDS = {word: n for n, word in enumerate(NOUNS)}")
    lines = on_both("""
        import copy, words
        from kit import Base, Vector
        VERBS = frozenset("mnopqrstuvwx")

        class Mine(Base):
            def __init__(self, colours): self.colours = copy.deepcopy(colours)

            def probe(self):
                return list(words.NOUNS), words.IDS, [*VERBS], "m" in VERBS, VERBS

            def change(self):
                self.colours.add("+"); self.colours.remove("A")
                return "".join(sorted(self.colours))

        colours = set("ABCD")
        envs = Vector([lambda: Mine(colours)])
        print(envs.call("probe") == (Mine(colours).probe(),), envs.call("change"))
        envs.close()
    """)
    assert lines == ["True ('+BCD',)"]


def test_nested_settings_open_files_and_envs_found_by_a_computed_name_arrive():
    write(
        tasks__big="""
            import numpy as np
            from kit import Base
            TABLE = np.ones(3_000_000)

            class Settings:
                class Wind: speed = 0

            def bonus(): return bonus.size

            class Task(Base):
                def probe(self):
                    return int(TABLE.sum()), Settings.Wind.speed, bonus(), np.load(self.maps)[0]
        """
    )
    lines = on_both("""
        import importlib, numpy as np, tasks.big
        from kit import Vector
        tasks.big.Settings.Wind.speed, tasks.big.bonus.size = 2, 3
        np.save("maps.npy", [4])
        maps = open("maps.npy", "rb")

        def make(name):
            env = getattr(importlib.import_module("TASKS.".lower() + name), "TASK".title())()
            env.maps = maps
            return env

        envs = Vector([lambda: make("big")])
        print(*envs.call("probe")[0])
        envs.close(); maps.close()
    """)
    assert lines == ["3000000 2 3 4"]
