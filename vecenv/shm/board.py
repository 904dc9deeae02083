"""Words that concern all workers. They lie together, so that the parent touches one page."""

from typing import Any

import numpy as np

from vecenv.shm.widths import WORD_FORMAT

TICKET, BANK = 0, 1  # Those of the usual step.
ANY_REPLY_TICKET = (
    2  # The ticket of the latest usual step in which some worker used its reply ring.
)
_TARGET = 3
COUNTS = 4  # One for each worker follows.


class Board:
    """Lets workers tell when a first-ready batch is complete, and wake the parent only then.

    Each worker posts how many results it has published, and the parent the total that it needs.
    """

    def __init__(self, words: np.ndarray) -> None:
        self.words: Any = words[0].view(np.uint8).data.cast(WORD_FORMAT)
        self._counts = self.words[COUNTS:]

    def ask(self, total: int) -> None:
        """0 withdraws the request."""
        self.words[_TARGET] = total

    def post(self, worker: int, count: int) -> None:
        self._counts[worker] = count

    def met(self) -> int:
        """The total that the parent is waiting for, if it has been reached, and otherwise 0."""
        target = self.words[_TARGET]
        return target if target and sum(self._counts) >= target else 0
