"""Doom's reward, shaped from changes in the game's variables."""

from collections.abc import Mapping, Sequence

import numpy as np

# What a weapon slot is worth: to pick up, a round of its ammunition, and a step holding it.
_SLOTS = [(0.02, 0.0002)] * 3 + [(0.1, 0.001)] * 3 + [(0.2, 0.002)] * 2

REWARDS: dict[str, tuple[float, float]] = {
    "FRAGCOUNT": (1.0, -1.5),
    "KILLCOUNT": (1.0, 0.0),
    "DEATHCOUNT": (-0.75, 0.75),
    "HITCOUNT": (0.01, -0.01),
    "DAMAGECOUNT": (0.003, -0.003),
    "HEALTH": (0.005, -0.003),
    "ARMOR": (0.005, -0.001),
    **{f"WEAPON{slot}": (worth, -worth / 2) for slot, (worth, _) in enumerate(_SLOTS)},
    **{f"AMMO{slot}": (worth, -worth / 2) for slot, (_, worth) in enumerate(_SLOTS)},
}
WEAPON_REWARDS = {slot: worth for slot, (_, worth) in enumerate(_SLOTS)}

_RUNNING_TOTALS = ("DEATHCOUNT", "HITCOUNT", "DAMAGECOUNT")  # the engine may not zero these
_LARGEST_GAIN = {"DAMAGECOUNT": 200.0, "HITCOUNT": 5.0}  # or one shot of a big gun would dominate


class ShapedReward:
    """Follows the variables called `names` through an episode; `values` holds the latest."""

    def __init__(
        self,
        names: Sequence[str],
        rewards: Mapping[str, Sequence[float]],
        weapon_rewards: Mapping[int, float],
        weapon_duration: int,
    ) -> None:
        self._names = names
        self._terms = [
            (name, rewards[name], _LARGEST_GAIN.get(name, np.inf))
            for name in names
            if name in rewards
        ]
        self._weapon_rewards, self._weapon_duration = weapon_rewards, weapon_duration
        self.values: dict[str, float] = {}
        self._offsets: dict[str, float] = {}
        self._steps_held = 0

    def start(self, variables: np.ndarray) -> None:
        values = dict(zip(self._names, variables.tolist(), strict=True))
        self._offsets = {name: values[name] for name in _RUNNING_TOTALS}
        self.values = values | dict.fromkeys(_RUNNING_TOTALS, 0.0)
        if values["HEALTH"] < 0:
            self.values["HEALTH"] = 100.0
        self._steps_held = 1

    def step(self, variables: np.ndarray) -> float:
        before = self.values
        self.values = now = dict(zip(self._names, variables.tolist(), strict=True))
        for name, offset in self._offsets.items():
            now[name] -= offset
        if now["HEALTH"] < 0:  # the engine reports some deaths as a health near -1,000,000
            now["HEALTH"] = before["HEALTH"]

        reward = 0.0
        for name, (per_gain, per_loss), largest in self._terms:
            change = now[name] - before[name]
            reward += min(change, largest) * per_gain if change >= 0 else -change * per_loss

        weapon = now["SELECTED_WEAPON"]
        self._steps_held = self._steps_held + 1 if weapon == before["SELECTED_WEAPON"] else 1
        if self._steps_held >= self._weapon_duration and now["SELECTED_WEAPON_AMMO"] > 0:
            reward += self._weapon_rewards.get(int(weapon), 0.0)
        return reward
