"""Pickles an env's attributes without the losses of an ordinary pickle.

That drops all the state of an `EzPickle`, parts an array from its views, and makes twins of the
script's classes.
"""

import functools
import io
import itertools
import pickle
import sys
import types
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils import EzPickle

from vecenv.pickling import Pickler
from vecenv.storage.checkpoint import Chunks, Pickled, join, split
from vecenv.storage.parts import Parts, function_key

_LARGE_BYTES = 4096


def dump(value: Any, parts: Parts, chunks: Chunks) -> Pickled:
    file, buffers = io.BytesIO(), []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BYTES:
            return True
        buffers.append(split(buffer.raw(), chunks))
        return False

    _Pickler(file, parts, stays_in_band).dump(value)
    return Pickled(zlib.compress(file.getbuffer(), 1), buffers)


def load(pickled: Pickled, parts: Parts, chunks: Chunks) -> Any:
    """This changes nothing in the env that `parts` are of."""
    buffers = [join(digests, chunks) for digests in pickled.buffers]
    unpickler = _Unpickler(io.BytesIO(zlib.decompress(pickled.data)), buffers=buffers)
    unpickler.parts = parts
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    parts: Parts

    def find_class(self, module: str, name: str) -> Any:
        if module == Parts.__module__ and name.startswith("Parts."):
            return getattr(self.parts, name.removeprefix("Parts."))
        return super().find_class(module, name)


class _ByValue(NamedTuple):
    reduced: tuple


class _Pickler(Pickler):
    def __init__(self, file: io.BytesIO, parts: Parts, buffer_callback: Any) -> None:
        super().__init__(file, 5, buffer_callback)
        self._parts, self._shared = parts, _shared_roots(parts.arrays)
        self._open_functions: set[Any] = set()

    def reducer_override(self, value: Any) -> Any:
        paths = self._parts.paths
        if id(value) in paths:
            return Parts.find, (paths[id(value)],)
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        if type(value) is _ByValue:
            return value.reduced
        if type(value) is object or isinstance(value, io.TextIOWrapper):
            raise pickle.PicklingError(f"a copy of {value!r} would not be the same object")
        if isinstance(value, EzPickle):
            return object.__new__, (type(value),), vars(value), None, None, _fill
        is_method = callable(value) and not isinstance(value, type | types.MethodType)
        if is_method and id(owner := getattr(value, "__self__", None)) in paths:
            return getattr, (owner, value.__name__)
        reduced = super().reducer_override(value)
        if not (isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        if isinstance(value, type):  # These two are what goes by value.
            return Parts.find_class, (value.__bases__[0], value.__module__, value.__name__)
        if value in self._open_functions:  # It refers to itself.
            return reduced
        self._open_functions.add(value)
        return Parts.rebind, (function_key(value), sys.version_info[:2], _ByValue(reduced))

    def _reduce_array(self, array: np.ndarray) -> Any:
        root = _root(array)
        if type(array) is not np.ndarray or array.dtype.hasobject or not array.size:
            return NotImplemented
        form = array.shape, array.dtype, array.strides, array.flags.writeable
        if type(root.base).__name__ == "PyCapsule":  # The memory may be a simulator's.
            for native, name, field in self._native_arrays:
                if 0 <= (offset := _address(array) - _address(field)) < field.nbytes:
                    return _view_of_field, (native, name, offset, *form)
        if root is not array and (id(root) in self._shared or id(root) in self._parts.paths):
            return _view, (root, _address(array) - _address(root), *form)
        return NotImplemented

    @functools.cached_property
    def _native_arrays(self) -> list[tuple[Any, str, np.ndarray]]:
        return [
            (native, *named)
            for native, simulator in self._parts.natives
            for named in simulator.arrays_of(native).items()
        ]


def _fill(instance: Any, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def _view(
    root: np.ndarray, offset: int, shape: tuple, dtype: np.dtype, strides: tuple, writeable: bool
) -> np.ndarray:
    view = np.ndarray(shape, dtype, root.ravel("K"), offset, strides)
    view.flags.writeable &= writeable
    return view


def _view_of_field(native: Any, name: str, *place: Any) -> np.ndarray:
    return _view(getattr(native, name), *place)


def _root(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _shared_roots(arrays: Iterable[np.ndarray]) -> set[int]:
    """The ids of the arrays whose memory the env reaches in two ways.

    Any other view is saved by itself: it may be one row of a whole slice's batch.
    """
    spans: dict[int, list[tuple[int, int]]] = {}
    for array in arrays:
        if (root := _root(array)).flags.forc:
            reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
            first = _address(array) + sum(reach for reach in reaches if reach < 0)
            spans.setdefault(id(root), []).append((first, first + sum(map(abs, reaches))))
    return {
        root
        for root, own in spans.items()
        if any(later[0] <= earlier[1] for earlier, later in itertools.pairwise(sorted(own)))
    }
