"""A recording holds what the envs took from the script, and replays in a process without it."""

from pathlib import Path

import numpy as np
import pytest

from tests.mirror.programs import run, write
from tests.support.fronts import finish, start

CONTEXTS = pytest.mark.parametrize("context", ["spawn", "fork"])


def replayed():
    """The only recording's bytes, and the last line of its replay."""
    (recording,) = Path("crashes").glob("*.vecenv")
    status, _, err = finish(start("-m", "vecenv", "replay", str(recording)))
    assert status == 1, err
    return recording.read_bytes(), err.splitlines()[-1]


@CONTEXTS
def test_a_replay_has_the_scripts_names_settings_and_shared_memory_and_writes_to_no_file(context):
    write(config="GRAVITY = 9.8")
    program = """
        import sys, logging, multiprocessing, numpy as np, gymnasium as gym, config, vecenv
        from kit import Base

        level, table = multiprocessing.RawValue("i", 0), np.arange(10_000)
        disk = np.memmap("disk.bin", np.int32, "w+", shape=1)

        class Mine(Base):
            def step(self, action):
                disk[0] += 1
                logging.info("stepped")
                raise ValueError(config.GRAVITY, level.value, int(table[-1]), np.geterr()["over"])

        logging.basicConfig(filename="run.log", level=logging.INFO, format="%(message)s")
        gym.register("Mine-v0", "__main__:Mine", disable_env_checker=True)
        config.GRAVITY = 1.6
        np.seterr(over="raise")
        with vecenv.make_vec("Mine-v0", record_dir="crashes", context=sys.argv[1]) as envs:
            envs.reset()
            level.value = 7
            try:
                envs.step([0])
            except ValueError:
                pass
    """
    run(program, "vecenv", context)
    assert replayed()[1] == "ValueError: (1.6, 7, 9999, 'raise')"
    assert np.fromfile("disk.bin", np.int32).tolist() == [1]
    assert Path("run.log").read_text() == "stepped\n"


@CONTEXTS
def test_a_recording_holds_what_the_envs_code_names_and_no_secret(context, monkeypatch):
    write(
        cfg="""
            import dataclasses
            gravity = token = None
            class Server: host = token = None

            @dataclasses.dataclass
            class Options:
                name: str = ""
                token: str = ""

            options = Options()
            def log_in(): return token, options.token, Server.token
        """,
        world="""
            import os, cfg
            from absl import flags
            from kit import Base

            class World(Base):
                def __init__(self, *seen): self.seen = seen
                def step(self, action):
                    own = cfg.Server.host, cfg.options.name, os.environ["LEVEL"], flags.FLAGS.map
                    raise ValueError(*self.seen, *own, bool(os.getenv("API_KEY")))
        """,
    )
    program = """
        import argparse, dataclasses, logging.handlers, os, sys, types, cfg, vecenv
        from absl import flags
        from os import environ
        SECRET = os.environ["API_KEY"]

        @dataclasses.dataclass(frozen=True, slots=True)
        class Args:
            task: str
            inner: object
            token: str = SECRET

        class Settings:
            colour, token = "red", SECRET

        def make(args, parsed):
            import world  # Only ever in a worker.
            seen = cfg.gravity, args.task, args.inner.wind, parsed.mode, Settings.colour
            return world.World(*seen, environ.get("UNSET"))

        cfg.gravity, cfg.Server.host, cfg.options.name = 1.6, "moon", "trial"
        cfg.token = cfg.Server.token = cfg.options.token = SECRET
        flags.DEFINE_string("map", "maze", ""), flags.DEFINE_string("password", SECRET, "")
        flags.FLAGS.mark_as_parsed()
        handler = logging.NullHandler()
        handler.credentials = SECRET
        logging.root.addHandler(handler)
        args = Args("hop", types.SimpleNamespace(wind="west", token=SECRET))
        parsed = argparse.Namespace(mode="hard", token=SECRET)
        options = {"record_dir": "crashes", "context": sys.argv[1]}
        with vecenv.AsyncVectorEnv([lambda: make(args, parsed)], **options) as envs:
            envs.reset()
            assert envs.apply(lambda env: cfg.log_in()) == ((SECRET,) * 3,)
            envs.reset()
            try:
                envs.step([0])
            except ValueError:
                pass
    """
    with monkeypatch.context() as patch:
        for name, value in {"API_KEY": "hunter2", "UNRELATED": "hunter2", "LEVEL": "3"}.items():
            patch.setenv(name, value)
        run(program, "vecenv", context)
    recording, error = replayed()
    assert b"hunter2" not in recording
    seen = 1.6, "hop", "west", "hard", "red", None, "moon", "trial", "3", "maze", False
    assert error == f"ValueError: {seen}"


def test_a_recording_holds_all_of_what_the_envs_code_reads_whole():
    write(cfg="wind = None")
    run("""
        import argparse, cfg, vecenv
        from kit import Base

        class Mine(Base):
            def __init__(self, args): self.args = args
            def reset(self, **_):
                raise ValueError(self.args.mode, vars(self.args), getattr(cfg, "WIND".lower()))

        args, cfg.wind = argparse.Namespace(mode="hard", map="maze"), "west"
        options = {"record_dir": "crashes", "context": "fork"}
        with vecenv.AsyncVectorEnv([lambda: Mine(args)], **options) as envs:
            try:
                envs.reset()
            except ValueError:
                pass
    """)
    assert replayed()[1] == "ValueError: ('hard', {'mode': 'hard', 'map': 'maze'}, 'west')"
