"""Starts a `multiprocessing` process, and leaves the caller's process as it was.

multiprocessing's own start runs the script again, fixes the caller's start method, refuses a
daemonic caller and has no way to give the child variables. Each could be got round only by
changing a global for a moment, which the caller's other threads would see.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing.context
import multiprocessing.process
import multiprocessing.reduction
import multiprocessing.spawn
import multiprocessing.util
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from vecenv.system.processes import at_fork
from vecenv.system.signals import ask_to_end, blocked_signals

_MAIN = """
import sys
try:
    from multiprocessing.spawn import spawn_main
    spawn_main(**{arguments!r})
except Exception:
    import traceback
    with open({report!r}, "a", encoding="utf-8") as report:
        traceback.print_exc(file=report)
    sys.exit(1)
"""
# A fork must not inherit the pipes of a start that another thread is in the middle of.
_starting = threading.Lock()


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Start every process inside this `with` block. The child begins with its signals blocked."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RuntimeError(
            "multiprocessing is running the script again, to start a process that is not "
            "vecenv's. Put the script's work under `if __name__ == \"__main__\":`."
        )
    with _starting, blocked_signals():
        yield


class Interpreter(NamedTuple):
    """What a fresh interpreter is started with."""

    environ: dict[str, str]
    report: str
    """A file for the traceback of an error that comes before the target runs."""
    descriptors: Sequence[int] = ()
    """The descriptors that the child inherits, under the same numbers."""


class Process(multiprocessing.process.BaseProcess):
    """Runs `target` in a fresh `interpreter`, or with None in a fork. Signals start blocked."""

    _start_method = None  # The child's own children start as the caller's would.
    _popen: Any

    def __init__(
        self, target: Callable, args: tuple, name: str, interpreter: Interpreter | None
    ) -> None:
        # Never daemonic, or an env could not start processes. The guardian ends it instead.
        super().__init__(target=target, name=name, args=args, daemon=False)
        self._interpreter = interpreter
        self._ended = False
        self._code: int | None = None

    def start(self) -> None:
        interpreter = vars(self).pop("_interpreter")
        with starting():
            self._popen = _Fresh(self, interpreter) if interpreter else _fork(self)
        self._sentinel = self._popen.sentinel
        self._args = ()  # Its semaphores last as long as they are referenced.

    def terminate(self) -> None:
        if not self.has_ended():
            ask_to_end(self._popen.pid)

    def has_ended(self) -> bool:
        """Whether it has ended. It stays a zombie where possible, so its pid is not reused."""
        if not self._ended:
            try:
                self._code = self._popen.returncode
                if self._code is None:
                    self._code = _poll(self._popen)
                self._ended = self._code is not None
            except ChildProcessError:  # The caller ignores SIGCHLD, or reaps children itself.
                self._ended = True
        return self._ended

    def note_lost(self) -> None:
        """Note that something else has reaped the process, so its pid may be another's."""
        self._ended, self._code = True, self._popen.returncode

    def reap(self) -> None:
        """Reap the process, once it has been killed. Its pid may then be reused."""
        is_lost = self.has_ended() and self._code is None
        if not is_lost and self.exitcode is None:
            self.join(0.5)
        # `close()` would make the objects in `envs.processes` unusable. This is the part of it that
        # closes their pipes.
        finalizer = getattr(self._popen, "finalizer", None)
        if finalizer and self.has_ended():
            finalizer()

    def exit_code(self) -> int | None:
        """The exit code, or None if the process still runs or something else has reaped it."""
        if sys.platform == "win32" and self._code is not None:
            return windows.as_signal(self._code)
        return self._code


def start_detached(
    arguments: Sequence[str], environ: dict[str, str], **keywords: Any
) -> subprocess.Popen:
    """Start a Python that no signal to this process's terminal or job can end."""
    if sys.platform == "win32":
        keywords["creationflags"] = subprocess.CREATE_NO_WINDOW  # A console of its own.
    command = [_direct(sys.executable, environ), *arguments]
    with starting():
        return subprocess.Popen(command, env=environ, start_new_session=True, **keywords)


def start_resource_tracker() -> None:
    """Start multiprocessing's tracker with signals blocked, so that it outlives a job's signal."""
    if sys.platform != "win32":
        from multiprocessing import resource_tracker

        with blocked_signals():
            resource_tracker.ensure_running()


def unlock_resource_tracker() -> None:
    """Free the tracker's lock in a fork, which may have come while another thread held it."""
    if tracker := sys.modules.get("multiprocessing.resource_tracker"):
        tracker._resource_tracker._lock._at_fork_reinit()


@contextlib.contextmanager
def pickling_for(child: object) -> Iterator[None]:
    """Inside this `with` block, multiprocessing's locks and queues can be pickled."""
    before = multiprocessing.context.get_spawning_popen()
    multiprocessing.context.set_spawning_popen(child)  # type: ignore[arg-type]
    try:
        yield
    finally:
        multiprocessing.context.set_spawning_popen(before)


