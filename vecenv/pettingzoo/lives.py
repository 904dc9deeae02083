"""Makes one Stable-Baselines3 episode of each life of an agent.

SB3 steps every row all the time, and takes a `done` to mean that the row's next episode begins. So
the steps for which an agent is dead follow its life, and `done` waits for its next life.
"""

from typing import Any

import numpy as np


class LastInfo(dict):
    """The info that comes with `done`. It keeps the dead steps out of `VecMonitor`'s record.

    That wrapper counts all steps between two `done`s, and puts its record into a copy of the info
    before it logs that record.
    """

    length: int | None = None
    """The steps of the life that has ended, or 0 if the row has only waited for its first."""

    def copy(self) -> "LastInfo":
        copied = LastInfo(self)
        copied.length = self.length
        return copied

    def __setitem__(self, key: Any, value: Any) -> None:
        if key == "episode" and self.length is not None:
            value["l"] = self.length
            if not self.length:
                return
        super().__setitem__(key, value)


class Lives:
    """Each row's running life. All is kept in the dict `state`, so that a checkpoint has it."""

    def __init__(self, state: dict[str, Any], rows: int) -> None:
        self._returns = state.setdefault("returns", np.zeros(rows))
        self._lengths = state.setdefault("lengths", np.zeros(rows, int))
        self._endings: dict[int, dict[str, Any]] = state.setdefault("endings", {})

    def count(self, acted: np.ndarray, rewards: np.ndarray) -> None:
        """Add a step to the lives of the rows that `acted` marks."""
        self._returns += np.where(acted, rewards, 0.0)
        self._lengths += acted

    def end(self, row: int, info: dict[str, Any]) -> None:
        """Keep the info of a life's last step, with a record like `Monitor`'s, until `take`."""
        record = {"r": self._returns.item(row), "l": self._lengths.item(row)}
        self._endings[row] = {"episode": record, **info}

    def take(self, row: int, no_life: dict[str, Any]) -> LastInfo:
        """The info to give with `done` as a row's next life begins: `no_life` before its first."""
        info = LastInfo(self._endings.pop(row, no_life), active=True)
        info.length = self._lengths.item(row)
        self._returns[row], self._lengths[row] = 0.0, 0
        return info
