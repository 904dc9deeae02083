"""Shared, mapped and scratch files."""

import contextlib
import ctypes
import importlib
import mmap
import os
import sys
import tempfile
import weakref
from typing import IO, Any

LINUX, POSIX = sys.platform == "linux", os.name == "posix"
SHM_DIR = "/dev/shm" if LINUX else None
SEGMENT, SEMAPHORE = "shm:", "sem:"  # Before the name of one that is not a file, as on macOS.

if POSIX:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_MAP_FIXED = 0x10  # On Linux, macOS and the BSDs. Python doesn't export it.
_MFD_CLOEXEC = 1


def spare_descriptors() -> float:
    """How many more files this process may open."""
    if not LINUX:
        return float("inf")
    return os.sysconf("SC_OPEN_MAX") - len(os.listdir("/proc/self/fd"))


def unlink(path: str) -> None:
    """Remove a file, or a segment or semaphore whose name begins with `SEGMENT` or `SEMAPHORE`."""
    if path.startswith(SEGMENT):
        importlib.import_module("_posixshmem").shm_unlink(path.removeprefix(SEGMENT))
    elif path.startswith(SEMAPHORE):
        importlib.import_module("_multiprocessing").sem_unlink(path.removeprefix(SEMAPHORE))
    else:
        os.unlink(path)


def map_file(path: str, size: int, offset: int = 0, access: int = mmap.ACCESS_WRITE) -> Any:
    """Map part of a file, for as long as the result is referenced.

    Except on Windows, the mapping holds no descriptor. Python's `mmap` keeps one, which would count
    against `ulimit -n` and outlive `close()` for as long as the caller keeps an observation.
    """
    with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb", buffering=0) as file:
        if not POSIX:
            return mmap.mmap(file.fileno(), size, offset=offset, access=access)
        return map_descriptor(file.fileno(), size, offset, access)


def map_descriptor(fd: int, size: int, offset: int = 0, access: int = mmap.ACCESS_WRITE) -> Any:
    """`map_file` for an open file, which may be closed afterwards. Not for Windows."""
    protection = mmap.PROT_READ | (0 if access == mmap.ACCESS_READ else mmap.PROT_WRITE)
    sharing = mmap.MAP_PRIVATE if access == mmap.ACCESS_COPY else mmap.MAP_SHARED
    address = _libc.mmap(None, size, protection, sharing, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), f"Cannot map {size} bytes of a file")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memory


def make_private(address: int, contents: bytes) -> None:
    """Replace shared pages, from a page boundary on, with private ones that hold `contents`."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if (
        _libc.mmap(address, len(contents), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        != address
    ):
        raise OSError(ctypes.get_errno(), f"Cannot map {len(contents)} bytes")
    ctypes.memmove(address, contents, len(contents))


def write_all(file: IO[bytes], data: bytes | memoryview) -> None:
    """Write all of `data` to an unbuffered file, where a single write ends at 2 GiB."""
    left = memoryview(data).cast("B")
    while left:
        left = left[file.write(left) :]


def text_of(path: str | os.PathLike[str]) -> str:
    """The stripped text of a file in /proc or /sys, or "" if it cannot be read."""
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read().strip()
    return ""


def descriptor_path(descriptor: int) -> str:
    """The path by which another process can open a file that this one has open, on Linux."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def reserve(path: str, offset: int, size: int) -> None:
    """Back part of a file with real pages: a full disk is then an OSError, not a later SIGBUS."""
    with open(path, "r+b", buffering=0) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), offset, size)
        elif os.fstat(file.fileno()).st_size < offset + size:
            file.truncate(offset + size)


def memory_file(name: str) -> int | None:
    """The descriptor of a new file that lies in no folder, where the system has those.

    Not `os.memfd_create`, which conda's builds of Python lack.
    """
    create = getattr(_libc, "memfd_create", None) if LINUX else None
    descriptor = create(name.encode(), _MFD_CLOEXEC) if create else -1
    return descriptor if descriptor >= 0 else None


class ScratchFile:
    """An empty file that other processes can open by `path`; in memory, where that is possible."""

    def __init__(self) -> None:
        # /proc belongs to root for a process that changed its user, and is then closed to workers.
        usable = LINUX and os.stat("/proc/self/fd").st_uid == os.geteuid()
        fd = memory_file("vecenv") if usable else None
        self.on_disk = fd is None
        if fd is None:
            fd, self.path = tempfile.mkstemp(prefix="vecenv")
        else:
            self.path = descriptor_path(fd)
        self.file = open(fd, "r+b", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self.file.close()
        if self.on_disk:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
