"""The one file in which a parent keeps all that it hands over, and the one for workers' questions.

The parent only ever appends. So a question has one answer, for every worker and every restart, and
a copy of the file can stand in for the parent on another machine or in a recording.
"""

import io
import json
import mmap
import os
import pickle
import struct
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from vecenv.system.files import ScratchFile, append, map_file

Key = tuple[str, ...]
Span = tuple[int, int]
"""An offset and a length."""

# The file starts with the span of the latest entry, and each entry with that of the one before.
_SPAN = struct.Struct("<QQ")
_ALIGNMENT = 64
_NAP_SECONDS = 0.001


class Address(NamedTuple):
    data: str
    questions: str | None
    """None for a copy, which nobody adds to."""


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
    """The parent's end. `copy` is the result of another store's `freeze`."""

    def __init__(self, copy: bytes | None = None) -> None:
        self._data, self._questions = files = ScratchFile(), ScratchFile()
        self.paths_on_disk = [file.path for file in files if file.on_disk]
        self.address = Address(self._data.path, None if copy else self._questions.path)
        self._published: set[Key] = set()
        self._answered = 0
        self.append(copy or bytes(_SPAN.size))

    def append(self, data: Any) -> Span:
        return _append(self._data.file, data)

    def publish(self, key: Key, value: Any) -> None:
        if key not in self._published:
            _publish(self._data.file, key, value)
            self._published.add(key)

    def questions(self) -> Iterator[Key]:
        """Those without an answer. One that an exception broke into comes again."""
        file = self._questions.file
        file.seek(self._answered)
        for line in file.readall().split(b"\n")[:-1]:
            if (key := tuple(json.loads(line))) not in self._published:
                yield key
            self._answered += len(line) + 1

    def close(self) -> None:
        self._data.close()
        self._questions.close()


class Reader:
    """A worker's end. It holds no descriptor or lock, so an env's threads and forks may use it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.live = address.questions is not None
        self.entries: dict[Key, Any] = {}
        self._latest = 0
        self._catch_up()

    def ask(self, *key: str) -> Any:
        """The parent's answer, which it gives when it next waits for the envs. Else None."""
        if key not in self.entries and self.address.questions:
            append(self.address.questions, json.dumps(key).encode() + b"\n")
            while key not in self._catch_up():
                time.sleep(_NAP_SECONDS)
        return self.entries.get(key)

    def _catch_up(self) -> dict[Key, Any]:
        with open(self.address.data, "rb") as file:
            latest, length = _SPAN.unpack(file.read(_SPAN.size))
            offset, known = latest, self._latest
            while offset > known:
                file.seek(offset)
                entry = file.read(length)
                self.entries.setdefault(*pickle.loads(entry[_SPAN.size :]))
                offset, length = _SPAN.unpack_from(entry)
        self._latest = latest
        return self.entries

    def map(self, spans: Sequence[Span]) -> list[memoryview]:
        """Copy on write: the pages are held once, and each caller's writes stay its own."""
        first = min(offset for offset, _ in spans)
        start = first - first % mmap.ALLOCATIONGRANULARITY
        size = max(offset + length for offset, length in spans) - start
        memory = memoryview(map_file(self.address.data, size, start, mmap.ACCESS_COPY)).cast("B")
        return [memory[offset - start : offset - start + length] for offset, length in spans]


_reader: Reader | None = None


def connect(address: Address) -> Reader:
    global _reader
    _reader = Reader(address)
    return _reader


def reader() -> Reader:
    assert _reader is not None, "A worker connects before it loads anything."
    return _reader


def freeze(address: Address) -> bytes:
    """A copy of a store, with the present contents of the shared memory that no file outlasts."""
    regions = [value for value in Reader(address).entries.values() if isinstance(value, SharedSpan)]
    with open(address.data, "rb") as file:
        copy = io.BytesIO(file.read())
    for region in regions:
        with open(region.path, "rb") as file:
            file.seek(region.offset)
            _publish(copy, ("copy", *region.key), _append(copy, file.read(region.size)))
    return copy.getvalue()


def _append(file: IO[bytes], data: Any) -> Span:
    end = file.seek(0, os.SEEK_END)
    offset = file.seek(end + -end % _ALIGNMENT)
    left = whole = memoryview(data).cast("B")
    while left:  # One write ends at 2 GiB.
        left = left[file.write(left) :]
    return offset, len(whole)


def _publish(file: IO[bytes], key: Key, value: Any) -> None:
    file.seek(0)
    span = _append(file, file.read(_SPAN.size) + pickle.dumps((key, value)))
    file.seek(0)
    file.write(_SPAN.pack(*span))
