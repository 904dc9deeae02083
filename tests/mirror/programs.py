"""Runs one whole program on Gymnasium's class, whose workers are forked, and on vecenv's."""

import functools
import textwrap
from pathlib import Path

from tests.support.fronts import finish, start

# Programs import this. `Vector` is the class under test, and `restart` does nothing on Gymnasium's.
# `Default` leaves the number of workers to vecenv, on two cores. conftest.py sets KIT_CONTEXT.
KIT = """
import os, sys, gymnasium as gym

class Base(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1000)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if action == 999:
            os._exit(1)
        return 0, 0.0, False, False, {}

def Vector(env_fns, context=os.environ.get("KIT_CONTEXT") or None, num_workers=1):
    if "gymnasium" in sys.argv[0]:
        return gym.vector.AsyncVectorEnv(env_fns, context="fork", daemon=False)
    import logging, vecenv
    logging.getLogger("vecenv").disabled = True
    options = {"context": context, "num_workers": num_workers, "on_failure": "restart"}
    return vecenv.AsyncVectorEnv(env_fns, **options)

def Default(env_fns, cores=2, **options):
    if "gymnasium" in sys.argv[0]:
        return Vector(env_fns)
    import logging, vecenv
    logging.getLogger("vecenv").disabled = True
    os.sched_setaffinity(0, (sorted(os.sched_getaffinity(0)) * 2)[os.getpid() % 2 :][:cores])
    return vecenv.AsyncVectorEnv(env_fns, context=os.environ.get("KIT_CONTEXT"), **options)

def restart(envs):
    envs.reset()
    if "gymnasium" not in sys.argv[0]:
        assert envs.step([999] + [0] * (envs.num_envs - 1))[3][0]
"""


def write(**modules):
    """`a__b` is the file a/b.py."""
    for name, code in {"kit": KIT, **modules}.items():
        path = Path(name.replace("__", "/") + ".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(code))


def run(code, on="vecenv", *arguments):
    """The program's output and error output, given that it succeeds."""
    write(**{f"on_{on}": code})
    status, out, err = finish(start(f"on_{on}.py", *arguments))
    assert status == 0, err
    return out, err


def on_both(code, *arguments):
    """The lines that the program prints, which must be the same on both, and without complaint."""
    theirs, ours = map(functools.partial(_quietly, code, arguments), ("gymnasium", "vecenv"))
    assert ours == theirs
    return ours


def _quietly(code, arguments, on):
    out, err = run(code, on, *arguments)
    assert on == "gymnasium" or err == "", err
    return out.splitlines()
