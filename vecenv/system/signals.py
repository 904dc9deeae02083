"""Signals, and holding them back."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Asks a worker for its stack. A real-time signal, since schedulers and envs use SIGUSR1 and 2.
STACK_SIGNAL: int | None = (
    signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", None)
)
_SIGNALS: list[int] = sorted(signal.valid_signals())


def block_interrupts(block: bool) -> None:
    """Block or unblock SIGINT in this thread. A child process inherits the setting."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK if block else signal.SIG_UNBLOCK, {signal.SIGINT})


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Hold signal handlers back, since any may raise, until work that must not be torn is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[tuple[int, Any]] = []
    handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    holding = True

    def hold(number: int, frame: Any) -> None:
        if holding:
            caught.append((number, frame))
        else:  # A handler that was put back first has raised, and this one never was.
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        holding = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in caught:
            handlers[number](number, frame)
