"""The settings of the process, and the state of the user's own modules, follow the parent's."""

from pathlib import Path

import pytest

from tests.mirror.programs import on_both, run, write

CONFIG = """
    import dataclasses, threading, time

    @dataclasses.dataclass
    class Config:
        gravity: float = 9.8
        lock: object = dataclasses.field(default_factory=threading.Lock)

    class Limits:
        steps = 100

    cfg, SPEED, TABLE, STARTED = Config(), 1, None, time.time()
    KINDS, NAMES = {}, []

    def reward():
        return "sparse"

    def register(name, kind):
        assert name not in NAMES
        KINDS[name] = kind
        NAMES.append(name)
"""


@pytest.mark.usefixtures("either_way")
def test_a_sweep_over_the_users_own_modules_and_flags_reaches_the_envs():
    write(
        config=CONFIG,
        plugin="import config\nclass Ice: pass\nconfig.register('ice', Ice)",
        late="import config\nconfig.register('late', None)",
        lander="""
            import config
            from absl import flags
            from config import cfg
            from kit import Base
            WIND = flags.DEFINE_float("wind", 0, "")

            class Lander(Base):
                def probe(self):
                    import late
                    yield cfg.gravity, config.SPEED, config.Limits.steps, int(config.TABLE.sum())
                    yield config.reward(), config.KINDS["ice"].__name__, config.NAMES
                    yield WIND.value, flags.FLAGS.fuel

                def report(self):
                    return list(self.probe()), config.STARTED
        """,
    )
    code = """
        import functools, numpy as np, config, plugin, late, lander
        from absl import app, flags
        from kit import Vector, restart
        FLAGS = flags.FLAGS
        flags.DEFINE_integer("fuel", 1, "")

        def dense(sparse):
            return functools.wraps(sparse)(lambda: "not " + sparse())

        def main(_):
            config.SPEED, config.Limits.steps, config.TABLE = 2, 5, np.ones(10_000)
            config.reward = dense(config.reward)
            for gravity in (1.6, 3.7):
                config.cfg.gravity = gravity
                envs = Vector([lambda: FLAGS.fuel and lander.Lander()])
                (found, started), = envs.call("report")
                print(found, started == config.STARTED)
                config.cfg.gravity = 0
                if gravity > 2:
                    restart(envs)
                    print(envs.call("report")[0][0] == found)
                envs.close()

        app.run(main)
    """
    rest = "2, 5, 10000), ('not sparse', 'Ice', ['ice', 'late']), (0.5, 3)] True"
    lines = on_both(code, "--wind=0.5", "--fuel=3")
    assert lines == [f"[(1.6, {rest}", f"[(3.7, {rest}", "True"]


def test_what_cannot_be_sent_is_an_error_that_names_it_and_only_if_it_is_used():
    write(
        trainer="print('importing the trainer')\nclass Model: pass",
        state="""
            import sys, numpy as np
            from kit import Base
            FEED, SOURCES, _ready, _stream = None, ["default"], False, None
            BUFFER = np.zeros(3_000_000)

            def set_up():
                global _ready, _stream
                if not _ready:
                    _ready, _stream = True, _stream or (1 for _ in range(9))
                return next(_stream)

            class Mine(Base):
                def probe(self): return set_up()
                def feed(self): return next(iter(FEED))
                def sources(self): return SOURCES[0]
                def look_up(self, name): return len(getattr(sys.modules[__name__], name))
        """,
    )
    out, err = run("""
        import state, trainer
        from kit import Vector
        state.set_up()
        state.MODEL = trainer.Model()
        state.FEED = (row for row in "ab")
        state.SOURCES = [state.FEED]
        state.BUFFER[0] = 1
        with Vector([state.Mine]) as envs:
            print(envs.call("probe"))
            for call in (["feed"], ["sources"], ["look_up", "BUFFER"]):
                try:
                    envs.call(*call)
                except Exception as error:
                    print(str(error).partition(" cannot be sent to the envs (")[0])
    """)
    names = ["state.FEED", "state.SOURCES", "state.BUFFER"]
    assert (out.splitlines(), err) == (["importing the trainer", "(1,)", *names], "")


