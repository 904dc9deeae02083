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
_owners: dict[type, Simulator] = {}

__all__ = ["SIMULATORS", "Simulator", "native_types", "simulator_of"]


def native_types() -> dict[type, Simulator]:
    """The classes of simulators' objects, of those simulators that have been imported."""
    return {cls: each for each in SIMULATORS for cls in each.native_types()}


def simulator_of(cls: type) -> Simulator:
    """The simulator that has objects of this class."""
    if cls not in _owners:
        _owners[cls] = next(each for kind, each in native_types().items() if issubclass(cls, kind))
    return _owners[cls]
