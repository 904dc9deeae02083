"""Pickling between the parent and its workers.

A class that a script or function defined travels by value. Plain cloudpickle then overwrites the
original's methods when an instance comes back, and makes a twin of it after a fork. Here such a
class also carries its address in the process that defined it, and is looked up by that first.
"""

from __future__ import annotations

import io
import marshal
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

_origins: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()


class Kept(NamedTuple):
    """Stands in for a pickle where nothing crosses a process boundary."""

    value: Any


Sealed = bytes | Kept


def dumps(value: Any) -> bytes:
    """Pickle anything, lambdas and the script's own classes included."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def seal(value: Any) -> Sealed:
    """Pickle in a worker. Its `__main__` is empty or the parent's, so plain pickle is safe."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return dumps(value)


def seal_or_keep(value: Any) -> Sealed:
    """Take a snapshot within one process, of whatever allows it."""
    try:
        return seal(value)
    except Exception:
        return Kept(value)


def unseal(sealed: Sealed) -> Any:
    return sealed.value if isinstance(sealed, Kept) else pickle.loads(sealed)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle drops the file name, which stacks need.
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        make, arguments, state, _, _, fill = reduced
        identity = (value.__bases__[0], value.__name__, _origins.get(value, id(value)))
        return _find_or_make, (*identity, make, arguments), (fill, state), None, None, _fill_once


def _find_or_make(base: type, name: str, address: int, make: Callable, arguments: tuple) -> type:
    cls: type
    for cls in type.__subclasses__(base):
        if id(cls) == address and cls.__name__ == name:
            return cls
    cls = make(*arguments)
    if cls not in _origins:
        _origins[cls] = address
        _unfilled.add(cls)
    return cls


def _fill_once(cls: type, filling: tuple[Callable, Any]) -> None:
    if cls in _unfilled:
        fill, state = filling
        fill(cls, state)
        _unfilled.discard(cls)
