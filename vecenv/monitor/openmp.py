"""Keeps the caller's idle OpenMP threads, such as torch's, off the cores that workers need.

After each parallel region, GNU OpenMP's threads spin for milliseconds in wait for the next. Even a
64x64 layer is such a region. So they spin just when workers step, and a worker may wait a whole
time slice for its core. `OMP_WAIT_POLICY` is read only when the runtime loads, which is usually
before vecenv. `omp_pause_resource_all` would end and restart every thread in each step.
"""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from time import monotonic, process_time, thread_time
from types import SimpleNamespace
from typing import NamedTuple

from vecenv.shm.waiting import Waiter
from vecenv.system.scheduling import yield_cpu
from vecenv.system.signals import deferred_interrupts
from vecenv.system.threads import is_a_fork, native_threads, queued_seconds

PROBE_SECONDS = 0.02
"""Longer than an OpenMP thread spins. One that is awake after this has been given more work."""

_BUSY_SHARE = 0.02  # Of one core, used by the caller's other threads.
_CROWDED_SHARE = 0.25  # Of the time, in which the caller's own code waited for a CPU.
_LEAST_SECONDS = 0.25  # In less time, one lost time slice would look like a crowd.
_LONG_STEP = 7e-4  # From about here, parking gains more than yielding.
_VERDICT_SECONDS = 5.0  # How long it is believed that threads spin, or that the machine is crowded.
_SECONDS_BETWEEN_SEARCHES = 10.0  # Listing the loaded libraries takes milliseconds.
_PAUSE_SECONDS = 0.05  # This long without a step, and the caller is learning.
_OMP_PAUSE_SOFT = 1


class _Clocks(NamedTuple):
    wall: float
    other_threads: float
    """The CPU time of all threads but the one that steps."""
    held_up: float
    """How long the stepping thread was kept from a CPU, less its waits for the workers."""

    @classmethod
    def read(cls, waited: float) -> "_Clocks":
        return cls(monotonic(), process_time() - thread_time(), queued_seconds() - waited)


class OpenMPThreads:
    """Has spinning OpenMP threads make way for the workers, in one of two ways.

    *Yielding* is for short steps. Where the waiting caller would yield its core, it runs a parallel
    region in which each thread does. No thread sleeps, so none has to be woken. With CleanRL's
    agent and 16 HalfCheetahs on two cores, the loop is a third faster for it.

    *Parking* is for long steps and crowded machines. The runtime hardly spins if it counts more
    threads than CPUs, but it knows of no other process. A few of its threads, parked, stand in for
    those. Each region must then wake its threads, so they leave once the caller stops stepping.

    Args:
        workers: The number of worker processes.
        waiter: The caller's.
        paused: Whether no step has come since it was last called.
    """

    def __init__(self, workers: int, waiter: Waiter, paused: Callable[[], bool]) -> None:
        chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
        self._workers = 0 if chosen else workers
        self._waiter, self._paused = waiter, paused
        self.probing_since: float | None = None
        """If set, `end_probe` is due in the first step that comes `PROBE_SECONDS` later."""
        self._runtimes: list[tuple[ctypes.CDLL, int]] = []
        self._parked: threading.Thread | None = None
        self._over = threading.Event()
        self._clocks = _Clocks.read(0.0)
        self._next_search = self._next_probe = self._crowded_until = 0.0
        self._wish = SimpleNamespace(to_park=False)
        """Shared with the parking thread, which must not keep this object alive."""
        weakref.finalize(self, self._over.set)

    def review(self, step_seconds: float, waited: float) -> None:
        """Choose a way. Call this now and then from the thread that steps.

        Args:
            step_seconds: A worker's recent time for a step.
            waited: The seconds that the caller has waited for the workers so far.
        """
        if not self._workers:
            return
        last, now = self._clocks, _Clocks.read(waited)
        self._clocks, elapsed = now, now.wall - last.wall
        if now.held_up - last.held_up > _CROWDED_SHARE * max(elapsed, _LEAST_SECONDS):
            self._crowded_until = now.wall + _VERDICT_SECONDS
        busy = now.other_threads - last.other_threads > _BUSY_SHARE * elapsed
        if busy and not self._runtimes and now.wall >= self._next_search:
            self._next_search = now.wall + _SECONDS_BETWEEN_SEARCHES
            self._search()
        if step_seconds > _LONG_STEP or now.wall < self._crowded_until:
            self._waiter.yield_cpu, self._next_probe = yield_cpu, 0.0
            self._wish.to_park = True
            if busy and self._runtimes and not (self._parked and self._parked.is_alive()):
                self._park()
            return
        self._wish.to_park = False
        if now.wall >= self._next_probe:
            self._waiter.yield_cpu = yield_cpu  # Yielding would itself keep the threads awake.
            self.probing_since = monotonic() if busy and self._runtimes else None

    def end_probe(self) -> None:
        """Begin to yield, if the code between steps keeps a whole team of threads spinning."""
        began, self.probing_since = self.probing_since, None
        if began is None or monotonic() - began > 1.5 * PROBE_SECONDS:
            return  # The caller has done something else meanwhile, such as learning.
        self._next_probe = monotonic() + _VERDICT_SECONDS
        for runtime, _ in self._runtimes:
            if _team_is_awake(runtime):
                work = ctypes.CDLL(None).sched_yield
                self._waiter.yield_cpu = functools.partial(runtime.GOMP_parallel, work, None, 0, 0)

    def _search(self) -> None:
        import threadpoolctl  # Most programs never get here.

        for found in threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers:
            spare = found.dynlib.omp_get_num_procs() - found.num_threads
            # The stepping thread gives way while it waits, which frees one more CPU.
            if found.num_threads > 1 and self._workers > spare + 1:
                self._runtimes.append((found.dynlib, max(spare, 0) + 2))

    def _park(self) -> None:
        paused, wish = self._paused, self._wish
        arguments = self._runtimes, self._over, lambda: paused() or not wish.to_park
        thread = threading.Thread(target=_hold_teams, name="vecenv", args=arguments, daemon=True)
        thread.start()
        self._parked = thread

    def end(self) -> None:
        self._over.set()
        if self._parked:
            self._parked.join()


@deferred_interrupts()  # ctypes would drop an exception that was raised in the callback.
def _team_is_awake(runtime: ctypes.CDLL) -> bool:
    """Whether the native threads that are awake are just the calling thread's team.

    They might be another library's, such as OpenBLAS's. Only a parallel region can tell.
    """
    threads = native_threads()
    awake = {thread for thread, is_awake in threads.items() if is_awake}
    # In a fork, a region might wait for ever for the original's threads.
    if not awake or len(awake) + 1 != runtime.omp_get_max_threads() or is_a_fork():
        return False
    team: set[int] = set()
    sign_in = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: team.add(threading.get_native_id()))
    runtime.GOMP_parallel(sign_in, None, 0, 0)
    team.discard(threading.get_native_id())
    if team.isdisjoint(threads):  # The region has started a team, which could hang a later fork.
        with contextlib.suppress(AttributeError):  # From before OpenMP 5.
            runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)
    return team == awake


def _hold_teams(
    runtimes: list[tuple[ctypes.CDLL, int]], over: threading.Event, is_done: Callable[[], bool]
) -> None:
    """Hold an idle team of threads in each runtime, until `over` is set or `is_done()`.

    A team lasts as long as the thread that started it. `getpid` is work that does nothing.
    """
    for runtime, threads in runtimes:
        runtime.GOMP_parallel(ctypes.CDLL(None).getpid, None, threads, 0)
    while not over.wait(_PAUSE_SECONDS) and not is_done():
        pass
