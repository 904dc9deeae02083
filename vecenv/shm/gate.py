"""The permits of `max_concurrency`, which outlast the death of any worker.

Taking a permit and noting so are two steps, and a worker may die between them. The parent then
cannot tell whether one is lost, so it shuts the gate and counts them afresh.
"""

from collections.abc import Sequence
from time import sleep

from vecenv.shm.channel import ACTIVITY, GATE_SHUT, IDLE, PERMIT, WAITING, Words, activity
from vecenv.system.semaphores import Semaphore

_NONE, _UNSURE, _HELD = range(3)
_NAP_SECONDS = 0.005


def take_permit(permits: Semaphore, words: Words) -> None:
    """In a worker: wait for a permit to reset or step, noting each stage in its status words."""
    words[ACTIVITY] = activity(WAITING)
    while True:
        words[PERMIT] = _UNSURE
        if not words[GATE_SHUT]:
            permits.acquire()
            if not words[GATE_SHUT]:  # Otherwise it was only a wake-up, or will be counted afresh.
                break
        words[PERMIT] = _NONE
        while words[GATE_SHUT]:
            sleep(_NAP_SECONDS)
    words[PERMIT], words[ACTIVITY] = _HELD, IDLE


def return_permit(permits: Semaphore, words: Words) -> None:
    words[PERMIT] = _UNSURE
    permits.release()
    words[PERMIT] = _NONE


class Gatekeeper:
    """The parent's side. A worker is given by the words of its channel."""

    def __init__(self, permits: Semaphore, count: int) -> None:
        self.permits, self._count = permits, count
        self._in_doubt = False

    def note_death(self, words: Words) -> None:
        """Take back a dead worker's permit, or note that it may have had one."""
        if words[PERMIT] == _HELD:
            self.permits.release()
        self._in_doubt |= words[PERMIT] == _UNSURE
        words[PERMIT] = _NONE

    def recount(self, workers: Sequence[Words]) -> None:
        """Count the permits afresh if one may be lost. It never waits, so it takes a few calls."""
        if not self._in_doubt:
            return
        if open_to := [words for words in workers if not words[GATE_SHUT]]:
            for words in open_to:
                words[GATE_SHUT] = 1
            return
        self._take_free_permits()
        states = [words[PERMIT] for words in workers]
        if _UNSURE in states:
            for _ in range(states.count(_UNSURE)):
                self.permits.release()
            return
        self._take_free_permits()
        if states == [words[PERMIT] for words in workers]:
            for _ in range(self._count - states.count(_HELD)):
                self.permits.release()
            for words in workers:
                words[GATE_SHUT] = 0
            self._in_doubt = False

    def _take_free_permits(self) -> None:
        while self.permits.acquire(False):
            pass
