"""The side channel, for whatever doesn't fit in the shared arrays.

It is a file and not a pipe. A write of any size never waits for the reader, so the two sides cannot
block each other, and a read that Ctrl-C interrupted can simply be repeated.
"""

import io
import math
import pickle
from collections import OrderedDict
from typing import Any, NamedTuple

from vecenv.pickling import dumps

Parcel = tuple[int, int]
"""An offset and a length. A length of 0 means nothing."""
NOTHING: Parcel = (0, 0)

LARGE_BYTES = 1 << 16
"""The space of a larger message is given back, and not kept for the next."""
HUGE_BYTES = 1 << 24
"""That of a larger one still is given back as soon as it has been read."""
_PATIENCE = 8  # So many later numbers without another such message show that it was not the rule.


class _Run(NamedTuple):
    """Adjacent messages: their bytes, and the lowest and highest of their numbers."""

    start: int
    stop: int
    first: int
    last: int


class Mailbox:
    """Carries messages one way. Each has a number, and its space is reused once it was read."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._unread: list[_Run] = []  # By offset.
        self._trim_at = math.inf

    def put(self, message: Any, number: int, first_unread: int) -> Parcel:
        data = memoryview(dumps(message))
        offset = self._allocate(len(data), number, first_unread)
        if offset + len(data) > LARGE_BYTES:
            self._trim_at = number + (0 if len(data) > HUGE_BYTES else _PATIENCE)
        self._file.seek(offset)
        written = 0
        while written < len(data):
            written += self._file.write(data[written:])
        return offset, written

    def trim(self, first_unread: int) -> None:
        """The writer calls this now and then."""
        if first_unread > self._trim_at:
            ends = [run.stop for run in self._unread if run.last >= first_unread]
            self._file.truncate(max(ends, default=0))
            self._trim_at = math.inf

    def _allocate(self, length: int, number: int, first_unread: int) -> int:
        """The first gap that is long enough."""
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
        self._messages: OrderedDict[int, Any] = OrderedDict()

    def put(self, message: Any, number: int, first_unread: int) -> Parcel:
        self.trim(first_unread)
        self._messages[number] = message
        return number, 1

    def trim(self, first_unread: int) -> None:
        while self._messages and (oldest := next(iter(self._messages))) < first_unread:
            del self._messages[oldest]

    def get(self, offset: int, length: int) -> Any:
        return self._messages[offset]
