"""Pickles what a factory captured: large data is held once, and what is shared stays shared."""

from __future__ import annotations

import hashlib
import importlib
import io
import math
import pickle
import socket
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv import pickling
from vecenv.introspection import package_of
from vecenv.mirror import reopening, script, sets, store
from vecenv.mirror.catalogue import Catalogue
from vecenv.mirror.libraries import BOUND_MODULES
from vecenv.mirror.reach import Reach
from vecenv.mirror.reading import usage
from vecenv.mirror.redaction import redacted
from vecenv.mirror.sharing import Sharing
from vecenv.mirror.store import Key, Span, Store
from vecenv.pickling import Call

_UNNAMED = "and no env's code names it"
_UNNAMED_LIMIT = 1 << 20  # The bytes of a value that is sent only in case it is wanted.
_BYTES_PER_OBJECT = 200  # About what one takes in memory, beyond its pickle.
_LARGE_BUFFER = 4096
_LARGE_PICKLE = 16384
# Small arrays are stored once, as large ones are, when a pickle has so many that it pays. A worker
# maps them a block at a time, and each then costs an env only its header.
_SMALLEST_STORED = 128
_MANY_SMALL = 1 << 16
_BLOCK = 1 << 22
_FRESH = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__"}
_CHEAP_TO_PICKLE = {*sys.stdlib_module_names, "numpy", "gymnasium"} - {"multiprocessing"}


class Packer:
    """Pickles values into a store. Each result is a small pickle that refers to the store.

    A packer holds on to all that it has stored, so drop it once the snapshot is taken.
    """

    def __init__(
        self, into: Store, sharing: Sharing, catalogue: Catalogue, reach: Reach, remote: bool
    ) -> None:
        self.sharing, self.catalogue, self.reach, self.remote = sharing, catalogue, reach, remote
        self.redactions = 0
        """How many objects have gone into a recording without some of their attributes."""
        self.arrays: dict[int, tuple[tuple, np.ndarray]] = {}
        """By id, each array that is stored already, after the reduction that refers to it."""
        self._store = into
        self._stored: dict[object, tuple[Span, object]] = {}
        self._blocks: dict[int, Call] = {}

    def factory(self, env_fn: object) -> bytes:
        """The pickle of a factory. Raises if there can be none."""
        return self._pack(env_fn, in_factory=True)

    def value(self, value: object, place: Key = (), named: bool = True) -> bytes | str:
        """The pickle of a value, or as a string the reason why it cannot be sent.

        Args:
            place: The module and the path in it at which a worker will put the value.
            named: Whether the envs' code names the value. If not, it must be small and plain.
        """
        try:
            return self._pack(value, place=place, named=named)
        except Exception as error:
            return str(error) or repr(error)

    def _pack(self, value: object, **options: Any) -> bytes:
        pickler = (_SetPickler if self.reach.has_sets_of_strings else _Pickler)(self, **options)
        try:
            pickler.dump(value)
            data, buffers = pickler.output.getvalue(), pickler.output.buffers
        finally:
            pickler.clear_memo()
        spans = [self._keep((np.asarray(each).ctypes.data, each.nbytes), each) for each in buffers]
        if len(data) < _LARGE_PICKLE:
            return pickle.dumps(Call(load, (data, spans)))
        return pickle.dumps(Call(load, (self._keep(hashlib.blake2b(data).digest(), data), spans)))

    def _keep(self, key: object, data: bytes | memoryview) -> Span:
        if key not in self._stored:  # A buffer is held, or its address could be used again.
            self._stored[key] = self._store.append(data), isinstance(data, memoryview) and data
        return self._stored[key][0]

    def store_small(self, array: np.ndarray) -> tuple:
        """Store an array of less than `_LARGE_BUFFER`, and reduce it to a view of its block."""
        number, offset = divmod(self._store.append(array.tobytes("A"))[0], _BLOCK)
        block = self._blocks.setdefault(number, Call(_block, (number * _BLOCK, _BLOCK)))
        order = "F" if np.isfortran(array) else "C"
        make = np.ndarray if array.flags.writeable else _read_only
        return make, (array.shape, array.dtype, block, offset, None, order)


def _block(offset: int, size: int) -> np.ndarray:
    return np.asarray(store.reader().map([(offset, size + _LARGE_BUFFER)])[0])


def _read_only(*arguments: Any) -> np.ndarray:
    array: np.ndarray = np.ndarray(*arguments)
    array.flags.writeable = False
    return array


def load(data: bytes | Span, spans: Sequence[Span]) -> Any:
    """Unpickle a value that a `Packer` stored, with its large buffers mapped copy on write."""
    source = store.reader()
    pickled = data if isinstance(data, bytes) else source.map([data])[0]
    value = _Unpickler(io.BytesIO(pickled), buffers=source.map(spans) if spans else ()).load()
    script.finish_loading()
    return value


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, substitute: object) -> object:
        return substitute


