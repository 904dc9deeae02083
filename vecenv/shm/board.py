"""Shared words that concern all workers. They lie together, so the parent touches one page."""

import numpy as np

from vecenv.shm.widths import WORD_FORMAT

STEP_TICKET, STEP_BANK = 0, 1  # The arguments of a step that has no entry in the command rings.
REPORTED_TICKET = 2  # The ticket of the latest such step in which any worker wrote a reply entry.
_TARGET = 3
COUNTS = 4  # One for each worker follows.


class Board:
    """Its methods let workers tell when a pool's batch is complete, and wake the parent then."""

    def __init__(self, words: np.ndarray) -> None:
        self.words = words[0].view(np.uint8).data.cast(WORD_FORMAT)
        self._counts = self.words[COUNTS:]

    def ask(self, total: int) -> None:
        """Ask to be woken when the workers' counts add up to `total`. 0 withdraws the request."""
        self.words[_TARGET] = total

    def post(self, worker: int, count: int) -> None:
        """Say how many results a worker has published in pieces since it started."""
        self._counts[worker] = count

    def met(self) -> int:
        """The total that the parent is waiting for, if it has been reached, and otherwise 0."""
        target = self.words[_TARGET]
        return target if target and sum(self._counts) >= target else 0
