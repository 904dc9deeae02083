"""Signals, and holding them back."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import IO

if sys.platform == "win32":
    from vecenv.system import windows

# Asks a worker for its stack. A real-time signal, since schedulers and envs use SIGUSR1 and 2.
STACK_SIGNAL: int | None = (
    signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", None)
)
# Ends a worker. Not SIGTERM, which a worker outlives if the trainer handles it.
END_SIGNAL: int = (
    signal.SIGRTMIN + 6
    if hasattr(signal, "SIGRTMIN")
    else getattr(signal, "SIGEMT", signal.SIGTERM)
)
_SIGNALS: list[int] = sorted(signal.valid_signals())


def _named(names: str) -> set[int]:
    return {
        getattr(signal, f"SIG{name}") for name in names.split() if hasattr(signal, f"SIG{name}")
    }


# What terminals and schedulers send to every process of a job.
JOB_SIGNALS = _named("HUP QUIT USR1 USR2 ALRM TERM XCPU")
_FAULTS = _named("SEGV BUS FPE ILL ABRT TRAP SYS")
_NOT_FATAL = _named("CHLD CONT URG WINCH TSTP TTIN TTOU INFO")


def handled_signals() -> frozenset[int]:
    """The signals that would end this process, were it not for a handler written in Python."""
    handled = frozenset(number for number in _SIGNALS if callable(signal.getsignal(number)))
    return handled - _FAULTS - _NOT_FATAL


def ask_to_end(pid: int) -> None:
    """Have a worker break out of what it is doing, and close its envs."""
    if sys.platform == "win32":
        windows.request(pid, "end")
    else:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, END_SIGNAL)


def ask_for_stack(pid: int) -> None:
    """Have a worker write its stack, even one that was stopped."""
    if sys.platform == "win32":
        windows.request(pid, "stack")
    elif STACK_SIGNAL is not None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, STACK_SIGNAL)
            os.kill(pid, signal.SIGCONT)


def hear_requests(stack: IO[bytes]) -> None:
    """In a worker: listen for `ask_to_end` and `ask_for_stack`, where those are not signals."""
    if sys.platform == "win32":
        windows.listen(stack)


def die_of(number: int) -> None:
    if sys.platform == "win32":
        windows.die_of(number)
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def outlives(pid: int, number: int) -> bool:
    """Whether a process handles or ignores a signal now. False where the system doesn't tell."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        masks = [int(line[7:], 16) for line in status if line.startswith((b"SigCgt", b"SigIgn"))]
        return any(mask >> (number - 1) & 1 for mask in masks)
    return False


@contextlib.contextmanager
def blocked_signals() -> Iterator[None]:
    """Block fatal signals, so that a process or thread started meanwhile inherits the block."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, set(_SIGNALS) - _FAULTS - _NOT_FATAL)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unblock_signals() -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Hold signal handlers back, since any may raise, until work that must not be torn is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # Only the signals' numbers are kept. Their frames would put off the work's finalizers until
    # handlers can raise again, and Python drops what is raised in a finalizer, such as a Ctrl-C.
    caught: list[int] = []
    handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if holding:
            caught.append(number)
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
        with contextlib.ExitStack() as stack:  # All are run, even if one raises.
            for number in reversed(caught):
                stack.callback(handlers[number], number, None)
