"""A worker's first steps. This imports no NumPy: thread counts and devices must be set first."""

from __future__ import annotations

import faulthandler
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vecenv import system


class Settings(NamedTuple):
    envs: range
    cpus: tuple[int, ...] | None
    spin: bool
    threads: int
    nice: int | None
    environ: dict[str, str]
    cwd: str
    sys_path: list[str]


class Handles(NamedTuple):
    """What connects one worker process to its parent."""

    marker: str
    """Names the channel's segment, and marks the worker's descendants."""
    go: Any
    done: Any
    wake: Any
    gate: Any
    to_worker: str
    to_parent: str
    stack: str


class Terminated(BaseException):
    """Raised by SIGTERM, so that the worker leaves a stuck env and closes the others."""


def main(settings: Settings, handles: Handles, inherited: Sequence[Callable] | None) -> None:
    system.lead_process_group()
    # The parent started this process with SIGINT blocked. Ignoring it drops a pending one; a
    # handler then takes over, because an env's children would inherit the ignoring.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: None)
    system.block_interrupts(False)
    stack = open(handles.stack, "r+b", buffering=0)  # noqa: SIM115
    try:
        _watch_signals(stack)
        _adopt(settings, handles.marker)
        from vecenv.workers.loop import run

        run(settings, handles, inherited)
    except Terminated:
        _die_of_sigterm()
    except BaseException as error:  # Most likely sys.exit() in an env.
        stack.write(traceback.format_exc().encode())
        code = error.code if isinstance(error, SystemExit) else 1
        _flush_output()
        os._exit(code if isinstance(code, int) else int(code is not None))
    finally:
        _stop_watching_signals()
        stack.close()


def _watch_signals(stack: io.FileIO) -> None:
    worker = os.getpid()

    def terminate(*_: object) -> None:
        if os.getpid() != worker:  # A process that an env has only just forked.
            _die_of_sigterm()
        raise Terminated

    def restore_defaults() -> None:
        """Or the stack of an env's child would be reported as the worker's."""
        if os.getppid() == worker:
            _stop_watching_signals()
            signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGTERM, terminate)
    faulthandler.enable(stack)
    if system.STACK_SIGNAL is not None:
        faulthandler.unregister(system.STACK_SIGNAL)
        faulthandler.register(system.STACK_SIGNAL, stack)
        faulthandler.register(signal.SIGTERM, stack, chain=True)
        os.register_at_fork(after_in_child=restore_defaults)


def _stop_watching_signals() -> None:
    faulthandler.disable()
    if system.STACK_SIGNAL is not None:
        faulthandler.unregister(system.STACK_SIGNAL)
        faulthandler.unregister(signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _adopt(settings: Settings, marker: str) -> None:
    os.environ.clear()
    os.environ.update({**settings.environ, marker: "1"})
    system.hold_marker(marker)
    os.chdir(settings.cwd)
    sys.path[:] = settings.sys_path
    if settings.cpus is not None:
        system.pin(settings.cpus)
    if settings.nice is not None:
        system.set_priority(settings.nice)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):
            continue


def _die_of_sigterm() -> None:
    _flush_output()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
