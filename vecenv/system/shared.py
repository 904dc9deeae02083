"""How each system names and maps segments and semaphores."""

import contextlib
import ctypes
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from vecenv.system.deleted import reachable, semaphore_path
from vecenv.system.files import POSIX, SEGMENT, SEMAPHORE, SHM_DIR, map_descriptor, map_file


def shared_paths(*things: Any) -> list[str]:
    """The files in /dev/shm behind these semaphores, and behind segments given by name."""
    if not SHM_DIR:
        return []
    segments, semaphores = _names(things)
    return [*(f"{SHM_DIR}/{name}" for name in segments), *map(semaphore_path, semaphores)]


def removables(*things: Any) -> list[str]:
    """Names by which `files.unlink` can remove these semaphores and segments, on any system."""
    if SHM_DIR or not POSIX:
        return shared_paths(*things)
    segments, semaphores = _names(things)
    return [f"{SEGMENT}/{name}" for name in segments] + [SEMAPHORE + name for name in semaphores]


def _names(things: tuple[Any, ...]) -> tuple[list[str], list[str]]:
    semaphores = [getattr(getattr(thing, "_semlock", None), "name", None) for thing in things]
    return [thing for thing in things if isinstance(thing, str)], [*filter(None, semaphores)]


def map_segment(name: str, size: int, create: bool) -> tuple[Any, SharedMemory | None]:
    """Map a segment, and return its buffer and the object that can unlink its name, if any.

    The buffer stays mapped while any view of it lives. Views of `SharedMemory.buf` itself would
    dangle, or make its close() fail.
    """
    if SHM_DIR:
        made = SharedMemory(name, True, size) if create else None
        if made:
            made.close()
        return map_file(reachable(f"{SHM_DIR}/{name}"), size), made
    shared = SharedMemory(name, create, size)
    if POSIX:
        with contextlib.closing(shared):
            return map_descriptor(shared._fd, size), shared  # type: ignore[attr-defined]
    assert shared.buf is not None
    address = ctypes.addressof(ctypes.c_ubyte.from_buffer(shared.buf))
    mapping: Any = (ctypes.c_ubyte * size).from_address(address)
    mapping.owner = shared
    return mapping, shared
