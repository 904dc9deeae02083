"""Objects that a copy would cut off from the parent: shared memory, and descriptors.

Memory is known to be shared by its address, whatever library made it. Each such object stays live
in the worker, or refuses to be pickled.
"""

import ctypes
import functools
import io
import mmap
import multiprocessing.connection
import os
import pickle
import socket
import sys
from typing import IO, Any

import numpy as np

from vecenv.arrays import (
    C_DATA,
    borrows_memory,
    bytes_of,
    dtype_of,
    is_storage,
    owner_of,
    storage_over,
    untyped,
)
from vecenv.errors import VecEnvError
from vecenv.mirror import reopening, store
from vecenv.mirror.store import SharedSpan, Store
from vecenv.system.files import POSIX, descriptor_path, map_file
from vecenv.system.mappings import Mapping, Mappings
from vecenv.system.spawning import pickling_for

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_PIPES = [getattr(multiprocessing.connection, f"{k}Connection", None) for k in ("", "Pipe")]
_PRIMITIVES = {f"multiprocessing.{name}" for name in ("synchronize", "queues", "sharedctypes")}
_SMALL_STORAGE = 4096


class Sharing:
    """Pickles shared objects as references, and keeps open what those refer to.

    Args:
        into: The store of the snapshot.
        remote: Whether the pickles are for another machine. Shared objects are then refused.
    """

    def __init__(self, into: Store, remote: bool) -> None:
        self.descriptors: list[int] = []
        """The descriptors that every worker must inherit."""
        self.for_a_recording = False
        self.mappings = Mappings()
        self._store, self._remote = into, remote
        self._opened: dict[Mapping, int] = {}
        self._inherited: dict[int, int] = {}
        self._kept: list[object] = []  # Held, so that their memory and names stay theirs.

    def reduce(self, value: Any) -> Any:
        """How to pickle a shared object, as from `__reduce__`, or NotImplemented for any other."""
        kind = type(value)
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if kind is memoryview and self._array(array := np.asarray(value)) is not NotImplemented:
            return memoryview, (array,)
        if issubclass(kind, C_DATA):
            return self._c_data(value)
        if is_storage(value):
            return self._storage(value)
        if kind is socket.socket:
            return _socket, (self._inherit(value),)
        if kind in _PIPES:
            return _connection, (self._inherit(value), value.readable, value.writable)
        if value is sys.stdout or value is sys.stderr:  # A notebook's, too.
            return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
        if kind in _FILES and not value.closed and value.writable():
            return _file, (self._inherit(value), getattr(value, "encoding", None))
        if not self._remote and reopening.can_reopen(value):
            return reopening.reduce(value)
        if kind.__module__ in _PRIMITIVES:
            return self._primitive(value)
        return NotImplemented

    def _array(self, array: np.ndarray) -> Any:
        place = self._place(array, array.ctypes.data) if borrows_memory(array) else None
        if place is None:
            return NotImplemented
        if type(array) not in (np.ndarray, np.memmap, np.recarray):
            raise _refusal(array, "it is shared memory, in a subclass that cannot be rebuilt")
        layout = (array.shape, array.dtype, array.strides, array.flags.writeable)
        about = dict(getattr(array, "__dict__", {}))
        about.pop("_mmap", None)
        return _array, (type(array), *place, *layout, about)

    def _c_data(self, value: Any) -> object:
        place = None if value._b_needsfree_ else self._place(value, ctypes.addressof(value))
        if place is None:
            return NotImplemented
        if isinstance(value, ctypes.Array):
            return _c_data, (value._type_, len(value), *place)
        return _c_data, (type(value), None, *place)

    def _storage(self, storage: Any) -> object:
        """Reduce a torch storage to an array. torch's own pickles are always in-band copies."""
        memory = bytes_of(untyped(storage))
        if memory is None:
            return NotImplemented
        shared = untyped(storage).is_shared()
        if not self._place(storage, memory.ctypes.data, shared) and memory.size < _SMALL_STORAGE:
            return NotImplemented
        return storage_over, (memory, dtype_of(storage))

    def _place(
        self, value: object, address: int, shared: bool = False
    ) -> tuple[SharedSpan, int] | None:
        """The shared region in which `address` lies and the offset there, or None if private."""
        mapping = self.mappings.at(address)
        if mapping is None:
            if not self.mappings.known and (shared or _looks_shared(owner_of(value))):
                raise _refusal(value, "it is shared memory, which only Linux can find again")
            return None
        if self._remote:
            if not mapping.writable:
                return None
            raise _refusal(value, f"it is shared memory ({mapping.path}), and would be a copy")
        path = mapping.path
        if mapping.transient:
            if mapping not in self._opened:
                if (descriptor := mapping.reopen()) is None:
                    raise _refusal(value, "it is shared memory with no file behind it")
                self._opened[mapping] = descriptor
            path = descriptor_path(self._opened[mapping])
        region = SharedSpan(path, mapping.offset, mapping.stop - mapping.start, mapping.writable)
        if mapping.transient:
            self._store.publish(region.key, region)
        self._kept.append(value)
        return region, address - mapping.start

    def _primitive(self, value: object) -> object:
        """Reduce one of multiprocessing's locks, queues or shared values."""
        if self._remote or not POSIX:
            raise _refusal(value, "it is shared with this process, and would be a copy")
        if getattr(getattr(value, "_semlock", None), "name", "") is None:
            raise _refusal(value, 'it comes from the "fork" context, and not from "spawn"')
        self._kept.append(value)
        with pickling_for(self):
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    def _inherit(self, value: Any) -> int:
        """A descriptor by which workers will have the same open file, socket or pipe."""
        if self._remote or not POSIX:
            raise _refusal(value, "its descriptor means nothing in the worker")
        if self.for_a_recording:
            return -1
        if value.fileno() not in self._inherited:
            self.descriptors.append(os.dup(value.fileno()))
            self._inherited[value.fileno()] = self.descriptors[-1]
        return self._inherited[value.fileno()]

    def close(self) -> None:
        descriptors = [*self.descriptors, *self._opened.values()]
        self.descriptors, self._opened, self._kept = [], {}, []
        for descriptor in descriptors:
            os.close(descriptor)


