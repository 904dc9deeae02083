"""Runs the script's handler for a timer that an env has set, as a plain fork would.

A worker runs no other handler of the script's. A scheduler's signal reaches every process of a job,
and a handler that saves a checkpoint or exits must run only in the trainer.
"""

import contextlib
import signal
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

from vecenv.isolation.interception import intercepted
from vecenv.mirror import arrival
from vecenv.shm.channel import TIMERS, Words

Handler = Callable[[int, FrameType | None], object]


@contextlib.contextmanager
def running_handlers(handlers: Mapping[int, object], words: Words) -> Iterator[None]:
    """Run the script's handlers for the envs' timers, inside the `with` block.

    Args:
        handlers: By signal that the script handles, what this process inherited. A fresh worker
            inherits no function, and takes it from the snapshot.
        words: The worker's status words, in which `TIMERS` counts the timers that are set.
    """
    if not hasattr(signal, "setitimer"):
        yield
        return
    alarm, setitimer = signal.alarm, signal.setitimer
    timers = {
        signal.SIGALRM: signal.ITIMER_REAL,
        signal.SIGVTALRM: signal.ITIMER_VIRTUAL,
        signal.SIGPROF: signal.ITIMER_PROF,
    }
    running: set[int] = set()

    def note(timer: int, seconds: float) -> None:
        (running.add if seconds else running.discard)(timer)
        words[TIMERS] = len(running)

    def noting_alarm(seconds: int, /) -> int:
        note(signal.ITIMER_REAL, seconds)
        return alarm(seconds)

    def noting_setitimer(timer: int, seconds: float, interval: float = 0.0, /) -> object:
        note(timer, seconds)
        return setitimer(timer, seconds, interval)

    def receive(number: int, frame: FrameType | None) -> None:
        timer = timers[signal.Signals(number)]
        left, interval = signal.getitimer(timer)
        if timer in running and (interval or not left):
            note(timer, interval)
            handler = handlers[number]
            (handler if callable(handler) else arrival.signal_handler(number))(number, frame)

    for number in handlers.keys() & timers.keys():
        signal.signal(number, receive)
    with intercepted(signal, {"alarm": noting_alarm, "setitimer": noting_setitimer}):
        yield
