"""What particular simulators need of a process that hosts them, a file each.

To add one, subclass `Simulator` and list it here. Their modules import neither NumPy nor their
simulator, since the guardian and a worker that has not yet set its variables load them.
"""

from vecenv.simulators.ale import ALE
from vecenv.simulators.base import Simulator
from vecenv.simulators.dm_control import DMControl
from vecenv.simulators.mujoco import MuJoCo
from vecenv.simulators.nle import NLE
from vecenv.simulators.pygame import Pygame
from vecenv.simulators.vizdoom import ViZDoom

SIMULATORS: tuple[Simulator, ...] = (ALE(), DMControl(), MuJoCo(), NLE(), Pygame(), ViZDoom())

__all__ = ["SIMULATORS", "Simulator"]
