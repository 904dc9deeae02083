"""Gives each env of a forked worker its own copy of what its factory captures.

A factory is pickled once, in the template, and unpickled for each env. Every worker has all the
template's objects, so a pickle only refers to those that need no copy. Arrays lie in one file that
each env maps copy on write, so that their pages are held once until an env writes to them.
"""

import collections
import contextlib
import copyreg
import io
import mmap
import os
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vecenv.arrays import base_array, bytes_of, dtype_of, is_storage, storage_over, untyped
from vecenv.isolation.selection import Selection
from vecenv.pickling import Call
from vecenv.system.files import ScratchFile, map_descriptor, write_all

# Beyond these limits, a process per env is the cheaper way to give each its own.
_MOST_OBJECTS = 500_000  # For all the envs together, besides a few for each.
_FEW_OBJECTS = 250
_MOST_ARRAY_BYTES = 256 << 20
_SHORTEST_MAPPING = 64 << 10  # Less is read into memory, since a process may have only so many.
_ALIGNMENT = 64
_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__")


class CannotCopy(Exception):
    """A factory cannot be copied for each env. The message is a sign, as in `signs.py`."""


class Copies:
    """The pickles of some factories, from which `of` makes copies.

    Args:
        env_fns: The factories.
        strict: Whether to raise `CannotCopy` where a process per env would be truer or cheaper. If
            not, everything is copied at any cost, and the envs share what cannot be.
    """

    def __init__(self, env_fns: Sequence[Callable], strict: bool) -> None:
        factories = {id(factory): factory for factory in env_fns}
        self.strict, self.selection = strict, Selection(factories.values())
        self.spare_objects = _MOST_OBJECTS + _FEW_OBJECTS * len(env_fns)
        self.originals: dict[int, object] = {}
        """By id, the objects that the pickles refer to."""
        self._arrays, self._end = ScratchFile(), 0
        if self._arrays.on_disk:  # Workers inherit its descriptor.
            os.unlink(self._arrays.path)
        self._offsets: dict[tuple[int, int], int] = {}
        self._pickled: dict[int, _Pickled] = {}
        for key, count in collections.Counter(map(id, env_fns)).items():
            try:
                self._pickled[key] = _Pickler(self, count).pickled(factories[key])
            except RecursionError:
                if strict:
                    raise CannotCopy("captures objects that are nested too deeply") from None

    def of(self, factory: Callable) -> Callable:
        """A new copy of one of the factories."""
        if id(factory) not in self._pickled:
            return factory
        data, start, stop = self._pickled[id(factory)]
        descriptor = self._arrays.file.fileno()
        if stop - start < _SHORTEST_MAPPING:
            memory = bytearray(os.pread(descriptor, stop - start, start))
        else:
            start -= start % mmap.ALLOCATIONGRANULARITY
            memory = map_descriptor(descriptor, stop - start, start, mmap.ACCESS_COPY)
        return _Unpickler(data, self.originals, _Window(memory, start)).load()

    def store(self, block: np.ndarray) -> int:
        """Put the memory of a contiguous array in the file, once. Returns its offset."""
        key = block.ctypes.data, block.nbytes
        if key not in self._offsets:
            if self.strict and self._end + block.nbytes > _MOST_ARRAY_BYTES:
                raise CannotCopy("captures arrays that are too large to copy")
            self._offsets[key] = offset = self._end + -self._end % _ALIGNMENT
            self._end, self.originals[id(block)] = offset + block.nbytes, block
            self._arrays.file.seek(offset)
            write_all(
                self._arrays.file, np.asarray(block).reshape(-1, order="A").view(np.uint8).data
            )
        return self._offsets[key]


class _Pickled(NamedTuple):
    """A factory's pickle. Its arrays lie in the file between the offsets `start` and `stop`."""

    data: bytes
    start: int
    stop: int


class _Window(NamedTuple):
    """One env's private view of the file, from `start` on."""

    memory: Any
    start: int


class _Original(NamedTuple):
    """Is unpickled as this very value, and not as a copy."""

    value: object


