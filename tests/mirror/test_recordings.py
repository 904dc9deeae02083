"""A recording holds what the envs took from the script, and replays in a process without it."""

from pathlib import Path

import numpy as np

from tests.mirror.programs import run, write
from tests.support.fronts import finish, start


def test_a_replay_has_the_scripts_names_settings_and_shared_memory_and_writes_to_no_file():
    write(config="GRAVITY = 9.8")
    run("""
        import logging, multiprocessing, numpy as np, gymnasium as gym, config, vecenv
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
        with vecenv.make_vec("Mine-v0", record_dir="crashes") as envs:
            envs.reset()
            level.value = 7
            try:
                envs.step([0])
            except ValueError:
                pass
    """)
    (recording,) = Path("crashes").glob("*.vecenv")
    status, _, err = finish(start("-m", "vecenv", "replay", str(recording)))
    assert (status, err.splitlines()[-1]) == (1, "ValueError: (1.6, 7, 9999, 'raise')")
    assert np.fromfile("disk.bin", np.int32).tolist() == [1]
    assert Path("run.log").read_text() == "stepped\n"
