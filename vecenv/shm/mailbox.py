"""Carries pickled messages one way, for whatever doesn't fit in the shared arrays.

A mailbox is a file and not a pipe. A write of any size never waits for the reader, so the two sides
cannot block each other, and a read that Ctrl-C interrupted can simply be repeated.
"""

import io
import math
import pickle
from typing import Any, NamedTuple

from vecenv.pickling import dumps

LARGE_BYTES = 1 << 16
"""A file that has grown beyond this is cut back, once `_PATIENCE` entries have done without it."""
_PATIENCE = 8
_HUGE_BYTES = 1 << 24  # The space of such a message is given back as soon as it has been read.


class _Run(NamedTuple):
    """Adjacent messages: their bytes, and the lowest and highest of their numbers."""

    start: int
    stop: int
    first: int
    last: int


class Mailbox:
    """Each message has the number of its entry in a ring. Its space is reused once it was read."""

    def __init__(self, file: io.FileIO) -> None:
        self.trim_after = math.inf
        """`trim` has work to do once the entry with this number has been read."""
        self._file = file
        self._unread: list[_Run] = []  # By offset.

    def put(self, message: object, number: int, first_unread: int) -> tuple[int, int]:
        """Write a message, and return its offset and length for the reader."""
        data = memoryview(dumps(message))
        offset = self._allocate(len(data), number, first_unread)
        if offset + len(data) > LARGE_BYTES:
            self.trim_after = number + (0 if len(data) > _HUGE_BYTES else _PATIENCE)
        self._file.seek(offset)
        written = 0
        while written < len(data):
            written += self._file.write(data[written:])
        return offset, written

    def trim(self, first_unread: int) -> None:
        """Give back the space of large messages that have been read. For the writer to call."""
        if first_unread > self.trim_after:
            ends = [run.stop for run in self._unread if run.last >= first_unread]
            self._file.truncate(max(ends, default=0))
            self.trim_after = math.inf

    def _allocate(self, length: int, number: int, first_unread: int) -> int:
        """The offset of the first gap that is long enough.

        Starting again at 0 whenever all was read would not do: a pool's reader may never catch up.
        """
        runs = [run for run in self._unread if run.last >= first_unread]
        offset = place = 0
        for run in runs:
            if offset + length <= run.start:
                break
            offset, place = run.stop, place + 1
        # Joining keeps the list short while thousands of messages wait. A run that the reader has
        # begun takes no more, or it might never be freed.
        if place and (before := runs[place - 1]).first >= first_unread:
            runs[place - 1] = before._replace(stop=offset + length, last=number)
        else:
            runs.insert(place, _Run(offset, offset + length, number, number))
        self._unread = runs
        return offset

    def get(self, offset: int, length: int) -> Any:
        """Read the message for which `put` returned this offset and length."""
        self._file.seek(offset)
        data = self._file.read(length)
        while len(data) < length:  # One read ends at 2 GiB.
            more = self._file.read(length - len(data))
            if not more:
                raise EOFError("A message in vecenv's side channel was cut short.")
            data += more
        return pickle.loads(data)
