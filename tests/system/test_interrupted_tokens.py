"""On Windows, Ctrl-C can fail an acquire, even one that does not block."""

import threading

from vecenv.system.semaphores import _InterruptibleTokens


class Interrupted(threading.Semaphore):
    """Every other acquire fails as it does there, and takes no token."""

    tries = 0

    def acquire(self, *arguments):
        self.tries += 1
        if self.tries % 2:
            raise InterruptedError
        return super().acquire(*arguments)


def test_no_token_is_lost_or_counted_twice():
    tokens = _InterruptibleTokens(Interrupted(2))
    tokens.block(1)
    assert [tokens.count() for _ in range(4)] == [1, 2, 2, 2]
