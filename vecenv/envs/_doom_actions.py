"""Numbering the combinations of Doom's buttons."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_WEAPONS = tuple(f"SELECT_WEAPON{slot}" for slot in "1234567890")
_EXCLUSIVE = (
    ("MOVE_RIGHT", "MOVE_LEFT"),
    ("MOVE_BACKWARD", "MOVE_FORWARD"),
    ("TURN_RIGHT", "TURN_LEFT"),
    ("LOOK_UP", "LOOK_DOWN"),
    ("MOVE_UP", "MOVE_DOWN"),
    ("SELECT_NEXT_WEAPON", "SELECT_PREV_WEAPON"),
    ("SELECT_NEXT_ITEM", "SELECT_PREV_ITEM"),
    _WEAPONS,
)


def is_delta(button: Any) -> bool:
    """Whether a button takes an amount, as a mouse axis does."""
    return button.name.endswith("_DELTA")


def combine(
    buttons: Sequence[Any], force_speed: bool, deltas: Mapping[str, Sequence[float]]
) -> list[list[float]]:
    """Every sensible setting of `buttons`, in EnvPool's order.

    Opposite buttons are never pressed together, nor are two weapons chosen. A delta button takes
    the (count, lowest, highest) evenly spaced amounts that `deltas` gives it, or stays at 0.
    """
    delta_names = [button.name for button in buttons if is_delta(button)]
    for name, amounts in deltas.items():
        if name not in delta_names:
            raise ValueError(
                f"delta_button_config names {name!r}, but this scenario's delta buttons are "
                f"{delta_names}."
            )
        if len(amounts) != 3 or amounts[0] < 2:
            raise ValueError(
                f"delta_button_config[{name!r}] must be (count, lowest, highest) with a count of "
                f"at least 2, not {amounts!r}."
            )

    # The alternatives of each independent choice. The engine's first button varies slowest.
    choices: dict[Any, list[dict[str, float]]] = {}
    for button in sorted(buttons, key=lambda button: button.value):
        name = button.name
        if name in deltas:
            count, lowest, highest = deltas[name]
            choices[name] = [{name: x} for x in np.linspace(lowest, highest, int(count)).tolist()]
        elif name == "SPEED" and force_speed:
            choices[name] = [{name: 1.0}]
        elif not is_delta(button):
            group = next((group for group in _EXCLUSIVE if name in group), name)
            choices.setdefault(group, [{}]).append({name: 1.0})

    names, settings = [button.name for button in buttons], []  # each `.name` is a slow search
    for parts in itertools.product(*choices.values()):
        pressed = {name: amount for part in parts for name, amount in part.items()}
        settings.append([pressed.get(name, 0.0) for name in names])
    return settings
