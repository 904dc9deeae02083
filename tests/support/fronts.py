"""One way to drive either front, and to run a script as a user would."""

import contextlib
import functools
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import vecenv
from tests.support.faults import POISON, Probe
from tests.support.leaks import SLACK

ROOT = str(Path(__file__).parents[2])


class LockstepPool(vecenv.Pool):
    def __init__(self, env_fns, **options):
        super().__init__(env_fns, ordered=True, **options)

    def reset(self, seed=None, options=None):
        self.async_reset(seed, options)
        observations, *_, info = self.recv()
        return observations, info

    def step(self, actions):
        return super().step(actions, np.arange(self.num_envs))


FRONTS = {"vector": vecenv.AsyncVectorEnv, "pool": LockstepPool}


def probes(count=4, culprit=None, endless=True, **plan):
    return [
        functools.partial(Probe, env, endless=endless, **(plan if env == culprit else {}))
        for env in range(count)
    ]


def poisoned(fault, env=3, count=4):
    actions = np.zeros(count, np.int64)
    actions[env] = POISON[fault]
    return actions


def fuse():
    path = Path("fuse").absolute()
    path.touch()
    return str(path)


@contextlib.contextmanager
def takes(at_most, at_least=0.0):
    began = time.monotonic()
    yield
    assert at_least <= time.monotonic() - began <= at_most + SLACK


def start(*arguments, prefix=(), **keywords):
    """Start Python in a session of its own, as a terminal would."""
    path = os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [*prefix, sys.executable, *arguments],
        env={**os.environ, "PYTHONPATH": path},
        text=True,
        start_new_session=True,
        **{**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE), **keywords},
    )


def finish(process, text=None, seconds=200):
    """The exit code, output and error output."""
    with process:
        try:
            out, err = process.communicate(text, seconds)
        finally:
            process.kill()
    return process.returncode, out, err


def script(code):
    Path("script.py").write_text(textwrap.dedent(code))
    return "script.py"


def output_of(*arguments, **keywords):
    """What Python prints, given that it succeeds and has nothing to complain of."""
    code, out, err = finish(start(*arguments, **keywords))
    assert (code, err) == (0, ""), err
    return out
