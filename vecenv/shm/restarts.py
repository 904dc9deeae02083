"""How often, and how soon, what has failed may be rebuilt."""

import math
from time import monotonic
from typing import NamedTuple

# One restart is earned back by this much of both. Time alone would reward a loop of slow failures.
_EARNING_SECONDS = 600.0
_EARNING_STEPS = 100

_RECOVERED_STEPS = 10  # A failure that comes sooner after the last is the same trouble.
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0


class Restart(NamedTuple):
    spent: int
    """How many restarts count against the limit, this one included."""
    limit: int
    pause: float
    """The seconds to wait first."""

    def __str__(self) -> str:
        after = f"in {self.pause:g} s, as " if self.pause else ""
        return f"{after}restart {self.spent} of {self.limit}"


class Allowance:
    """The restarts of one env, worker or node. It stops a crash loop, and not a long run."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = 0.0
        self._next_pause = 0.0
        self._failed_at = monotonic()

    def spend(self, steps: int) -> Restart | None:
        """Note a failure, this many steps after the last. None means that no restart is left."""
        before, self._failed_at = self._failed_at, monotonic()
        earned = min((self._failed_at - before) / _EARNING_SECONDS, steps / _EARNING_STEPS)
        self._spent = max(0.0, self._spent - earned)
        if self._spent + 1 > self._limit:
            return None
        self._spent += 1
        pause = self._next_pause if steps < _RECOVERED_STEPS else 0.0
        self._next_pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        return Restart(math.ceil(self._spent), self._limit, pause)
