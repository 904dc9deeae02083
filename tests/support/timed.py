"""Envs whose use of time a test controls."""

import socket
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Paced(gym.Env):
    """Each step sleeps, then computes, for as long as its attributes say."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, sleep=0.0, work=0.0, reset_sleep=0.0, length=None, ballast=0):
        self.sleep, self.work, self.reset_sleep, self.length = sleep, work, reset_sleep, length
        self.ballast = b"x" * ballast

    def reset(self, *, seed=None, options=None):
        time.sleep(self.reset_sleep)
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.spend()
        return np.zeros(2, np.float32), 0.0, self.steps == self.length, False, {}

    def spend(self):
        if self.sleep:
            time.sleep(self.sleep)
        compute(self.work)


# Answers each line at its own pace, which a line with a number changes.
SERVER = """
import socket, time
with socket.create_server(("127.0.0.1", 0)) as server:
    print(server.getsockname()[1], flush=True)
    stream, seconds = server.accept()[0].makefile("rwb", 0), 1 / 40
    for line in stream:
        if line.strip():
            seconds = 1 / float(line)
        else:
            time.sleep(seconds)
        stream.write(b"\\n")
"""


class Remote(Paced):
    """The client of a `SERVER`."""

    def __init__(self, port):
        super().__init__()
        self.socket = socket.create_connection(("127.0.0.1", port))

    def spend(self):
        self.throttle("")

    def throttle(self, rate):
        self.socket.sendall(f"{rate}\n".encode())
        self.socket.recv(1)

    def close(self):
        self.socket.close()


_CHILD = """
import sys, time
ballast = b"x" * int(sys.argv[1])
for line in sys.stdin:
    end = time.thread_time() + float(line)
    while time.thread_time() < end:
        pass
    print(flush=True)
"""


class Delegating(Paced):
    """A child process does its computing, and holds its ballast."""

    def __init__(self, sleep=0.0, work=0.0, ballast=0):
        super().__init__(sleep, work)
        command = [sys.executable, "-c", _CHILD, str(ballast)]
        self.child = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.child_pid = self.child.pid
        self.spend()

    def spend(self):
        time.sleep(self.sleep)
        self.child.stdin.write(f"{self.work}\n".encode())
        self.child.stdout.readline()

    def close(self):
        with self.child:
            self.child.kill()


def run(envs, seconds, until=lambda: False):
    """Step a vector env for so long, or until something has happened."""
    actions, end = np.zeros(envs.num_envs, int), time.monotonic() + seconds
    while time.monotonic() < end and not until():
        envs.step(actions)
