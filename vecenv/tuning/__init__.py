"""Finds the fastest way to run an env on this machine, by trying."""

from vecenv.tuning.configs import Config
from vecenv.tuning.results import Trial, Tuning
from vecenv.tuning.search import tune

__all__ = ["Config", "Trial", "Tuning", "tune"]
