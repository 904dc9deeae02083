"""Tells whether two processes hold equal values, without sending them or importing anything."""

import collections
import copyreg
import dataclasses
import hashlib
import logging
import marshal
import math
import os
import types
import zlib
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from vecenv.arrays import borrows_memory, bytes_of, is_storage, untyped
from vecenv.mirror import reopening
from vecenv.mirror.sets import is_set_of_strings
from vecenv.pickling import singleton_name
from vecenv.system.mappings import Mappings

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_PLAIN_LIBRARIES = {"__main__", "__mp_main__", "builtins", "types", "argparse", "collections"}
_DEEPEST = 40
_BYTES_PER_OBJECT = 1000  # What can be read in the time that one object takes.
UNKNOWN = b"unknown"
"""Stands for a digest that was not computed. It matches no other."""


class _TooLarge(BaseException):
    """The budget is spent. Any `Exception` would be taken to mean that a value is not data."""


class Digester:
    """Computes digests of values, which are equal in two processes if the values are.

    A library's object that holds a lock, a file or the like is not data, so only its type counts.
    """

    def __init__(self, mirrored_modules: Collection[str]) -> None:
        self._mirrored = mirrored_modules
        self._mappings = Mappings()
        self._resources = 0
        self._budget = math.inf
        self._seen: dict[int, tuple[bytes, int, object]] = {}

    def __call__(self, value: object, limit: float = math.inf) -> bytes:
        """A value's digest, or `UNKNOWN` if that takes longer than reading `limit` bytes."""
        self._budget = limit
        try:
            return _hash([self._digest(value, 0)])
        except _TooLarge:
            return UNKNOWN
        finally:
            self._seen = {}

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise _TooLarge

    def _digest(self, value: Any, depth: int) -> bytes:
        if type(value) in _ATOMS:
            self._spend(len(value) if isinstance(value, str | bytes) else 0)
            return marshal.dumps(value, 2)  # Later versions depend on reference counts.
        if id(value) in self._seen:
            digest, resources, _ = self._seen[id(value)]
            self._resources += resources
            return digest
        self._spend(_BYTES_PER_OBJECT)
        kind, before = type(value), self._resources
        name = f"{kind.__module__}.{kind.__name__}".encode()
        self._seen[id(value)] = name, 0, value
        try:
            digest = _hash([name, *self._parts(value, depth + 1)]) if depth < _DEEPEST else name
        except Exception:
            digest, self._resources = name, self._resources + 1
        is_data = kind.__module__ in self._mirrored or kind.__module__ in _PLAIN_LIBRARIES
        if self._resources > before and not (is_data or dataclasses.is_dataclass(kind)):
            digest = name
        self._seen[id(value)] = digest, self._resources - before, value
        return digest

    def _parts(self, value: Any, depth: int) -> Iterable[bytes]:
        kind = type(value)
        if kind in (list, tuple, dict, set, frozenset, collections.deque):
            self._spend(64 * len(value))
        if is_set_of_strings(value):  # Its order is a part of what the script sees.
            return [self._digest(list(value), depth)]
        if kind is set or kind is frozenset:
            return sorted(self._digest(item, depth) for item in value)
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value, depth)
        if kind.__module__.startswith("multiprocessing."):  # Another process's is another object.
            return [str(os.getpid()).encode()]
        items = value if kind is list or kind is tuple else _contents(value)
        if set(map(type, items)) <= _ATOMS:
            return [marshal.dumps(items, 2)]
        return [self._digest(item, depth) for item in items]

    def _array(self, array: np.ndarray, depth: int) -> list[bytes]:
        address = array.ctypes.data
        contents: object
        if borrows_memory(array) and (mapping := self._mappings.at(address)):
            # Never read: it may be a data set larger than memory.
            contents = (mapping.inode, mapping.offset + address - mapping.start, array.strides)
        else:
            self._spend(array.nbytes)
            flat = array.ravel("K")
            contents = flat.tolist() if flat.dtype.hasobject else zlib.crc32(flat.view("u1").data)
        return [self._digest((str(array.dtype), array.shape, contents), depth)]


def _contents(value: Any) -> list:
    """The values that decide whether another object equals this one."""
    kind = type(value)
    if kind is dict or kind is types.MappingProxyType:
        return [*value, *value.values()]
    if kind is types.FunctionType:
        return [value.__module__, value.__qualname__, value.__code__.co_firstlineno]
    if issubclass(kind, type):
        return [value.__module__, value.__name__]
    if issubclass(kind, types.ModuleType):
        return [object.__getattribute__(value, "__name__")]
    if issubclass(kind, logging.Logger):
        return [value.name]
    if kind is staticmethod or kind is classmethod:
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset]
    if home := singleton_name(value):
        return [home]
    if is_storage(value):
        return [bytes_of(untyped(value))]
    if reopening.can_reopen(value):
        return [reopening.identify(value)]
    if kind.__module__.startswith("ctypes") or hasattr(kind, "_b_needsfree_"):
        return [np.frombuffer(value, np.uint8)]
    reduce = copyreg.dispatch_table.get(kind)
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _hash(parts: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=12).digest()