def _fork(process: Process) -> Any:
    from multiprocessing import popen_fork

    return popen_fork.Popen(process)


def _direct(executable: str, environ: dict[str, str]) -> str:
    """The real interpreter behind a Windows venv's python.exe, which would have another pid."""
    if sys.platform == "win32" and executable == sys.executable != sys._base_executable:
        environ["__PYVENV_LAUNCHER__"], executable = executable, sys._base_executable
    return executable


def _run(interpreter: Interpreter, arguments: dict[str, Any], **keywords: Any) -> subprocess.Popen:
    executable = os.fsdecode(multiprocessing.spawn.get_executable())
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    environ = dict(interpreter.environ)
    if sys.flags.ignore_environment:  # The child must still read the hash seed.
        flags = ["-s" if flag == "-I" else flag for flag in flags if flag != "-E"]
        environ = {k: v for k, v in environ.items() if k[:6] != "PYTHON" or k == "PYTHONHASHSEED"}
    code = _MAIN.format(arguments=arguments, report=interpreter.report)
    command = [_direct(executable, environ), *flags, "-c", code, "--multiprocessing-fork"]
    child = subprocess.Popen(command, env=environ, **keywords)
    child.returncode = 0  # Or subprocess would reap it, and take its exit code.
    return child


def _send(popen: object, process: Process, pipe: int) -> None:
    """Write what `spawn_main` reads."""
    preparation = {
        "sys_path": list(sys.path),
        "sys_argv": sys.argv,
        "authkey": multiprocessing.current_process().authkey,
    }
    # Not one that a library has added, such as joblib's "loky".
    if (method := multiprocessing.get_start_method(True)) in ("fork", "spawn", "forkserver"):
        preparation["start_method"] = method
    data = io.BytesIO()
    with pickling_for(popen):
        for part in (preparation, process):
            multiprocessing.reduction.dump(part, data)
    # A child that has died already is reported as any other.
    with contextlib.suppress(BrokenPipeError), open(pipe, "wb", closefd=False) as file:
        file.write(data.getbuffer())


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


if sys.platform == "win32":
    import _winapi
    import msvcrt
    from multiprocessing import popen_spawn_win32

    from vecenv.system import windows

    # Room for all that is sent: with both ends open here, a child's death would not end a write.
    _PIPE_BYTES = 1 << 20

    def _poll(popen: Any) -> int | None:
        return popen.poll()

    class _Fresh(popen_spawn_win32.Popen):
        def __init__(self, process: Process, interpreter: Interpreter) -> None:
            theirs, ours = _winapi.CreatePipe(None, _PIPE_BYTES)
            pipe = msvcrt.open_osfhandle(ours, 0)
            arguments = {"pipe_handle": theirs, "parent_pid": os.getpid()}
            flags = subprocess.CREATE_NEW_PROCESS_GROUP  # Which Ctrl-C doesn't reach.
            self._child = _run(interpreter, arguments, creationflags=flags)
            self.pid, self.returncode = self._child.pid, None
            self.sentinel = self._handle = int(self._child._handle)
            self.finalizer = multiprocessing.util.Finalize(self, _winapi.CloseHandle, (theirs,))
            try:
                _send(self, process, pipe)
            finally:
                os.close(pipe)

else:
    from multiprocessing import popen_spawn_posix, resource_tracker

    def _poll(popen: Any) -> int | None:
        if not hasattr(os, "waitid"):
            pid, status = os.waitpid(popen.pid, os.WNOHANG)
            if pid:
                popen.returncode = os.waitstatus_to_exitcode(status)
            return popen.returncode
        end = os.waitid(os.P_PID, popen.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if end is None:
            return None
        return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status

    class _Fresh(popen_spawn_posix.Popen):
        def __init__(self, process: Process, interpreter: Interpreter) -> None:
            self._interpreter = interpreter
            super().__init__(process)

        def _launch(self, process: Any) -> None:
            tracker = resource_tracker.getfd()
            assert tracker is not None
            # Each side learns of the other's end when a pipe closes.
            self.sentinel, held = os.pipe()
            source, pipe = os.pipe()
            self.finalizer = multiprocessing.util.Finalize(self, _close, ((self.sentinel, pipe),))
            inherited = (tracker, held, source, *self._interpreter.descriptors)
            arguments = {"pipe_handle": source, "tracker_fd": tracker}
            try:
                self.pid = _run(self._interpreter, arguments, pass_fds=inherited).pid
            finally:
                _close((held, source))
            _send(self, process, pipe)


def _unlock_in_child() -> None:
    global _starting
    _starting = threading.Lock()


at_fork(after_in_child=_unlock_in_child)