def _looks_shared(owner: object) -> bool:
    """Whether the owner of some memory is a mapped file, or one of multiprocessing's arrays."""
    return isinstance(owner, mmap.mmap) or (
        isinstance(owner, C_DATA) and hasattr(owner, "_wrapper")
    )


def _refusal(value: object, reason: str) -> Exception:
    return pickle.PicklingError(f"cannot pickle {type(value).__name__!r} object: {reason}")


# Recordings name what follows.

_storage = storage_over  # Its name in version 2.


def _attach(region: SharedSpan) -> memoryview:
    return _map(store.reader(), region)


@functools.cache
def _map(source: store.Reader, region: SharedSpan) -> memoryview:
    if copy := source.entries.get(("copy", *region.key)):
        return source.map([copy])[0]
    access = mmap.ACCESS_WRITE if source.live else mmap.ACCESS_COPY  # A replay writes to no file.
    size = min(region.size, os.path.getsize(region.path) - region.offset)
    memory = map_file(
        region.path, size, region.offset, access if region.writable else mmap.ACCESS_READ
    )
    return memoryview(memory).cast("B")


def _array(kind: Any, region: SharedSpan, offset: int, *layout: Any) -> np.ndarray:
    shape, dtype, strides, writable, about = layout
    array = np.ndarray.__new__(kind, shape, dtype, _attach(region), offset, strides)
    array.flags.writeable = writable
    getattr(array, "__dict__", {}).update(about)
    return array


def _c_data(kind: Any, length: int | None, region: SharedSpan, offset: int) -> object:
    return (kind if length is None else kind * length).from_buffer(_attach(region), offset)


def _inherited(descriptor: int) -> int:
    if not store.reader().live:
        raise VecEnvError(
            "The env was given an open file, socket or pipe, which ended with its run."
        )
    return descriptor


def _socket(descriptor: int) -> socket.socket:
    return socket.socket(fileno=os.dup(_inherited(descriptor)))


def _connection(
    descriptor: int, readable: bool, writable: bool
) -> multiprocessing.connection.Connection:
    return multiprocessing.connection.Connection(os.dup(_inherited(descriptor)), readable, writable)


def _file(descriptor: int, encoding: str | None) -> IO:
    # Not buffered beyond a line, so that a crash loses nothing and envs' lines stay whole.
    mode, buffering = ("w", 1) if encoding else ("r+b", 0)
    return open(_inherited(descriptor), mode, buffering, encoding, closefd=False)
