"""The in-memory file in which one worker keeps its rollout. The file outlasts the worker.

It holds a header, the arrays, and then pickled notes. The parent reads the arrays once the worker
has replied. A replacement reads it all, and goes on from the last step that was finished.
"""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv.pickling import dumps
from vecenv.shm.segment import CACHE_LINE, Layout, Region
from vecenv.shm.widths import WORD_FORMAT
from vecenv.system.files import map_file, reserve

Key = tuple[Any, ...]
Arrays = dict[Key, np.ndarray]
Forms = dict[Key, tuple[tuple[int, ...], np.dtype]]
"""The shape and dtype of each array."""
Regions = dict[Key, Region]

_TICKET, _PROGRESS, _NOTES_START, _NOTES_END = range(4)  # The words of the header.


class RolloutFile:
    """A worker may die at any point. So a word of the header changes after what it vouches for."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.regions: Regions = {}
        """Where the current rollout's arrays lie."""
        self._memory = np.zeros(CACHE_LINE, np.uint8)
        self._header = self._memory.data.cast(WORD_FORMAT)

    def views(self, regions: Regions) -> Arrays:
        """The arrays at these places."""
        self._map(max(each.offset + each.shape[0] * each.row_bytes for each in regions.values()))
        return {key: region.view(self._memory) for key, region in regions.items()}

    def _map(self, size: int) -> None:
        if size > len(self._memory):
            self._memory = np.frombuffer(map_file(self.path, size), np.uint8)
            self._header = self._memory[:CACHE_LINE].data.cast(WORD_FORMAT)

    def begin(self, ticket: int, forms: Forms) -> Arrays:
        """Make the arrays of the rollout with this ticket, in place of the last one's."""
        layout = Layout()  # It leaves the first cache line free.
        self.regions = {key: layout.add(*form) for key, form in forms.items()}
        if layout.size > len(self._memory):
            reserve(self.path, 0, layout.size)
            self._map(layout.size)
        header = self._header
        header[_PROGRESS], header[_NOTES_START], header[_NOTES_END] = 0, layout.size, layout.size
        header[_TICKET] = ticket
        return self.views(self.regions)

    @property
    def progress(self) -> int:
        """A number that the worker raises as it goes. Setting it needs `begin` or `resume`."""
        return self._header[_PROGRESS]

    @progress.setter
    def progress(self, value: int) -> None:
        self._header[_PROGRESS] = value

    def note(self, value: object) -> None:
        """Keep a value for a replacement."""
        with open(self.path, "r+b") as file:
            file.seek(self._header[_NOTES_END])
            file.write(dumps(value))
            end = file.tell()
        self._header[_NOTES_END] = end

    def resume(self, ticket: int) -> Iterator[Any]:
        """The notes of the rollout with this ticket, if a worker has made progress in it."""
        with open(self.path, "rb") as file:
            header = memoryview(file.read(CACHE_LINE)).cast(WORD_FORMAT)
            if not header or header[_TICKET] != ticket or not header[_PROGRESS]:
                return
            self._map(header[_NOTES_START])
            file.seek(header[_NOTES_START])
            while file.tell() < header[_NOTES_END]:
                yield pickle.load(file)