class _Output(io.BytesIO):
    """A pickle and its out-of-band buffers, which together may not exceed `limit` bytes."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.buffers: list[memoryview] = []
        self._limit, self._size = limit, 0

    def write(self, data: Any) -> int:
        self.count(memoryview(data).nbytes)
        return super().write(data)

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _LARGE_BUFFER:
            self.count(raw.nbytes)
            self.buffers.append(raw)
        return raw.nbytes < _LARGE_BUFFER

    def count(self, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            raise pickle.PicklingError(f"it is over {self._limit:,} bytes, {_UNNAMED}")


class _Pickler(pickling.Pickler):
    def __init__(
        self, packer: Packer, in_factory: bool = False, place: Key = (), named: bool = True
    ) -> None:
        self.output = _Output(math.inf if named else _UNNAMED_LIMIT)
        super().__init__(self.output, pickle.HIGHEST_PROTOCOL, self.output.is_in_band)
        self._packer, self._in_factory = packer, in_factory
        self._place, self._named = place, named
        self._small_bytes = 0

    def is_unimportable(self, value: Any) -> bool:
        # By name, a worker would find the very thing that this is to replace.
        replaces = (value.__module__, *value.__qualname__.split(".")) == self._place
        return replaces or super().is_unimportable(value)

    def reducer_override(self, value: Any) -> Any:
        kind, packer = type(value), self._packer
        if stored := packer.arrays.get(id(value)):
            return stored[0]
        if not self._named:
            self.output.count(_BYTES_PER_OBJECT)
            if _may_be_costly(value):
                raise pickle.PicklingError(f"it holds a {kind.__name__}, {_UNNAMED}")
        if (reduced := packer.sharing.reduce(value)) is not NotImplemented:
            return reduced
        if kind is np.ndarray:
            return self._array(value)
        if kind in _FRESH:  # The state is what a `threading.local` holds for this thread.
            return _fresh, (list(_FRESH).index(kind),), getattr(value, "__dict__", None)
        reduced = super().reducer_override(value)
        if kind is types.FunctionType and reduced is not NotImplemented:
            return self._function(value, *reduced)
        if packer.sharing.for_a_recording and (hidden := packer.reach.unnamed_attributes(value)):
            packer.redactions += 1
            return redacted(value, reduced, hidden)
        return reduced

    def _array(self, array: np.ndarray) -> Any:
        """Reduce an array to be stored once. NumPy offers only large contiguous ones for that."""
        if array.nbytes >= _LARGE_BUFFER:
            if array.flags.forc and not array.dtype.hasobject:
                return NotImplemented
            if not self._named:
                self.output.count(array.nbytes)
            if array.dtype.hasobject:
                return NotImplemented
            reduced: tuple = np.asarray, (array.copy(),)
        elif self._named and array.nbytes >= _SMALLEST_STORED and not array.dtype.hasobject:
            self._small_bytes += array.nbytes
            if self._small_bytes < _MANY_SMALL:
                return NotImplemented
            reduced = self._packer.store_small(array)
        else:
            return NotImplemented
        self._packer.arrays[id(array)] = reduced, array
        return reduced

    def _function(self, function: types.FunctionType, *reduced: Any) -> tuple:
        """Amend cloudpickle's reduction of a function, so that it gets the right globals."""
        make, arguments, state, _, _, fill = reduced
        captured, used = state[1]["__globals__"], usage(function.__code__)
        name = function.__globals__.get("__name__", "")
        references = {}
        if function.__globals__ is getattr(sys.modules["__main__"], "__dict__", None):
            about = (function.__qualname__, used, self._in_factory)
            make, arguments = script.make_function, (make, arguments, *about)
        elif name in self._place[:1] or name in BOUND_MODULES:
            captured.clear()
            arguments = (arguments[0], Call(_find, (name, "__dict__")), *arguments[2:])
        # A change to a copy of a module's object would never be seen by that module.
        for changed in () if self._packer.remote else used.changed & captured.keys():
            if home := self._packer.catalogue.home(captured[changed]):
                references[changed] = Call(_find, home)
                del captured[changed]
        return make, arguments, (fill, state, references), None, None, script.fill_function


class _SetPickler(_Pickler):
    """A pickler that keeps the order of sets of strings, by the slow `persistent_id` hook."""

    def __init__(self, packer: Packer, **options: Any) -> None:
        super().__init__(packer, **options)
        self._sets: dict[int, tuple[Call, object]] = {}

    def persistent_id(self, value: Any) -> Call | None:
        if not sets.is_set_of_strings(value):
            return None
        ordered = Call(sets.in_order, (list(value), isinstance(value, frozenset)))
        return self._sets.setdefault(id(value), (ordered, value))[0]


def _may_be_costly(value: object) -> bool:
    """Whether pickling this could run a user's or a library's code, or hold a descriptor open."""
    return (
        reopening.can_reopen(value)
        or isinstance(value, io.IOBase | socket.socket)
        or any(
            package_of(cls.__module__) not in _CHEAP_TO_PICKLE
            and (not _HOOKS.isdisjoint(vars(cls)) or cls.__module__.startswith("multiprocessing"))
            for cls in type(value).__mro__
        )
    )


def _find(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _fresh(index: int) -> Any:
    return list(_FRESH.values())[index]()
