"""Posting and counting a semaphore's tokens so that no exception can lose or repeat one.

A signal handler, such as Ctrl-C's, may raise as soon as any call returns, before the result is
stored. So an operation on a semaphore and the note that it happened must be one call. `Tokens` and
`finish_posts` get that from iterators that are written in C, inside which no handler runs.
"""

import contextlib
import functools
import math
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, compress, repeat, starmap
from time import monotonic
from typing import Protocol

from vecenv.system.processes import at_fork
from vecenv.system.signals import blocked_signals

# macOS has no timed wait on a semaphore, and CPython imitates one with sleeps that grow to 20 ms.
_TIMED_WAITS_POLL = sys.platform == "darwin"


class Semaphore(Protocol):
    """The part of `multiprocessing.Semaphore` that vecenv uses."""

    def acquire(self, block: bool = ..., timeout: float | None = ..., /) -> bool: ...

    def release(self) -> None: ...


pending_posts: Callable[[Iterable[Callable[[], None]]], Iterator[None]] = functools.partial(
    map,
    getattr(operator, "call", operator.methodcaller("__call__")),  # `call` is new in 3.11.
)
"""Given semaphores' `release` methods, makes the posts that `finish_posts` is to carry out."""

finish_posts: Callable[[Iterator[None]], None] = deque[None](maxlen=0).extend
"""Carries out each of these pending posts that has not been. So code that was interrupted can call
it again, without knowing how far the first call got."""


class Tokens:
    """The taking end of a semaphore, with a running count of the tokens that were taken."""

    def __init__(self, semaphore: Semaphore) -> None:
        # Only the methods are kept: a semaphore's name is removed when the object is dropped.
        self._acquire, self._release = semaphore.acquire, semaphore.release
        self.count: Callable[[], int] = accumulate(map(self._acquire, repeat(False))).__next__
        """Takes a token if there is one, and returns how many were taken in all."""

    def block(self, timeout: float | None) -> None:
        """Sleep until there is a token, and leave the token for `count`. May return early."""
        # In one call: `if acquire(True, timeout): release()`.
        taken = map(self._acquire, [True], [timeout])
        any(starmap(self._release, compress([()], taken)))


class _InterruptibleTokens(Tokens):
    """For Windows, where Ctrl-C can fail any acquire, even if its handler raises nothing."""

    def __init__(self, semaphore: Semaphore) -> None:
        super().__init__(semaphore)
        self._count_once, self.count = self.count, self._count_retrying

    def _count_retrying(self) -> int:
        while True:
            with contextlib.suppress(InterruptedError):  # No token was taken.
                return self._count_once()

    def block(self, timeout: float | None) -> None:
        with contextlib.suppress(InterruptedError):
            super().block(timeout)


class _TokensWithAlarm(Tokens):
    """For macOS: waits with no timeout, and has a thread end the wait by posting an extra token."""

    def __init__(self, semaphore: Semaphore) -> None:
        super().__init__(semaphore)
        self._count_all, self.count = self.count, self._count_real
        self._alarms_begun = self._alarms_posted = 0

    def _count_real(self) -> int:
        """The count without alarms. It is exact once the semaphore is empty and no alarm rings."""
        while True:
            alarms, taken = self._alarms_posted, self._count_all()
            if taken == self._count_all() and alarms == self._alarms_begun:
                return taken - alarms

    def block(self, timeout: float | None) -> None:
        if timeout is not None:
            _alarms.set(self, monotonic() + timeout)
        super().block(None)
        _alarms.due.pop(self, None)

    def ring(self) -> None:
        self._alarms_begun += 1
        self._release()
        self._alarms_posted += 1


class _Alarms:
    """The one thread that rings a process's alarms. It sleeps until the earliest is due."""

    def __init__(self) -> None:
        self.due: dict[_TokensWithAlarm, float] = {}
        self._wakes_at = math.inf
        # Released to wake the thread. Not a `SimpleQueue`, whose `get` waits for ever if its
        # timeout runs out within the call, nor an `Event`, which Ctrl-C can leave locked.
        self._sleep = threading.Lock()
        self._started = False
        self._only_thread = threading.Lock()  # Two callers may each have started a thread.

    def set(self, tokens: _TokensWithAlarm, deadline: float) -> None:
        if not self._started:
            with blocked_signals():  # They must interrupt the wait, and not go to this thread.
                threading.Thread(target=self._run, name="vecenv-alarms", daemon=True).start()
                self._started = True
        self.due[tokens] = deadline
        if deadline < self._wakes_at:
            with contextlib.suppress(RuntimeError):  # The thread is being woken already.
                self._sleep.release()

    def _run(self) -> None:
        with self._only_thread:
            while True:
                self._wakes_at = math.inf
                self._wakes_at = wakes_at = self._ring_due_alarms()
                seconds = -1 if wakes_at == math.inf else max(0.0, wakes_at - monotonic())
                self._sleep.acquire(timeout=seconds)

    def _ring_due_alarms(self) -> float:
        """Returns the deadline of the next alarm."""
        following = math.inf
        for tokens, deadline in self.due.copy().items():
            if deadline > monotonic():
                following = min(following, deadline)
            elif self.due.pop(tokens, None):
                tokens.ring()
        return following


def tokens_of(semaphore: Semaphore) -> Tokens:
    """Only one thread at a time may use the result, and nothing else may take from `semaphore`."""
    if sys.platform == "win32":
        return _InterruptibleTokens(semaphore)
    return _TokensWithAlarm(semaphore) if _TIMED_WAITS_POLL else Tokens(semaphore)


def fence() -> None:
    """Keep this thread's later reads behind its earlier writes, as a release and an acquire do."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def _forget_alarms() -> None:
    global _alarms
    _alarms = _Alarms()


_alarms = _Alarms()
at_fork(after_in_child=_forget_alarms)
