"""Calls that differ between operating systems. Each degrades where Linux's form is missing."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

LINUX = sys.platform == "linux"
SHM_DIR = "/dev/shm" if LINUX else None
CAN_PIN = hasattr(os, "sched_setaffinity")

# Asks a worker for its stack. A real-time signal, since schedulers and envs use SIGUSR1 and 2.
STACK_SIGNAL: int | None = signal.SIGRTMIN + 5 if LINUX else getattr(signal, "SIGUSR2", None)

yield_cpu: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))

if LINUX:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def allowed_cpus() -> list[int]:
    """The CPUs that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if CAN_PIN else list(range(os.cpu_count() or 1))


def pin(cpus: Iterable[int]) -> None:
    if CAN_PIN:
        os.sched_setaffinity(0, cpus)


def may_have_children() -> bool:
    """A quick look, where psutil's reads every process on the machine. It reaps nothing."""
    if hasattr(os, "waitid"):
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def set_priority(nice: int) -> None:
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
    return os.getpgid(pid) if hasattr(os, "getpgid") else None


def has_vanished(pid: int) -> bool:
    """Whether a child was reaped. Every worker is checked often, and psutil would be slow."""
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except OSError:
        return True
    return False


def spare_descriptors() -> float:
    """How many more files this process may open."""
    if not LINUX:
        return float("inf")
    return os.sysconf("SC_OPEN_MAX") - len(os.listdir("/proc/self/fd"))


def hold_marker(marker: str) -> None:
    """Open a descriptor by which `holds_marker` knows this process's forks."""
    if hasattr(os, "memfd_create"):
        os.memfd_create(marker)


def holds_marker(pid: int, prefix: str) -> set[str]:
    """The markers starting with `prefix` that a process holds."""
    found = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{pid}/fd/{fd}")
                if target.startswith(f"/memfd:{prefix}"):
                    found.add(target.removeprefix("/memfd:").split()[0])
    return found


def is_unused(path: str) -> bool:
    """Whether it is certain that no process, even in another container, has opened or mapped it."""
    if not LINUX:
        return False
    import fcntl

    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb", 0) as file:
            # A broken lease sends a signal, and the default one would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)  # Granted only to a sole user.
    except OSError:
        return False
    return True


def map_file(path: str, size: int, offset: int = 0) -> Any:
    """Map part of a file, shared and writable, for as long as the result is referenced.

    On Linux the mapping holds no descriptor. Python's `mmap` keeps one, which would count against
    `ulimit -n` and outlive `close()` for as long as the caller keeps an observation.
    """
    with open(path, "r+b", buffering=0) as file:
        if not LINUX:
            return mmap.mmap(file.fileno(), size, offset=offset)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, access, mmap.MAP_SHARED, file.fileno(), offset)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), f"Cannot map {size} bytes of {path}")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memory


def reserve(path: str, offset: int, size: int) -> None:
    """Back part of a file with real pages: a full disk is then an OSError, not a later SIGBUS."""
    with open(path, "r+b", buffering=0) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), offset, size)
        elif os.fstat(file.fileno()).st_size < offset + size:
            file.truncate(offset + size)


class ScratchFile:
    """An empty file that other processes can open by `path`; in memory, where that is possible."""

    def __init__(self) -> None:
        # /proc belongs to root for a process that changed its user, and is then closed to workers.
        self.on_disk = not (
            hasattr(os, "memfd_create") and os.stat("/proc/self/fd").st_uid == os.geteuid()
        )
        if self.on_disk:
            fd, self.path = tempfile.mkstemp(prefix="vecenv")
        else:
            fd = os.memfd_create("vecenv")
            self.path = f"/proc/{os.getpid()}/fd/{fd}"
        self.file = open(fd, "r+b", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self.file.close()
        if self.on_disk:
            with contextlib.suppress(OSError):
                os.unlink(self.path)


def block_interrupts(block: bool) -> None:
    """Block or unblock SIGINT in this thread. A child process inherits the setting."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK if block else signal.SIG_UNBLOCK, {signal.SIGINT})


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Hold Ctrl-C back until a short piece of work that must not be torn is over."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
