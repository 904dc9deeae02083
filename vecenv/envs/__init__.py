"""Envs and wrappers for particular simulators. A simulator is imported when an env is built."""

from vecenv.envs.nethack import SeedNetHack

__all__ = ["SeedNetHack"]
