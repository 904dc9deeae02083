"""Finds the fastest way to run an env on this machine, by trying."""

from vecenv.tools.tuning.configs import Config
from vecenv.tools.tuning.results import Trial, Tuning
from vecenv.tools.tuning.trials import tune

__all__ = ["Config", "Trial", "Tuning", "tune"]
