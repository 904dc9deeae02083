"""The file that holds a snapshot: entries by key, and the large data that their pickles refer to.

The part that a recording may hold comes first. What only workers get follows it, and of two
entries with one key the later counts.
"""

import io
import mmap
import os
import pickle
import struct
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from vecenv.system.files import ScratchFile, map_file, write_all

Key = tuple[str, ...]
Span = tuple[int, int]
"""An offset and a length."""
Registrations = dict[str, bytes | str]
"""Each Gymnasium id's pickled spec, or the reason why it has none."""

# The file starts with the span of the latest entry, and each entry with that of the one before.
_SPAN = struct.Struct("<QQ")
_ALIGNMENT = 64


class Address(NamedTuple):
    """Where a process on this machine finds a store."""

    path: str
    live: bool
    """False for a copy, whose script is on another machine or has ended."""


class Recipe(NamedTuple):
    """How to build envs as the parent would."""

    factories: dict[int, bytes]
    """By env, its pickled factory. The dict is empty for forks, which inherit the factories."""
    registrations: Registrations
    store: Address | bytes | None = None
    """What the pickles refer to: the store's address, or in a recording or for Ray its bytes."""


class SharedSpan(NamedTuple):
    """Memory that the parent shares, as a part of the file behind it."""

    path: str
    offset: int
    size: int
    writable: bool

    @property
    def key(self) -> Key:
        return ("region", *map(str, self))


class Store:
    """The writing end of a store. It starts empty, or with the `contents` of another as `copy`."""

    def __init__(self, copy: bytes | None = None) -> None:
        self._data = ScratchFile()
        self.paths_on_disk = [self._data.path] if self._data.on_disk else []
        self.address = Address(self._data.path, live=copy is None)
        self.append(copy or bytes(_SPAN.size))

    def append(self, data: bytes | memoryview) -> Span:
        """Add raw data, and return where it lies."""
        return _append(self._data.file, data)

    def publish(self, key: Key, value: object) -> Span:
        """Add an entry that a `Reader` will have under `key`."""
        return _publish(self._data.file, key, value)

    def end_recorded_part(self, recipe: Recipe) -> None:
        """Recordings will hold `recipe` and what is stored so far, and nothing later."""
        last = self.publish(("end",), None)
        self.publish(("recorded",), pickle.dumps((recipe, last)))

    def contents(self) -> bytes:
        self._data.file.seek(0)
        return self._data.file.read()

    def close(self) -> None:
        self._data.close()


class Reader:
    """The reading end. It holds no descriptor or lock, so an env's threads and forks may use it."""

    def __init__(self, address: Address) -> None:
        self.path, self.live = address
        with open(self.path, "rb") as file:
            self.entries = _entries(file)
        self.size = os.path.getsize(self.path)

    def map(self, spans: Sequence[Span]) -> list[memoryview]:
        """Map these parts copy on write: pages are held once, and a caller's writes are private."""
        first = min(offset for offset, _ in spans)
        start = first - first % mmap.ALLOCATIONGRANULARITY
        size = min(max(offset + length for offset, length in spans), self.size) - start
        memory = memoryview(map_file(self.path, size, start, mmap.ACCESS_COPY)).cast("B")
        return [memory[offset - start : offset - start + length] for offset, length in spans]


_reader: Reader | None = None


def connect(address: Address) -> Reader:
    """Open the store from which this process will load everything."""
    global _reader
    _reader = Reader(address)
    return _reader


def reader() -> Reader:
    """The store that `connect` opened."""
    assert _reader is not None, "A worker connects before it loads anything."
    return _reader


def for_a_recording(address: Address) -> Recipe:
    """The recipe for a recording, with the present contents of any shared memory in it."""
    with open(address.path, "rb") as file:
        recipe, last = pickle.loads(_entries(file)["recorded",])
        file.seek(0)
        copy = io.BytesIO(file.read(sum(last)))
    copy.write(_SPAN.pack(*last))
    for region in _entries(copy).values():
        if isinstance(region, SharedSpan):
            with open(region.path, "rb") as file:
                file.seek(region.offset)
                _publish(copy, ("copy", *region.key), _append(copy, file.read(region.size)))
    return Recipe(recipe.factories, recipe.registrations, copy.getvalue())


def _entries(file: IO[bytes]) -> dict[Key, Any]:
    entries: dict[Key, Any] = {}
    file.seek(0)
    offset, length = _SPAN.unpack(file.read(_SPAN.size))
    while offset:
        file.seek(offset)
        entry = file.read(length)
        key, value = pickle.loads(entry[_SPAN.size :])
        # In a recording of version 2, the key of a module's summary has further parts.
        entries.setdefault(key[:2] if key[0] == "module" else key, value)
        offset, length = _SPAN.unpack_from(entry)
    return entries


def _append(file: IO[bytes], data: bytes | memoryview) -> Span:
    end = file.seek(0, os.SEEK_END)
    offset = file.seek(end + -end % _ALIGNMENT)
    write_all(file, data)
    return offset, memoryview(data).nbytes


def _publish(file: IO[bytes], key: Key, value: object) -> Span:
    file.seek(0)
    span = _append(file, file.read(_SPAN.size) + pickle.dumps((key, value)))
    file.seek(0)
    file.write(_SPAN.pack(*span))
    return span
