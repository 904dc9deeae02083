"""Which of this process's memory is shared with others, and how they can reach it."""

import contextlib
import os
from typing import NamedTuple

from vecenv.system.files import LINUX


class Mapping(NamedTuple):
    """One shared mapping of this process, as /proc/self/maps lists it."""

    start: int
    stop: int
    writable: bool
    offset: int
    inode: int
    path: str

    @property
    def transient(self) -> bool:
        """Whether its file has no name, or one that is unlikely to outlast this process."""
        return self.path.endswith(" (deleted)") or self.path.startswith("/dev/shm/")

    def reopen(self) -> int | None:
        """A new descriptor of its file, if that has a name or this process still has it open."""
        for path in (self.path, *(f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))):
            with contextlib.suppress(OSError):
                if os.stat(path).st_ino == self.inode and os.path.realpath(path) == self.path:
                    return os.open(path, os.O_RDONLY)
        return None


class Mappings:
    """This process's shared mappings, read once, at the first use. Only Linux lists them."""

    known = LINUX
    """Whether this system lists mappings. If not, `at` finds none."""

    def __init__(self) -> None:
        self._shared: list[Mapping] | None = None

    def at(self, address: int) -> Mapping | None:
        """The shared mapping in which an address lies, or None if that memory is private."""
        if self._shared is None:
            self._shared = _read() if self.known else []
        return next((each for each in self._shared if each.start <= address < each.stop), None)


def _read() -> list[Mapping]:
    with open("/proc/self/maps", "rb") as maps:
        lines = [os.fsdecode(line).rstrip("\n").split(None, 5) for line in maps if b"s " in line]
    shared = []
    for span, access, offset, _, inode, *name in lines:
        path = "".join(name)
        # Not a batch of observations that vecenv lent, or a GPU's pinned memory: those are values.
        is_value = path.startswith(("/dev/shm/vecenv_", "/memfd:vecenv", "/dev/nvidia"))
        if access.endswith("s") and not is_value:
            start, stop = (int(address, 16) for address in span.split("-"))
            shared.append(Mapping(start, stop, "w" in access, int(offset, 16), int(inode), path))
    return shared