@pytest.mark.usefixtures("either_way")
def test_logging_warnings_numeric_settings_and_the_start_method_follow_the_script():
    write(
        noisy="""
            import logging, warnings
            warnings.warn("Said when it is imported.", FutureWarning)
            log = logging.getLogger("noisy")
            log.setLevel(logging.ERROR)
            log.addHandler(logging.FileHandler("noisy.log"))

            class Drift(UserWarning): pass
        """
    )
    lines = on_both("""
        import logging, logging.handlers, multiprocessing, sys, warnings, numpy as np
        from kit import Base, Vector, restart
        with warnings.catch_warnings(record=True):
            import noisy

        class Shout(logging.Handler):
            def emit(self, record):
                print(record.getMessage().upper(), flush=True)

        class Mine(Base):
            def probe(self):
                logging.debug("unseen")
                noisy.log.info("seen")
                warnings.warn("unseen", noisy.Drift)
                raised = []
                for risk in (lambda: np.ones(1) / 0, lambda: warnings.warn("", FutureWarning)):
                    try:
                        risk()
                    except Exception as error:
                        raised.append(type(error).__name__)
                return raised, multiprocessing.get_start_method(), str(np.array([1 / 3]))

            def close(self):
                if multiprocessing.parent_process():
                    logging.warning("closing")

        logging.basicConfig(level=logging.INFO, format="%(name)s says %(message)s", handlers=[
            logging.StreamHandler(sys.stdout), logging.FileHandler("run.log", "w"), Shout(),
            logging.handlers.RotatingFileHandler("rotating.log", maxBytes=10_000),
        ])
        noisy.log.setLevel(logging.INFO)
        warnings.simplefilter("error", FutureWarning)
        warnings.simplefilter("ignore", noisy.Drift)
        np.seterr(divide="raise")
        np.set_printoptions(precision=2)
        multiprocessing.set_start_method("fork")
        envs = Vector([Mine])
        print(envs.call("probe"), flush=True)
        logging.info("trainer")
        envs.close()
    """)
    logged = ["noisy says seen", "root says trainer", "root says closing"]
    result = "((['FloatingPointError', 'FutureWarning'], 'fork', '[0.33]'),)"
    assert lines == [logged[0], "SEEN", result, logged[1], "TRAINER", logged[2], "CLOSING"]
    assert Path("run.log").read_text().splitlines() == logged
    assert Path("rotating.log").read_text().splitlines() == logged * 2
    assert Path("noisy.log").read_text() == "seen\n" * 2


def test_all_workers_iterate_a_set_in_one_order(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    lines = on_both("""
        from kit import Base, Vector, restart

        class Mine(Base):
            def moves(self):
                return "".join(set("abcdefghijklmnop"))

        envs = Vector([Mine] * 2, num_workers=2)
        orders = set(envs.call("moves"))
        restart(envs)
        print(len(orders.union(envs.call("moves"))))
        envs.close()
    """)
    assert lines == ["1"]


def test_the_scripts_patches_to_libraries_reach_the_envs():
    lines = on_both("""
        import colorsys, numpy as np, gymnasium as gym
        from gymnasium.envs.classic_control import cartpole
        from kit import Vector

        np.old_bool, cartpole.CartPoleEnv.metadata["render_fps"] = np.bool_, 7
        colorsys.rgb_to_hsv = lambda *_: 5.0
        original = gym.wrappers.TimeLimit.step

        def step(self, action):
            obs, _, *rest = original(self, action)
            return obs, colorsys.rgb_to_hsv() + np.old_bool(1) + self.metadata["render_fps"], *rest

        gym.wrappers.TimeLimit.step = step
        envs = Vector([lambda: gym.make("CartPole-v1")] * 2)
        envs.reset()
        print(envs.step([0, 0])[1])
        envs.close()
    """)
    assert lines == ["[13. 13.]"]


def test_warning_filters_that_hold_only_within_a_block_reach_the_envs_built_in_it():
    lines = on_both("""
        import warnings
        from kit import Base, Vector

        class Mine(Base):
            def probe(self):
                try:
                    warnings.warn("mind", FutureWarning)
                except FutureWarning:
                    return "raised"

        with warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            envs = Vector([Mine])
        print(envs.call("probe"))
        envs.close()
    """)
    assert lines == ["('raised',)"]
