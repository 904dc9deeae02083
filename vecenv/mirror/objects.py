"""Pickles what a factory captured: large data is held once, and what is shared stays shared."""

from __future__ import annotations

import hashlib
import importlib
import io
import pickle
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv import pickling
from vecenv.mirror import script, store
from vecenv.mirror.bytecode import usage
from vecenv.mirror.catalogue import Catalogue
from vecenv.mirror.libraries import BOUND_MODULES, singleton_name
from vecenv.mirror.sharing import Sharing
from vecenv.mirror.store import Key, Span, Store

_LARGE_BUFFER = 4096
_LARGE_PICKLE = 16384
_FRESH = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}


class Packer:
    """Each result is a small pickle, which a process that is connected to the store can load."""

    def __init__(self, into: Store, catalogue: Catalogue, remote: bool) -> None:
        self.sharing = Sharing(into, remote)
        self.catalogue, self.remote = catalogue, remote
        self.contiguous: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._store = into
        self._stored: dict[object, tuple[Span, object]] = {}

    def factory(self, env_fn: object) -> bytes:
        return self._pack(_Pickler(self, in_factory=True), env_fn)

    def value(self, value: object, limit: float = np.inf, place: Key = ()) -> bytes | str:
        """Or the reason why it cannot be sent. `place` is the module and path that it is for."""
        try:
            return self._pack(_Pickler(self, limit=limit, place=place), value)
        except Exception as error:
            return str(error) or repr(error)

    def forget(self) -> None:
        """The caller is about to run, and may change or free what was stored."""
        self._stored.clear()
        self.contiguous.clear()
        self.sharing.mappings.forget()
        self.catalogue.forget()

    def _pack(self, pickler: _Pickler, value: object) -> bytes:
        try:
            pickler.dump(value)
            data, buffers = pickler.output.getvalue(), pickler.output.buffers
        finally:
            pickler.clear_memo()
        spans = [self._keep((np.asarray(each).ctypes.data, each.nbytes), each) for each in buffers]
        if len(data) < _LARGE_PICKLE:
            return pickle.dumps(_Call(load, (data, spans)))
        return pickle.dumps(_Call(load, (self._keep(hashlib.blake2b(data).digest(), data), spans)))

    def _keep(self, key: object, data: bytes | memoryview) -> Span:
        if key not in self._stored:  # A buffer is held, or its address could be used again.
            self._stored[key] = self._store.append(data), isinstance(data, memoryview) and data
        return self._stored[key][0]


def load(data: bytes | Span, spans: Sequence[Span]) -> Any:
    source = store.reader()
    value = pickle.loads(
        data if isinstance(data, bytes) else source.map([data])[0],
        buffers=source.map(spans) if spans else (),
    )
    script.finish_loading()
    return value


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Any, arguments: tuple) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple:
        return self._reduced


class _Output(io.BytesIO):
    def __init__(self, limit: float) -> None:
        super().__init__()
        self.buffers: list[memoryview] = []
        self._limit, self._size = limit, 0

    def write(self, data: Any) -> int:
        self._count(memoryview(data).nbytes)
        return super().write(data)

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _LARGE_BUFFER:
            self._count(raw.nbytes)
            self.buffers.append(raw)
        return raw.nbytes < _LARGE_BUFFER

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            raise pickle.PicklingError(f"it is over {self._limit:,} bytes, and no factory holds it")


class _Pickler(pickling.Pickler):
    def __init__(
        self,
        packer: Packer,
        in_factory: bool = False,
        limit: float = np.inf,
        place: Key = (),
    ) -> None:
        self.output = _Output(limit)
        super().__init__(self.output, pickle.HIGHEST_PROTOCOL, self.output.is_in_band)
        self._packer, self._in_factory = packer, in_factory
        self._place = place

    def is_unimportable(self, value: Any) -> bool:
        # By name, a worker would find the very thing that this is to replace.
        replaces = (value.__module__, *value.__qualname__.split(".")) == self._place
        return replaces or super().is_unimportable(value)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (reduced := self._packer.sharing.reduce(value)) is not NotImplemented:
            return reduced
        if kind is np.ndarray and value.nbytes >= _LARGE_BUFFER and not value.flags.forc:
            copies = self._packer.contiguous  # NumPy would put it in band, once per factory.
            if id(value) not in copies:
                copies[id(value)] = value.copy(), value
            return np.asarray, (copies[id(value)][0],)
        if kind in _FRESH and not self._in_factory:  # A factory can fall back on a fork.
            return _fresh, (list(_FRESH).index(kind),)
        if home := singleton_name(value):
            return _find, home
        reduced = super().reducer_override(value)
        if kind is types.FunctionType and reduced is not NotImplemented:
            return self._function(value, *reduced)
        return reduced

    def _function(self, function: types.FunctionType, *reduced: Any) -> tuple:
        make, arguments, state, _, _, fill = reduced
        captured, used = state[1]["__globals__"], usage(function.__code__)
        name = function.__globals__.get("__name__", "")
        references = {}
        if function.__globals__ is getattr(sys.modules["__main__"], "__dict__", None):
            about = (function.__qualname__, used, self._in_factory)
            make, arguments = script.make_function, (make, arguments, *about)
        elif name in self._place[:1] or name in BOUND_MODULES:
            captured.clear()
            arguments = (arguments[0], _Call(_find, (name, "__dict__")), *arguments[2:])
        # A change to a copy of a module's object would never be seen by that module.
        for changed in () if self._packer.remote else used.changed & captured.keys():
            if home := self._packer.catalogue.home(captured[changed]):
                references[changed] = _Call(_find, home)
                del captured[changed]
        return make, arguments, (fill, state, references), None, None, script.fill_function


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _fresh(index: int) -> Any:
    return list(_FRESH.values())[index]()
