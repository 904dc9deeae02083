"""Priorities, process groups, and the marks by which descendants are found."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Callable

from vecenv.system.files import memory_file

if sys.platform == "win32":
    from vecenv.system import windows

at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)


def parent_may_be(pid: int) -> bool:
    """Whether `pid` is still this process's parent. Windows cannot tell, and always says yes."""
    return os.name == "nt" or os.getppid() == pid


def may_have_children() -> bool:
    """False if this process surely has no child. Unlike psutil, this reads no process table."""
    if hasattr(os, "waitid"):
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def run_in_a_fork(function: Callable[[], bytes]) -> bytes:
    """Run a function in a fork, and return its result, or empty bytes if it fails."""
    if not hasattr(os, "fork"):
        raise OSError("that needs fork(), which this system lacks")
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        with open(writing, "wb", 0) as answer, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of other threads, whose locks the child never takes.
            if not (child := os.fork()):
                try:
                    answer.write(function())
                finally:
                    os._exit(0)
        try:
            return pipe.read()
        finally:
            with contextlib.suppress(ChildProcessError):  # The program may reap its own.
                os.waitpid(child, 0)


def set_priority(nice: int) -> None:
    """Set this process's nice value. An error names the option `nice=`."""
    if not hasattr(os, "setpriority"):
        raise OSError("This system has no nice values; leave nice= out.")
    try:
        os.setpriority(os.PRIO_PROCESS, 0, nice)
    except PermissionError:
        raise PermissionError(
            f"nice={nice} is a higher priority than this user may take."
        ) from None


def lead_process_group() -> None:
    """Leave the terminal's process group, and give this process's children one to be found by.

    Not a new session: Linux schedules each session as a group, which defeats `yield_cpu`.
    """
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
        # A terminal stops a whole background group when one member, such as ffmpeg, touches it.
        for number in (signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        with open(os.devnull, "rb") as nothing:
            if nothing.fileno() != 0 and os.isatty(0):
                os.dup2(nothing.fileno(), 0)


def process_group(pid: int) -> int | None:
    """The group of a process, or None on a system that has no groups."""
    return os.getpgid(pid) if hasattr(os, "getpgid") else None


def own_session() -> int:
    """This process's session, or 0 on a system that has no sessions."""
    return os.getsid(0) if hasattr(os, "getsid") else 0


def is_detached(pid: int, session: int, is_orphan: bool) -> bool:
    """Whether a process that began in `session` has become a daemon.

    Windows doesn't tell how a process was started. There it is one whose starter has gone.
    """
    return os.getsid(pid) != session if hasattr(os, "getsid") else is_orphan


def reserve_pid(pid: int, owner: object) -> bool:
    """Keep a pid from being reused while `owner` lives. Returns False if the system cannot."""
    if sys.platform == "win32":
        windows.reserve_pid(pid, owner)
    return sys.platform == "win32"


def hold_marker(marker: str) -> None:
    """Open a descriptor by which `markers_held` knows this process's forks."""
    memory_file(marker)


def markers_held(pid: int, prefix: str) -> set[str]:
    """The markers starting with `prefix` that a process holds."""
    found = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{pid}/fd/{fd}")
                if target.startswith(f"/memfd:{prefix}"):
                    found.add(target.removeprefix("/memfd:").split()[0])
    return found
