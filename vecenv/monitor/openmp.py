"""Keeps the caller's idle OpenMP threads, such as torch's, off the cores that workers need."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from time import monotonic, process_time, thread_time

_BUSY_SHARE = 0.02  # Of one core, used by the caller's other threads.
_LONG_STEP = 5e-4  # Shorter steps lose less than small networks gain from the spinning.
_SECONDS_BETWEEN_SEARCHES = 10.0  # Listing the loaded libraries takes milliseconds.
_PAUSE_SECONDS = 0.05  # This long without a step, and the caller is learning.


class OpenMPParking:
    """Stops GNU OpenMP's threads from spinning while workers step.

    After each parallel region, those threads spin for milliseconds in wait for the next.
    That is just when workers step, and it halves their speed. The runtime hardly spins if it counts
    more threads than CPUs, but it doesn't know of the workers. A few of its threads, parked, stand
    in for them. They leave once `paused()`, since a learner is faster with the spinning.

    `OMP_WAIT_POLICY` is read only when the runtime loads, which is usually before vecenv.
    `omp_pause_resource_all` would end and restart every thread in each step, and hangs after fork.
    """

    def __init__(self, workers: int, paused: Callable[[], bool]) -> None:
        chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
        self._workers = 0 if chosen else workers
        self._paused = paused
        self._runtimes: list[tuple[ctypes.CDLL, int]] = []
        self._parked: threading.Thread | None = None
        self._over = threading.Event()
        self._since, self._used = monotonic(), process_time() - thread_time()
        self._next_search = 0.0
        weakref.finalize(self, self._over.set)

    def review(self, step_seconds: float) -> None:
        """Call this now and then from the thread that steps, with a worker's time for a step."""
        now, used = monotonic(), process_time() - thread_time()
        busy = used - self._used > _BUSY_SHARE * (now - self._since)
        self._since, self._used = now, used
        wanted = busy and self._workers and step_seconds > _LONG_STEP
        if not wanted or (self._parked and self._parked.is_alive()):
            return
        if not self._runtimes and now >= self._next_search:
            self._next_search = now + _SECONDS_BETWEEN_SEARCHES
            self._search()
        if self._runtimes:
            arguments = self._runtimes, self._over, self._paused
            thread = threading.Thread(target=_park, name="vecenv", args=arguments, daemon=True)
            thread.start()
            self._parked = thread

    def _search(self) -> None:
        import threadpoolctl  # Most programs never get here.

        for found in threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers:
            spare = found.dynlib.omp_get_num_procs() - found.num_threads
            # The stepping thread sleeps while it waits, which frees one more CPU.
            if found.num_threads > 1 and self._workers > spare + 1:
                self._runtimes.append((found.dynlib, max(spare, 0) + 2))

    def end(self) -> None:
        self._over.set()
        if self._parked:
            self._parked.join()


def _park(
    runtimes: list[tuple[ctypes.CDLL, int]], over: threading.Event, paused: Callable[[], bool]
) -> None:
    """Hold an idle team of threads in each runtime, until `over` is set or `paused()`.

    A team lasts as long as the thread that started it. `getpid` is work that does nothing.
    """
    for runtime, threads in runtimes:
        runtime.GOMP_parallel(ctypes.CDLL(None).getpid, None, threads, 0)
    while not over.wait(_PAUSE_SECONDS) and not paused():
        pass
