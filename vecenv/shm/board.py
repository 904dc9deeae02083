"""Lets workers tell when a first-ready batch is complete, so that the parent is woken only then."""

from typing import Any

import numpy as np

from vecenv.shm.widths import WORD_FORMAT

_TARGET, _COUNTS = 0, 1


class Board:
    """Each worker posts how many results it has published, and the parent the total it needs."""

    def __init__(self, words: np.ndarray) -> None:
        self._words: Any = words[0].view(np.uint8).data.cast(WORD_FORMAT)
        self._counts = self._words[_COUNTS:]

    def ask(self, total: int) -> None:
        """0 withdraws the request."""
        self._words[_TARGET] = total

    def post(self, worker: int, count: int) -> None:
        self._counts[worker] = count

    def met(self) -> int:
        """The total that the parent is waiting for, if it has been reached, and otherwise 0."""
        target = self._words[_TARGET]
        return target if target and sum(self._counts) >= target else 0
