"""Counting a semaphore's tokens, and waiting for one without polling."""

import _multiprocessing
import contextlib
import math
import queue
import sys
import threading
from collections.abc import Callable
from itertools import accumulate, compress, repeat, starmap
from time import monotonic
from typing import Any

from vecenv.system.processes import at_fork
from vecenv.system.signals import blocked_signals

_WINDOWS = sys.platform == "win32"
TIMED_WAITS_POLL = not _WINDOWS and "HAVE_SEM_TIMEDWAIT" not in _multiprocessing.flags
"""macOS has no timed wait on a semaphore, and CPython makes one of sleeps that grow to 20 ms."""
# On Windows, Ctrl-C ends a wait with this even if its handler raises nothing.
_INTERRUPTED = (InterruptedError,) if _WINDOWS else ()


class Tokens:
    """The taking end of a semaphore. No exception can lose a token, or count one twice.

    A signal handler may raise as soon as a call returns, before its result is stored. So what
    follows a successful acquire is done within the same call, by iterators that are written in C.
    """

    def __init__(self, semaphore: Any) -> None:
        # Only the methods are kept: a semaphore's name is removed when the object is dropped.
        self._acquire, self._release = semaphore.acquire, semaphore.release
        self.count: Callable[[], int] = accumulate(map(self._acquire, repeat(False))).__next__
        """Takes a token if there is one, and returns how many were taken in all."""

    def block(self, timeout: float | None) -> None:
        """Sleep until there is a token, and leave it for `count`. This may return early."""
        taken = map(self._acquire, [True], [timeout])
        try:
            any(starmap(self._release, compress([()], taken)))
        except _INTERRUPTED:
            return


class _TokensWithAlarm(Tokens):
    """Waits with no timeout, which really blocks. A thread ends the wait with a false token."""

    def __init__(self, semaphore: Any) -> None:
        super().__init__(semaphore)
        self._take, self.count = self.count, self._count
        self._announced = self._posted = 0
        """False tokens."""

    def _count(self) -> int:
        while True:
            false, taken = self._posted, self._take()
            if taken == self._take() and false == self._announced:
                return taken - false

    def block(self, timeout: float | None) -> None:
        if timeout is not None:
            _alarms.set(self, monotonic() + timeout)
        super().block(None)
        _alarms.due.pop(self, None)

    def ring(self) -> None:
        self._announced += 1
        self._release()
        self._posted += 1


class _Alarms:
    """One thread for the process. While waits end in time, it wakes once per timeout."""

    def __init__(self) -> None:
        self.due: dict[_TokensWithAlarm, float] = {}
        self._wakes_at = math.inf
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._started = False
        self._lock = threading.Lock()

    def set(self, tokens: _TokensWithAlarm, deadline: float) -> None:
        if not self._started:
            with blocked_signals():  # They must interrupt the wait, and not go to this thread.
                threading.Thread(target=self._run, name="vecenv-alarms", daemon=True).start()
                self._started = True
        self.due[tokens] = deadline
        if deadline < self._wakes_at:
            self._nudges.put(None)

    def _run(self) -> None:
        with self._lock:  # Two callers may each have started a thread.
            while True:
                self._wakes_at = math.inf
                self._wakes_at = wakes_at = self._ring_those_due()
                left = None if wakes_at == math.inf else max(0.0, wakes_at - monotonic())
                with contextlib.suppress(queue.Empty):
                    self._nudges.get(timeout=left)

    def _ring_those_due(self) -> float:
        """Returns when the next is due."""
        following = math.inf
        for tokens, deadline in self.due.copy().items():
            if deadline > monotonic():
                following = min(following, deadline)
            elif self.due.pop(tokens, None):
                tokens.ring()
        return following


def tokens_of(semaphore: Any) -> Tokens:
    """Only one thread at a time may use the result, and nothing else may take from `semaphore`."""
    return _TokensWithAlarm(semaphore) if TIMED_WAITS_POLL else Tokens(semaphore)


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
