"""pygame, with which Gymnasium's own envs, MiniGrid and mpe2 draw."""

import sys

from vecenv.simulators.base import Simulator

# These draw each frame anew. In another env, a surface may be part of the game.
_REDRAWING = ("gymnasium.envs.", "minigrid.", "mpe2.")


class Pygame(Simulator):
    def drawing_attributes(self, layer: object) -> list[str]:
        homes = (cls.__module__ for cls in type(layer).__mro__)
        if "pygame" not in sys.modules or not any(home.startswith(_REDRAWING) for home in homes):
            return []
        return [name for name, value in vars(layer).items() if _is_pygames(value)]


def _is_pygames(value: object) -> bool:
    if isinstance(value, list | tuple) and value:
        return _is_pygames(value[0])
    return getattr(type(value), "__module__", "").partition(".")[0] == "pygame"
