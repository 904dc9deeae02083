"""A template: an idle fork that keeps a process as it was at one moment, and starts others from it.

The processes that it starts are its own children. So it tells their exit codes, and reaps them.
"""

import contextlib
import gc
import math
import multiprocessing.connection
import multiprocessing.reduction
import multiprocessing.util
import os
import pickle
import signal
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import psutil

from vecenv.errors import VecEnvError
from vecenv.system.clock import running_time
from vecenv.system.health import DeadlockDetector, is_alive
from vecenv.system.processes import at_fork, lead_process_group
from vecenv.system.signals import deferred_interrupts
from vecenv.system.spawning import (
    Interpreter,
    Process,
    pickling_for,
    starting,
    unlock_resource_tracker,
)

T = TypeVar("T")

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 2.0
_OF_THREADS = r".*use of fork\(\) may lead to deadlocks"  # Python's warning, from 3.12 on.

_connections: "weakref.WeakSet[multiprocessing.connection.Connection]" = weakref.WeakSet()
"""This process's ends of templates' pipes. Forks close them, or no template would see EOF."""
_children: dict[int, Process] = {}
"""In a template, the processes that it has started and not yet reaped."""


class TemplateLost(VecEnvError):
    """The template has died or is stuck."""


class Template:
    """An idle fork of this process, made now. Each function that is run in it is given `held`."""

    def __init__(self, held: object) -> None:
        self._connection, theirs = multiprocessing.connection.Pipe()
        _connections.add(self._connection)
        self._lock, self._asked = threading.RLock(), 0
        # A deadlock is found and dealt with. The filter matches no fork but the one below.
        warnings.filterwarnings("ignore", _OF_THREADS, DeprecationWarning, __name__)
        owner = os.getpid()
        with theirs, starting():
            if not (pid := os.fork()):
                _serve(theirs, held, owner)
            self._process = psutil.Process(pid)
            self.close: Callable[[], object] = multiprocessing.util.Finalize(
                self, _dismiss, (self._process, self._connection), exitpriority=10
            )

    def run(self, function: Callable[..., T], *arguments: object, timeout: float = math.inf) -> T:
        """Return or raise what `function(held, *arguments)` does in the template.

        Raises:
            TemplateLost: The template has died, deadlocked or exceeded `timeout` seconds.
        """
        with self._lock:
            self._asked += 1  # The answer to a request that Ctrl-C broke off is skipped.
            detector, deadline = DeadlockDetector(self._process.pid), running_time() + timeout
            with self._talking():
                self._connection.send((self._asked, function, arguments))
            while True:
                if self._connection.poll(_POLL_SECONDS):
                    with self._talking():
                        number, result, error = self._connection.recv()
                    if number == self._asked and error is not None:
                        raise error
                    if number == self._asked:
                        return result
                elif detector.is_deadlocked() or running_time() > deadline:
                    raise TemplateLost("a fork of the script deadlocked")
                else:
                    with contextlib.suppress(psutil.Error):
                        self._process.resume()  # Somebody may have stopped it.

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        with deferred_interrupts():  # Or half a message would stay in the pipe.
            try:
                yield
            except (EOFError, OSError):
                raise TemplateLost(
                    f"the fork that kept the script as it was (pid {self._process.pid}) has died"
                ) from None

    def start(
        self, target: Callable, arguments: tuple, name: str, interpreter: Interpreter | None
    ) -> Process:
        """Have the template start a process that runs `target(*arguments)`.

        Without an `interpreter` that is a fork, and `target` gets `held` as a further argument.
        """
        with pickling_for(self):
            call = bytes(multiprocessing.reduction.ForkingPickler.dumps((target, arguments)))
        with self._lock, deferred_interrupts():
            pid = self.run(_start, call, name, interpreter)
            with self._talking():
                sentinel = multiprocessing.reduction.recv_handle(self._connection)
            return _Grandchild(self, name, pid, sentinel)


class _Grandchild(Process):
    """The parent's handle on a process that its template started."""

    def __init__(self, template: Template, name: str, pid: int, sentinel: int) -> None:
        super().__init__(int, (), name, None)
        self._template: Template | None = template
        self._process = psutil.Process(pid)
        self._popen, self._sentinel = _Handle(self, pid), sentinel
        self._close_sentinel = multiprocessing.util.Finalize(self, os.close, (sentinel,))

    def has_ended(self) -> bool:
        if not self._ended and not is_alive(self._process):
            self._code = self._ask(_exit_code)
            self._ended = True
        return self._ended

    def note_lost(self) -> None:
        self._ended = True

    def reap(self) -> None:
        self.join(0.5)
        if self.has_ended():
            self._ask(_reap)
            self._template = None
            self._close_sentinel()

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.send_signal(number)

    def _ask(self, function: Callable[[object, int], T]) -> T | None:
        with contextlib.suppress(TemplateLost):
            return self._template.run(function, self._process.pid) if self._template else None
        return None


class _Handle:
    """What multiprocessing's `is_alive`, `exitcode`, `join` and `kill` need of a `Popen`."""

    def __init__(self, process: _Grandchild, pid: int) -> None:
        self._process, self.pid = weakref.proxy(process), pid

    def poll(self) -> int | None:
        if not self._process.has_ended():
            return None
        code = self._process.exit_code()
        return 255 if code is None else code  # Lost, as after the death of a fork server.

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = math.inf if timeout is None else running_time() + timeout
        while (code := self.poll()) is None and running_time() < deadline:
            time.sleep(0.002)
        return code

    def kill(self) -> None:
        self._process.send_signal(signal.SIGKILL)


def _dismiss(process: psutil.Process, connection: multiprocessing.connection.Connection) -> None:
    connection.close()
    with contextlib.suppress(psutil.Error, ChildProcessError):  # The program may reap its own.
        process.kill()
        os.waitpid(process.pid, 0)


# The rest runs in the template.


def _serve(connection: multiprocessing.connection.Connection, held: object, owner: int) -> NoReturn:
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        lead_process_group()
        unlock_resource_tracker()
        # A collection would copy every page that it visits, and finalize the owner's garbage.
        gc.freeze()
        warnings.filterwarnings("ignore", _OF_THREADS, DeprecationWarning)
        _connections.add(connection)
        _children.clear()
        while os.getppid() == owner:
            if not connection.poll(_IDLE_SECONDS):
                continue
            number, function, arguments = connection.recv()
            try:
                result = function(held, *arguments)
            except Exception as error:
                connection.send((number, None, error))
            else:
                connection.send((number, result, None))
                if function is _start:
                    sentinel = _children[result].sentinel
                    multiprocessing.reduction.send_handle(connection, sentinel, owner)
    finally:
        os._exit(0)


def _start(held: object, call: bytes, name: str, interpreter: Interpreter | None) -> int:
    process = Process(_call, (call,) if interpreter else (call, held), name, interpreter)
    process.start()
    assert process.pid is not None
    _children[process.pid] = process
    return process.pid


def _call(call: bytes, *more: object) -> None:
    target, arguments = pickle.loads(call)
    target(*arguments, *more)


def _exit_code(_: object, pid: int) -> int | None:
    return _children[pid].exit_code() if _children[pid].has_ended() else None


def _reap(_: object, pid: int) -> None:
    if process := _children.pop(pid, None):
        process.reap()


def _close_connections() -> None:
    for connection in list(_connections):
        connection.close()


at_fork(after_in_child=_close_connections)
