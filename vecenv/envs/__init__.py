"""Envs and wrappers for particular simulators. A simulator is imported when an env is built."""

from vecenv.envs.atari import AtariEnv
from vecenv.envs.dm_control import DMControlEnv
from vecenv.envs.doom import DoomEnv
from vecenv.envs.nethack import SeedNetHack

__all__ = ["AtariEnv", "DMControlEnv", "DoomEnv", "SeedNetHack"]