class _Pickler(pickle.Pickler):
    """Pickles one factory, of which `count` envs are to get a copy."""

    def __init__(self, copies: Copies, count: int) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output, pickle.HIGHEST_PROTOCOL)
        self._copies, self._count = copies, count
        self._start, self._stop = sys.maxsize, 0
        self._globals: dict[int, Call] = {}

    def pickled(self, factory: Callable) -> _Pickled:
        self.dump(factory)
        return _Pickled(self._output.getvalue(), min(self._start, self._stop), self._stop)

    def persistent_id(self, value: object) -> int | None:
        """The id of an object that is not copied, and 0 for the env's window on the arrays."""
        copies = self._copies
        copies.spare_objects -= self._count
        if copies.strict and copies.spare_objects < 0:
            raise CannotCopy("captures more than can be copied for each env")
        if value is _Window:
            return 0
        if type(value) is _Original:
            value = value.value
        elif type(value) in (int, float, Call) or copies.selection.needs_copy(value):
            return None
        copies.originals[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return types.MethodType, (value.__func__, value.__self__)
        if kind is types.CellType:
            with contextlib.suppress(ValueError):  # It is empty.
                return types.CellType, (), (value.cell_contents,), None, None, _fill_cell
            return types.CellType, ()
        if kind is np.ndarray and (reduced := self._view(value)):
            return reduced
        if is_storage(value) and (memory := bytes_of(untyped(value))) is not None:
            return storage_over, (memory, dtype_of(value))
        return self._as_its_class_says(value)

    def _as_its_class_says(self, value: object) -> Any:
        """Reduce an object as pickle would, or refer to the original if it cannot be pickled."""
        kind, strict = type(value), self._copies.strict
        if strict and issubclass(kind, gymnasium.Env):  # Many envs pickle only their arguments.
            raise CannotCopy("captures an env that is already built")
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            if strict:
                raise CannotCopy(f"captures a {kind.__name__}, which cannot be copied") from None
            return _same, (_Original(value),)
        return (_same, (_Original(value),)) if isinstance(reduced, str) else reduced

    def _view(self, array: np.ndarray) -> tuple | None:
        """Reduce an array to a view of the file, so that views of one block still overlap."""
        block = base_array(array)
        if block.dtype.hasobject or not (block.flags.forc and block.nbytes):
            return None
        offset = self._copies.store(block)
        self._start, self._stop = min(self._start, offset), max(self._stop, offset + block.nbytes)
        offset += array.ctypes.data - block.ctypes.data
        layout = _Original((array.shape, array.dtype, array.strides, array.flags.writeable))
        return _view, (_Window, offset, layout)

    def _function(self, function: types.FunctionType) -> tuple:
        """Reduce a function. It gets its own dict of globals if any that it names needs a copy."""
        scope: _Original | Call = _Original(function.__globals__)
        if named := self._copies.selection.globals_to_copy(function):
            scope = self._globals.setdefault(id(function.__globals__), Call(dict, (scope,)))
        arguments = function.__code__, scope, function.__name__, None, function.__closure__
        state = {name: getattr(function, name) for name in _FUNCTION_STATE}, named
        return types.FunctionType, arguments, state, None, None, _fill_function


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, originals: dict[int, object], window: _Window) -> None:
        super().__init__(io.BytesIO(data))
        self._originals, self._window = originals, window

    def persistent_load(self, key: int) -> object:
        return self._originals[key] if key else self._window


def _same(value: object) -> object:
    return value


def _fill_cell(cell: types.CellType, state: tuple[object]) -> None:
    (cell.cell_contents,) = state


def _fill_function(function: types.FunctionType, state: tuple[dict, dict]) -> None:
    attributes, named = state
    for name, value in attributes.items():
        setattr(function, name, value)
    function.__globals__.update(named)


def _view(window: _Window, offset: int, layout: tuple) -> np.ndarray:
    shape, dtype, strides, writable = layout
    array = np.ndarray(shape, dtype, window.memory, offset - window.start, strides)
    array.flags.writeable = writable
    return array
