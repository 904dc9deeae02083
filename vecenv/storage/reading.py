"""Unpickles what `objects.dump` wrote, for one env after another."""

import functools
import io
import pickle
import zlib
from typing import Any

import numpy as np

from vecenv.arrays import bytes_of
from vecenv.simulators import Simulator
from vecenv.storage.checkpoint import Chunks, Pickled, pieces
from vecenv.storage.origin import Origin
from vecenv.storage.parts import Parts


class Reader:
    """Unpickles the copies of one load, and does the work that they have in common only once.

    It takes over the read-only buffers that it shares with an `earlier` load.
    """

    def __init__(self, chunks: Chunks, earlier: "Reader | None" = None) -> None:
        self._chunks = chunks
        self._earlier = earlier._read_only if earlier else {}
        self._decompress = functools.lru_cache(1)(zlib.decompress)
        self._read_only: dict[tuple[bytes, ...], bytes] = {}
        self._decoded: dict[int, tuple[object, object]] = {}
        self._globals: dict[tuple[str, str], object] = {}

    def load(self, pickled: Pickled, parts: Parts, origin: Origin) -> list[Any]:
        """The value of each pickle in a copy. The env behind `parts` is left as it is."""
        given, data = dict(pickled.given), self._decompress(pickled.data)
        buffers = [
            self._buffer(digests, k in pickled.read_only, origin, given.get(k))
            for k, digests in enumerate(pickled.buffers)
        ]
        unpickler = _Unpickler(file := io.BytesIO(data), buffers=buffers)
        unpickler.parts, unpickler.known = parts, self._globals
        values = []
        while file.tell() < len(data):
            values.append(unpickler.load())
        return values

    def _buffer(
        self, digests: list[bytes], read_only: bool, origin: Origin, index: int | None
    ) -> object:
        if index is not None and index < len(origin.memory):
            # The env keeps data that it has already, which it may share with other processes.
            present = bytes_of(origin.memory[index]())
            if (
                present is not None
                and present.flags.writeable != read_only
                and self._equals(present, digests)
            ):
                return present
        if not read_only:
            return bytearray().join(pieces(digests, self._chunks))
        if (key := tuple(digests)) not in self._read_only:
            self._read_only[key] = self._earlier.get(key) or b"".join(pieces(digests, self._chunks))
        return self._read_only[key]

    def _equals(self, present: np.ndarray, digests: list[bytes]) -> bool:
        start = 0
        for piece in pieces(digests, self._chunks):
            if present[start : start + len(piece)].tobytes() != piece:
                return False
            start += len(piece)
        return start == present.size

    def decode(self, simulator: Simulator, cls: type, state: object) -> object:
        """`simulator.decode`, remembered for a state that several envs are given."""
        if not isinstance(state, bytes):
            return simulator.decode(cls, state)
        if id(state) not in self._decoded:  # Holding the state keeps its id unique.
            self._decoded[id(state)] = simulator.decode(cls, state), state
        return self._decoded[id(state)][0]


class _Unpickler(pickle.Unpickler):
    parts: Parts
    known: dict[tuple[str, str], object]

    def find_class(self, module: str, name: str) -> object:
        if (module, name) in self.known:
            return self.known[module, name]
        if module == Parts.__module__ and name.startswith("Parts."):
            return getattr(self.parts, name.removeprefix("Parts."))
        return self.known.setdefault((module, name), super().find_class(module, name))

    def persistent_load(self, reference: Any) -> object:
        return self.parts.refillable(*reference)
