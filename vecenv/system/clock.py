"""The clock for deadlines. It stands still while the job is suspended."""

from threading import get_ident
from time import monotonic, thread_time

_LONGEST_SLEEP = 0.1

_last = 0.0, monotonic(), get_ident(), thread_time()


def running_time(sleep: float = _LONGEST_SLEEP) -> float:
    """Seconds for which this process is known to have been running, from an arbitrary start.

    A frozen container or a paused VM gets no signal, and sees only a jump in the time. So of the
    time since the last reading, this counts what the thread has computed and `sleep` seconds more.
    A wait must read it at least that often.
    """
    global _last
    counted, then, reader, used = _last
    now, thread, cpu = monotonic(), get_ident(), thread_time()
    computed = max(0.0, cpu - used) if thread == reader else 0.0
    counted += min(now - then, computed + sleep)
    _last = counted, now, thread, cpu
    return counted
