"""The side channel, for whatever doesn't fit in the shared arrays.

It is a file and not a pipe. A write of any size never waits for the reader, so the two sides cannot
block each other, and a read that Ctrl-C interrupted can simply be repeated.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

from vecenv.pickling import dumps

Parcel = tuple[int, int]
"""An offset and a length. A length of 0 means nothing."""
NOTHING: Parcel = (0, 0)


class Mailbox:
    """Carries messages one way. Each has a number, and its space is reused once it was read."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._unread: list[tuple[int, int, int]] = []  # Offset, length and number, by offset.

    def put(self, message: Any, number: int, first_unread: int) -> Parcel:
        data = memoryview(dumps(message))
        unread = [entry for entry in self._unread if entry[2] >= first_unread]
        offset = 0
        for start, length, _ in unread:
            if offset + len(data) <= start:
                break
            offset = start + length
        self._unread = sorted([*unread, (offset, len(data), number)])
        self._file.seek(offset)
        written = 0
        while written < len(data):
            written += self._file.write(data[written:])
        return offset, written

    def get(self, offset: int, length: int) -> Any:
        self._file.seek(offset)
        data = self._file.read(length)
        while len(data) < length:  # One read ends at 2 GiB.
            more = self._file.read(length - len(data))
            if not more:
                raise EOFError("A message in vecenv's side channel was cut short.")
            data += more
        return pickle.loads(data)


class LocalMailbox(Mailbox):
    """Hands messages over as they are, within one process."""

    def __init__(self) -> None:
        self._messages: dict[int, Any] = {}

    def put(self, message: Any, number: int, first_unread: int) -> Parcel:
        self._messages = {n: kept for n, kept in self._messages.items() if n >= first_unread}
        self._messages[number] = message
        return number, 1

    def get(self, offset: int, length: int) -> Any:
        return self._messages[offset]
