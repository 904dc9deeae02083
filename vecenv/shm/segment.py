"""Named blocks of shared memory, and arrays laid out in them."""

import contextlib
import errno
import math
import mmap
import shutil
from collections.abc import Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np

from vecenv.errors import VecEnvError
from vecenv.shm.widths import WORD, check_fits
from vecenv.system.deleted import reachable, recreate_if_missing
from vecenv.system.files import SHM_DIR, reserve
from vecenv.system.shared import map_segment

CACHE_LINE = 64
_FOLDER_ERRORS = (errno.ENOSPC, errno.EROFS, errno.EACCES, errno.ENOENT, errno.ENOSYS)


class Region(NamedTuple):
    """Where an array lies in a segment. Its first axis is the env."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def view(self, memory: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


class Layout:
    """Places arrays one after another, each on a cache line of its own."""

    def __init__(self) -> None:
        self.size = CACHE_LINE
        self.regions: list[Region] = []

    def add(self, shape: tuple[int, ...], dtype: Any) -> Region:
        region = Region(self.size, shape, np.dtype(dtype))
        self.size += -(-shape[0] * region.row_bytes // CACHE_LINE) * CACHE_LINE
        check_fits("The size of the shared arrays", self.size, WORD)
        self.regions.append(region)
        return region


class Segment:
    """A block of memory that stays mapped for as long as any view of `memory` lives.

    Without a name it is private to this process. `create` makes the name, which then lasts until
    `unlink`, because a replacement worker may attach at any time.
    """

    def __init__(self, name: str | None, size: int, *, create: bool = False) -> None:
        self.name = name
        self._shared: SharedMemory | None = None
        self._path = f"{SHM_DIR}/{name}" if name and SHM_DIR else None
        if name is None:
            mapping: Any = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        else:
            with naming_the_folder():
                mapping, self._shared = map_segment(name, size, create)
        self.memory = np.frombuffer(mapping, np.uint8)

    def reserve(self, offset: int, size: int) -> None:
        """Claim the pages of a range. They are placed on the NUMA node of the caller."""
        if self._path and size:
            reserve(reachable(self._path), offset, size)

    def reserve_rows(self, region: Region, envs: range) -> None:
        self.reserve(region.offset + envs.start * region.row_bytes, len(envs) * region.row_bytes)

    def unlink(self) -> None:
        shared, self._shared = self._shared, None
        if shared is not None:
            recreate_if_missing([self._path] if self._path else [])
            with contextlib.suppress(FileNotFoundError):
                shared.unlink()


@contextlib.contextmanager
def naming_the_folder() -> Iterator[None]:
    """Surrounds the making of segments and semaphores, whose own errors name no place."""
    try:
        yield
    except OSError as error:
        if SHM_DIR is None or error.errno not in _FOLDER_ERRORS:
            raise
        raise VecEnvError(
            f"Workers need shared memory, and {SHM_DIR} cannot be used ({error.strerror}). It must "
            "be a writable folder with room to spare (in Docker, see --shm-size). num_workers=0 "
            "does without it."
        ) from error


def free_bytes() -> float:
    """How much more shared memory the system will give."""
    if SHM_DIR is None:
        return math.inf
    usage = shutil.disk_usage(SHM_DIR)
    return usage.free if usage.total else math.inf


def no_room(needed: int) -> VecEnvError:
    return VecEnvError(
        f"These envs need {needed:,} bytes of shared memory, and {SHM_DIR} has "
        f"{free_bytes():,} free. Enlarge it (in Docker, with --shm-size) or use fewer envs."
    )
