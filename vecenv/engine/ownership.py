"""Who owns each env's slot: the caller, a worker, the queue of results, and the caller again."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.errors import SlotOwnershipError
from vecenv.shm.widths import WORD

_CALLER = 0


class Slots:
    """Each submission has a ticket. An env is ready once a result with its latest ticket has come.

    A result with an older one was superseded by a reset, and is never seen. Every change of owner
    is a single array assignment that can be repeated, so Ctrl-C cannot leave one half made.
    """

    def __init__(self, num_envs: int) -> None:
        self._awaited = np.full(num_envs, _CALLER, WORD)
        self._arrived = np.full(num_envs, -1, WORD)
        self._when = np.zeros(num_envs)
        self._tickets = 0
        self.everyone = np.arange(num_envs)
        """All the ids. Given this very array, the engine can do without indexing."""

    def new_ticket(self) -> int:
        self._tickets += 1
        return self._tickets

    def claim(self, envs: np.ndarray, ticket: int) -> None:
        self._awaited[... if envs is self.everyone else envs] = ticket

    def arrive(self, envs: np.ndarray | int, ticket: int, when: float) -> None:
        self._when[envs] = when
        self._arrived[envs] = ticket

    def arrive_together(self, ticket: int, when: float) -> None:
        """All the envs of a submission have come, but some may have been reset since."""
        self.arrive(self._awaited == ticket, ticket, when)

    def release(self, envs: np.ndarray) -> None:
        self._awaited[... if envs is self.everyone else envs] = _CALLER

    def first_ready(self, count: int) -> np.ndarray:
        """Up to `count` ready envs, those that finished first."""
        (ready,) = (self._awaited == self._arrived).nonzero()
        if len(ready) < count:
            return ready
        return ready[self._when[ready].argsort(kind="stable")[:count]]

    def count_unready(self, envs: np.ndarray) -> int:
        rows: Any = ... if envs is self.everyone else envs
        return (self._awaited[rows] != self._arrived[rows]).tobytes().count(1)

    def require_owned(self, envs: np.ndarray) -> None:
        tickets = self._awaited[envs]
        if any(tickets.tolist()):
            env = envs[tickets != _CALLER][0]
            raise SlotOwnershipError(
                f"env {env} is still in flight: recv() has not returned it since it was last sent "
                "or reset. Nothing was sent."
            )

    def require_in_flight(self, count: int) -> None:
        in_flight = np.count_nonzero(self._awaited)
        if in_flight < count:
            raise SlotOwnershipError(
                f"recv() needs {count} envs in flight and has {in_flight}, so it would wait for "
                "ever. Call async_reset() or send() first."
            )

    def require_these_in_flight(self, envs: np.ndarray) -> None:
        tickets = self._awaited[envs]
        if not all(tickets.tolist()):
            raise SlotOwnershipError(
                f"recv() needs env {envs[tickets == _CALLER][0]} next, and it is not in flight, so "
                "it would wait for ever. Call async_reset() or send() first."
            )
