"""A worker's start and its signals. It imports no NumPy: threads and devices must be set first."""

from __future__ import annotations

import faulthandler
import gc
import io
import os
import signal
import sys
import threading
import traceback
from typing import TYPE_CHECKING

from vecenv.errors import Terminated
from vecenv.system.processes import hold_marker, lead_process_group, set_priority
from vecenv.system.scheduling import pin
from vecenv.system.signals import (
    END_SIGNAL,
    JOB_SIGNALS,
    STACK_SIGNAL,
    ask_to_end,
    die_of,
    hear_requests,
    outlives,
    unblock_signals,
)
from vecenv.workers.settings import Handles, WorkerSettings

if TYPE_CHECKING:
    from vecenv.workers.script import Script


def main(settings: WorkerSettings, handles: Handles, script: Script | None = None) -> None:
    """The whole life of a worker process. `script` is the template's, or None if it is fresh."""
    handlers = {number: signal.getsignal(number) for number in settings.handled_signals}
    stack = open(handles.stack, "r+b", buffering=0)  # noqa: SIM115
    signals = _Signals(stack, settings.handled_signals, settings.trainer)
    try:
        lead_process_group()
        signals.watch()
        _adopt(settings, handles.marker)
        # Imports make objects that last, and collecting among them is a tenth of a start's time.
        collecting = gc.isenabled()
        gc.disable()
        from vecenv.workers.loop import run

        gc.freeze()
        if collecting:
            gc.enable()
        run(settings, handles, script, handlers)
    except Terminated:
        signals.exiting = True
        _die_of(signal.SIGTERM)
    except BaseException as error:  # Most likely sys.exit() in an env.
        signals.exiting = True
        stack.write(traceback.format_exc().encode())
        code = error.code if isinstance(error, SystemExit) else 1
        _flush_output()
        os._exit(code if isinstance(code, int) else int(code is not None))
    finally:
        signals.stop()
        stack.close()


class _Signals:
    """A worker's handlers. It survives any signal that the trainer does: schedulers signal both."""

    def __init__(self, stack: io.FileIO, handled: frozenset[int], trainer: int) -> None:
        self.exiting = False
        """Whether nothing is left to catch `Terminated`."""
        self._stack, self._handled, self._trainer = stack, handled, trainer
        self._worker, self._parent = os.getpid(), os.getppid()
        self._endings = {signal.SIGTERM, END_SIGNAL}
        heeded = {n for n in JOB_SIGNALS | handled if signal.getsignal(n) != signal.SIG_IGN}
        self._caught = (heeded | self._endings) - {signal.SIGINT, STACK_SIGNAL}

    def watch(self) -> None:
        # A handler, and not SIG_IGN, which an env's children would inherit.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.set_wakeup_fd(-1)  # A fork would wake the parent's event loop.
        for number in self._caught:
            signal.signal(number, self._receive)
        faulthandler.enable(self._stack)
        if STACK_SIGNAL is not None:
            faulthandler.unregister(STACK_SIGNAL)
            faulthandler.register(STACK_SIGNAL, self._stack)
            for number in self._endings:
                faulthandler.register(number, self._stack, chain=True)
            os.register_at_fork(after_in_child=self._restore_in_child)
        self._show_unraisable, sys.unraisablehook = sys.unraisablehook, self._hear_unraisable
        hear_requests(self._stack)
        unblock_signals()

    def _receive(self, number: int, _: object) -> None:
        if os.getpid() != self._worker:  # A process that an env has only just forked.
            _die_of(number)
        elif number != END_SIGNAL and self._trainer_outlives(number):
            if number == signal.SIGTERM:  # Or a later crash would be reported with this stack.
                self._stack.truncate(self._stack.seek(0))
        elif number not in self._endings:
            _die_of(number)
        elif self.exiting:
            die_of(signal.SIGTERM)
        else:
            raise Terminated

    def _hear_unraisable(self, lost: sys.UnraisableHookArgs) -> None:
        """Python drops what a finalizer raises, so a signal that landed in one is sent again."""
        if lost.exc_type is Terminated:
            threading.Timer(0.01, ask_to_end, (self._worker,)).start()
        else:
            self._show_unraisable(lost)

    def _trainer_outlives(self, number: int) -> bool:
        # Asked now as well, since trainers often set their handlers after building the envs.
        alive = os.getppid() == self._parent
        return alive and (number in self._handled or outlives(self._trainer, number))

    def _restore_in_child(self) -> None:
        """Undo the handlers in an env's fork, whose stack would be reported as the worker's."""
        if os.getppid() == self._worker:
            self.stop()
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def stop(self) -> None:
        faulthandler.disable()
        if STACK_SIGNAL is not None:
            for number in (STACK_SIGNAL, *self._endings):
                faulthandler.unregister(number)
        for number in self._caught:
            if number in self._endings or signal.getsignal(number) == self._receive:
                signal.signal(number, signal.SIG_DFL)


def _adopt(settings: WorkerSettings, marker: str) -> None:
    """Take on the environment variables, folder, import path, CPUs and priority in `settings`."""
    for name in os.environ.keys() - settings.environ.keys():
        del os.environ[name]
    os.environ.update(settings.environ.items() - os.environ.items())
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


def _die_of(number: int) -> None:
    _flush_output()
    die_of(number)
