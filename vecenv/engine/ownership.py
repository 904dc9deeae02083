"""Who owns each env's slot: the caller, a worker, the queue of results, and the caller again."""

import itertools
from typing import Any

import numpy as np

from vecenv.errors import SlotOwnershipError
from vecenv.shm.widths import WORD

_CALLER = 0


class Slots:
    """Each submission has a ticket. An env is ready once a result with its latest ticket has come.

    A result with an older one was superseded by a reset, and is never seen. Every change of owner
    is a single array assignment that can be repeated, so no exception can leave one half made.
    """

    def __init__(self, num_envs: int) -> None:
        self.everyone, self.all_envs = np.arange(num_envs), range(num_envs)
        self.new_ticket = itertools.count(1).__next__
        self._rotation, self.turn = np.tile(self.everyone, 2), 0
        self._tickets = np.full(num_envs, _CALLER, WORD)
        self._arrived = np.full(num_envs, -1, WORD)
        self._when = np.zeros(num_envs)
        # While all envs are sent and received together, these two stand in for the arrays, which
        # are written only when they are next read. That spares each step several NumPy calls.
        self.common: int | None = _CALLER
        """The ticket that every env awaits, in place of `_tickets`: 0 if all are the caller's."""
        self.arrived_together: dict[range, int] = {}
        """The ticket with which each range of envs has arrived, in place of `_arrived`."""

    @property
    def _awaited(self) -> np.ndarray:
        """Each env's latest ticket. Reading this brings all the arrays up to date."""
        if self.common is not None:
            self._tickets[...], self.common = self.common, None
        if self.arrived_together:
            self._enter_arrivals()
        return self._tickets

    def _enter_arrivals(self) -> None:
        for envs, ticket in sorted(self.arrived_together.items(), key=lambda item: item[1]):
            self._when[envs.start : envs.stop] = 0.0
            self._arrived[envs.start : envs.stop] = ticket
        self.arrived_together.clear()

    def claim(self, envs: np.ndarray, ticket: int) -> None:
        """Take envs from the caller, for the submission with this ticket."""
        if envs is self.everyone:
            self.common = ticket
        else:
            self._awaited[envs] = ticket

    def restart_rotation(self) -> None:
        self.turn = 0

    def arrive(self, envs: np.ndarray, ticket: int | np.ndarray, when: float) -> None:
        """Note that these envs' results for this ticket were finished at the time `when`."""
        if self.arrived_together:
            self._enter_arrivals()
        self._when[envs] = when
        self._arrived[envs] = ticket

    def release(self, envs: np.ndarray, received: bool = False) -> None:
        """Hand envs to the caller. If it has `received` them, the rotation moves on."""
        if envs is self.everyone:
            self.common = _CALLER
            return
        turn = (self.turn + len(envs)) % len(self.everyone) if received else self.turn
        self._awaited[envs], self.turn = _CALLER, turn

    def next_in_rotation(self, count: int) -> np.ndarray:
        if count == len(self.everyone):
            return self.everyone
        return self._rotation[self.turn : self.turn + count]

    def in_flight(self) -> int:
        """How many envs are not the caller's."""
        if self.common is not None:
            return 0 if self.common == _CALLER else len(self.everyone)
        return int(np.count_nonzero(self._awaited))

    def tickets_of(self, envs: np.ndarray) -> np.ndarray:
        return self._awaited[envs]

    def first_ready(self, count: int) -> np.ndarray:
        """Up to `count` ready envs, in the order in which they finished."""
        (ready,) = (self._awaited == self._arrived).nonzero()
        if len(ready) < count:
            return ready
        return ready[self._when[ready].argsort(kind="stable")[:count]]

    def queue(self) -> list[int]:
        """The envs that are not the caller's, once all are ready, in the order they finished."""
        (envs,) = self._awaited.nonzero()
        return envs[self._when[envs].argsort(kind="stable")].tolist()

    def requeue(self, queue: list[int], turn: int) -> None:
        """With all envs ready, leave only these, in this order."""
        self._awaited[np.setdiff1d(self.everyone, queue)], self.turn = _CALLER, turn
        self._when[queue] = range(len(queue))

    def count_unready(self, envs: np.ndarray) -> int:
        rows: Any = ... if envs is self.everyone else envs
        return (self._awaited[rows] != self._arrived[rows]).tobytes().count(1)

    def require_owned(self, envs: np.ndarray) -> None:
        """Raise `SlotOwnershipError` unless all these envs are the caller's."""
        if self.common == _CALLER:
            return
        tickets = self._awaited[envs]
        if any(tickets.tolist()):
            env = envs[tickets != _CALLER][0]
            raise SlotOwnershipError(
                f"env {env} is still in flight: recv() has not returned it since it was last sent "
                "or reset. Nothing was sent."
            )

    def require_in_flight(self, count: int, envs: np.ndarray | None) -> int:
        """Raise unless `count` envs, or all of `envs`, are in flight. Returns `in_flight()`."""
        in_flight = self.in_flight()
        if envs is None and in_flight < count:
            problem = f"{count} envs in flight and has {in_flight}"
        elif envs is None or in_flight == len(self.everyone) or all(self._awaited[envs].tolist()):
            return in_flight
        else:
            problem = f"env {envs[self._awaited[envs] == _CALLER][0]} next, and it is not in flight"
        raise SlotOwnershipError(
            f"recv() needs {problem}, so it would wait for ever. "
            "Call async_reset() or send() first."
        )
