"""The envs under fire. A file named "PHASE FAULT" makes the next one in that phase suffer."""

import functools
import os

import gymnasium as gym
import numpy as np

from tests.support.faults import FAULTS, POISON, Probe
from vecenv.shm import restarts

FUSED = ("segfault", "raise")
_endings = []  # Of this process, since the last call into an env.


def shorten_pauses():
    """Faults come faster than in any real run. Not on import, which other tests would feel."""
    restarts._LONGEST_PAUSE = restarts._FIRST_PAUSE = 0.01


@functools.cache
def journal():
    """Holds the last state of each episode whose end vecenv has had the time to store."""
    with open("journal", "ab") as file:
        file.truncate(8 << 12)
    return np.memmap("journal", np.int64, "r+")


def light_fuse(phase):
    for fault in FUSED:
        try:
            os.unlink(f"{phase} {fault}")
        except FileNotFoundError:
            continue
        FAULTS[fault]()


class Victim(Probe):
    def __init__(self, name=0):
        shorten_pauses()
        self.over = False
        super().__init__(name)

    def _enter(self, phase):
        while _endings:
            state = _endings.pop()
            journal()[state % len(journal())] = state
        if phase == "construction" or (phase == "reset" and not hasattr(self, "state")):
            light_fuse(f"restart's {phase}")
        elif phase == "reset" and self.over:
            light_fuse("autoreset")

    def step(self, action):
        self._enter("step")
        result = super().step(action)
        if over := result[2]:
            _endings.append(self.state)
        self.over = over
        return result

    def close(self):
        pass


class Talker(gym.ObservationWrapper):
    """Repeats the state: as text, to put the side channel under fire, or else as a number."""

    def __init__(self, name=0, as_text=False):
        super().__init__(Victim(name))
        self.convert = str if as_text else int
        echo = gym.spaces.Text(20) if as_text else gym.spaces.Discrete(2**31)
        self.observation_space = gym.spaces.Dict(numbers=Probe.observation_space, echo=echo)

    def observation(self, observation):
        return {"numbers": observation, "echo": self.convert(observation[0])}


def talkers(num_envs, mode):
    return gym.vector.SyncVectorEnv([Talker] * num_envs, autoreset_mode=mode)


def _push(action):
    for fault, poison in POISON.items():
        if action == poison:
            FAULTS[fault]()
    return action % 2


def _look(observation):
    if np.abs(observation).max() <= 0.05:  # It is, or looks like, an episode's first.
        light_fuse("autoreset")
        light_fuse("restart's reset")
    return observation


def cart_pole():
    """A stack that a batched slice knows, with faults in the functions that it calls."""
    light_fuse("restart's construction")
    env = gym.make("CartPole-v1")
    for _ in range(2):  # These change nothing, but make batching pay.
        env = gym.wrappers.ClipReward(env, -1, 1)
    env = gym.wrappers.TransformAction(env, _push, Probe.action_space)
    return gym.wrappers.TransformObservation(env, _look, None)
