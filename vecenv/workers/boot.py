"""A worker's first steps. This imports no NumPy: thread counts and devices must be set first."""

from __future__ import annotations

import faulthandler
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence

from vecenv.errors import Terminated
from vecenv.system.cpus import pin
from vecenv.system.processes import hold_marker, lead_process_group, set_priority
from vecenv.system.signals import STACK_SIGNAL, block_interrupts
from vecenv.workers.settings import Handles, WorkerSettings


def main(settings: WorkerSettings, handles: Handles, inherited: Sequence[Callable] | None) -> None:
    lead_process_group()
    # The parent started this process with SIGINT blocked. Ignoring it drops a pending one; a
    # handler then takes over, because an env's children would inherit the ignoring.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: None)
    block_interrupts(False)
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
    if STACK_SIGNAL is not None:
        faulthandler.unregister(STACK_SIGNAL)
        faulthandler.register(STACK_SIGNAL, stack)
        faulthandler.register(signal.SIGTERM, stack, chain=True)
        os.register_at_fork(after_in_child=restore_defaults)


def _stop_watching_signals() -> None:
    faulthandler.disable()
    if STACK_SIGNAL is not None:
        faulthandler.unregister(STACK_SIGNAL)
        faulthandler.unregister(signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _adopt(settings: WorkerSettings, marker: str) -> None:
    os.environ.clear()
    os.environ.update({**settings.environ, marker: "1"})
    hold_marker(marker)
    os.chdir(settings.cwd)
    sys.path[:] = settings.sys_path
    if settings.cpus is not None:
        pin(settings.cpus)
    if settings.nice is not None:
        set_priority(settings.nice)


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
