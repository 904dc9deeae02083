"""Makes the files in `recordings/`. Run it with the release whose recordings are to be kept:

python tests/released/record.py tests/released/recordings/v2 [NAME ...]
"""

import contextlib
import pickle
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import AcrobotEnv

import vecenv
import vecenv.envpool
from vecenv.sb3 import SubprocVecEnv
from vecenv.storage import recording


class ScriptsOwn(gym.wrappers.ClipAction):
    """Travels by value. It has no code, which would tie the file to one version of Python."""


def make_vec_with_wrappers(**options):
    with vecenv.make_vec("Pendulum-v1", 2, wrappers=[ScriptsOwn], **options) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            envs.step(np.ones((2, 1), np.float32))
        envs.step([None, None])


def batched_mujoco(**options):
    with vecenv.make_vec("HalfCheetah-v5", 2, **options) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            envs.step(np.ones((2, 6), np.float32))
        envs.step(np.ones((2, 5)))


def set_attr(**options):
    with vecenv.make_vec("CartPole-v1", 2, **options) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            envs.step([0, 1])
        envs.get_attr("gravity")
        envs.set_attr("gravity", "strong")
        envs.step([0, 1])


def changed_module(**options):
    AcrobotEnv.AVAIL_TORQUE = [0.0, 0.0, "strong"]
    with vecenv.make_vec("Acrobot-v1", 2, fast=False, **options) as envs:
        envs.reset(seed=0)
        for action in (0, 0, 0, 2):
            envs.step([action, action])


def envpool_task(task_id, **options):
    with vecenv.envpool.make_gymnasium(task_id, num_envs=2, **options) as envs:
        envs.reset()
        for _ in range(3):
            envs.step([0, 1])
        envs.step([99, 99])


def sb3(**options):
    with SubprocVecEnv([partial(gym.make, "CartPole-v1")] * 2, **options) as envs:
        envs.seed(0)
        envs.reset()
        envs.has_attr("gravity")
        envs.get_attr("gravity")
        envs.env_is_wrapped(gym.wrappers.TimeLimit)
        for _ in range(3):
            envs.step(np.array([0, 1]))
        envs.set_attr("note", 1)
        envs.env_method("set_wrapper_attr", "gravity", "strong")
        envs.step(np.array([0, 1]))


def without_paths(path):
    """The first entry names folders of one machine. In its store, no length may change."""
    (kind, setup), *rest = recording.entries_of(recording.read(path))
    setup = pickle.loads(setup)
    for folder in sorted(map(str.encode, setup["sys_path"]), key=len, reverse=True):
        setup["store"] = setup["store"].replace(folder, b"/".ljust(len(folder), b"x"))
    setup = pickle.dumps(setup | {"sys_path": []})
    return recording.whole(b"".join(recording.entry(*each) for each in [(kind, setup), *rest]))


if __name__ == "__main__":
    runs = {run.__name__: run for run in (make_vec_with_wrappers, batched_mujoco, set_attr, sb3)}
    runs["changed_module"] = changed_module
    runs["envpool_classic"] = partial(envpool_task, "CartPole-v1")
    runs["envpool_atari"] = partial(envpool_task, "Pong-v5")
    for name in sys.argv[2:] or runs:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.suppress(Exception):
                runs[name](record_dir=folder, num_workers=1)
            (path,) = Path(folder).glob("env0-*")
            Path(sys.argv[1], f"{name}.vecenv").write_bytes(without_paths(path))
