"""Waiting on a semaphore: spin briefly while that pays, then block."""

from time import perf_counter

from vecenv.system.scheduling import yield_cpu
from vecenv.system.semaphores import Tokens

_SPIN_SECONDS = 0.001
_LONGEST_WORK = 0.005  # Beside more than this, a wake-up costs nothing.
_MAX_PENALTY = 1024


class Waiter:
    """Spinning saves the wake-up of a sleeping core, which costs more than a cheap env's step.

    The parent shares a core with a worker, so each try is followed by a yield. A spin that outlasts
    its budget has met a long step, a long policy, or another process that the yield handed a whole
    time slice to. Each such spin doubles the number of waits that go straight to blocking.
    """

    def __init__(self, spin: bool) -> None:
        self.yield_cpu = yield_cpu
        """What is done between two tries. `monitor/openmp.py` has more threads join in."""
        self._spin = spin
        self._penalty = 0.0
        self._skips = 0
        self._budget = _SPIN_SECONDS

    def expect(self, seconds: float) -> None:
        """Say how long the awaited work usually takes, so that a spin may last that long."""
        self._budget = _SPIN_SECONDS + (seconds if seconds < _LONGEST_WORK else 0)

    def wait(self, tokens: Tokens, used: int, timeout: float) -> bool:
        """Wait for token number `used + 1`, and return whether it has come. May give up early."""
        count = tokens.count
        if count() > used:
            return True
        if self._skips:
            self._skips -= 1
        elif self._spin and timeout > self._budget:
            deadline = perf_counter() + self._budget
            while True:
                self.yield_cpu()
                if perf_counter() > deadline:
                    break
                if count() > used:
                    self._penalty *= 0.9
                    return True
            self._skips = int(self._penalty)
            self._penalty = min(2 * self._penalty + 1, _MAX_PENALTY)
        if timeout:
            tokens.block(timeout)
        return count() > used
