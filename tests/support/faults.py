"""An env that fails on request, and whose every transition can be checked from outside."""

import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

MODULUS = 2**31 - 1
WIDTH = 512


def dereference_null():
    if os.name == "nt":  # Where ctypes would catch it.
        faulthandler._read_null()
    ctypes.string_at(0)


def sleep_for_ever():
    while True:
        time.sleep(1)


def hold_the_gil():
    """Deadlock in native code, where no Python signal handler or thread can run."""
    if os.name == "nt":
        ctypes.PyDLL("kernel32").Sleep(-1)
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def stop_itself():
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.5)  # Another thread may take the request for a stack, while this one runs on.


def raise_an_error():
    raise ArithmeticError("the simulation diverged")


FAULTS = {
    "segfault": dereference_null,
    "abort": os.abort,
    "os._exit": lambda: os._exit(3),
    "sys.exit": lambda: sys.exit(4),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": stop_itself,
    "hang": sleep_for_ever,
    "deadlock": hold_the_gil,
    "raise": raise_an_error,
    "nap": lambda: time.sleep(0.4),
}
POISON = {name: 100 + k for k, name in enumerate(FAULTS)}
"""The action that causes each fault."""


def following(state, action):
    return (state * 48271 + int(action) + 1) % MODULUS


def ends(state):
    return state % 11 == 0


def observation_of(name, state, steps):
    """Every element depends on the state, so a mixture of two observations is neither."""
    observation = np.arange(WIDTH) + state
    observation[1:3] = name, steps
    return observation


class Probe(gym.Env):
    """Suffers `fault` in `phase`, while the file `fuse` exists if one is named.

    With `burn`, the fault removes that file. `close` leaves the file `closed-<name>`.
    """

    observation_space = gym.spaces.Box(0, 2**32, (WIDTH,), np.int64)
    action_space = gym.spaces.Discrete(200)

    def __init__(self, name=0, fault=None, phase=None, fuse=None, burn=True, endless=False):
        self.name, self.endless, self.gain = name, endless, 1.0
        self._plan = fault, phase, fuse, burn
        self.seeds = []
        self._enter("construction")

    def _enter(self, phase):
        fault, planned, fuse, burn = self._plan
        if phase == planned and (fuse is None or os.path.exists(fuse)):
            if fuse and burn:
                os.unlink(fuse)
            self.suffer(fault)

    def suffer(self, fault):
        FAULTS[fault]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self._enter("reset")
        self.state, self.steps = int(self.np_random.integers(MODULUS)), 0
        return observation_of(self.name, self.state, 0), {}

    def step(self, action):
        if action >= 100:
            self.suffer(list(FAULTS)[action - 100])
        self._enter("step")
        self.state, self.steps = following(self.state, action), self.steps + 1
        observation = observation_of(self.name, self.state, self.steps)
        ended = ends(self.state) and not self.endless
        return observation, self.gain * (1 + self.state % 7), ended, False, {"action": int(action)}

    def close(self):
        self._enter("close")
        Path(f"closed-{self.name}").touch()

    def start_children(self):
        """Start a process in each way that could hide one, and return their pids."""
        sleep = ["sleep", "600"]
        self._children = [
            subprocess.Popen(sleep, close_fds=False),
            subprocess.Popen(sleep, start_new_session=True),
            subprocess.Popen(sleep, env={}),
        ]
        forked = os.fork()
        if not forked:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            sleep_for_ever()
        return [forked, *(child.pid for child in self._children)]


def closed():
    """The names of the envs that have been closed in this folder."""
    return {int(path.name.removeprefix("closed-")) for path in Path().glob("closed-*")}
