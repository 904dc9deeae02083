"""Pickling between the parent and its workers.

A class that a script or function defined travels by value. Plain cloudpickle then overwrites the
original's methods when an instance comes back, and makes a twin of it after a fork. Here such a
class also carries its address in the process that defined it, and is looked up by that first.
"""

from __future__ import annotations

import functools
import gc
import io
import marshal
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

_origins: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
"""The address that each class which came by value had in the process that defined it."""
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that are being unpickled, and have yet to get their members."""
parent_has_the_script = True
"""Whether the parent's `__main__` is the script. On a Ray node and in a replay it is not."""
_CACHED_FUNCTION = type(functools.lru_cache(len))
# Objects of which each process has one, by the name of their class. A copy would be cut off from
# `random.seed` and the like, and `from random import uniform` holds one as its `__self__`.
_SINGLETONS = {
    "Random": "random:_inst",
    "RandomState": "numpy.random.mtrand:_rand",
    "MT19937": "numpy.random.mtrand:_rand._bit_generator",
    "Generator": "torch:default_generator",
    "_Environ": "os:environ",
    "FlagValues": "absl.flags:FLAGS",
}


class Kept(NamedTuple):
    """Stands in for a pickle where nothing crosses a process boundary."""

    value: Any


Sealed = bytes | Kept
"""A pickle that is passed on unopened to the process that needs it, or a `Kept` value."""


class Call(NamedTuple):
    """Is unpickled as `function(*arguments)`."""

    function: Callable
    arguments: tuple

    def __reduce__(self) -> tuple:
        return self.function, self.arguments


def dumps(value: object) -> bytes:
    """Pickle anything, lambdas and the script's own classes included."""
    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def seal(value: object) -> Sealed:
    """Pickle a worker's value for the parent, with plain pickle where that will do, for speed.

    A worker's `__main__` stands for the parent's, so the script's classes can go by name.
    """
    try:
        pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return dumps(value)
    return pickled if parent_has_the_script or b"_main__" not in pickled else dumps(value)


def seal_or_keep(value: object) -> Sealed:
    """Freeze a value for later use in this process. One that cannot be pickled is kept as it is."""
    try:
        return seal(value)
    except Exception:
        return Kept(value)


def unseal(sealed: Sealed) -> Any:
    """The value that `seal` or `seal_or_keep` was given."""
    return sealed.value if isinstance(sealed, Kept) else pickle.loads(sealed)


def has_no_source(name: str) -> bool:
    """Whether this top-level module was made by hand, so that no other process can import it."""
    module = sys.modules.get(name)
    if type(module) is not types.ModuleType or "." in name:
        return False
    return vars(module).get("__spec__") is None and "__file__" not in vars(module)


def singleton_name(value: object) -> str | None:
    """The `module:name` of an object that must be looked up in another process, and not copied."""
    name = _SINGLETONS.get(type(value).__name__)
    return name if name and _imported(*name.split(":")) is value else None


def _imported(module: str, qualified_name: str) -> object:
    """The object of this name in a module that is imported already, or None."""
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


class Pickler(cloudpickle.Pickler):
    """cloudpickle's pickler, which also keeps the identity of classes and of global generators."""

    def is_unimportable(self, value: object) -> bool:
        """Whether a function or class must go by value, since no other process can import it."""
        # The second is the script, in a process that multiprocessing spawned.
        name = value.__module__
        return name in ("__main__", "__mp_main__") or (type(name) is str and has_no_source(name))

    def reducer_override(self, value: object) -> Any:
        if type(value) is types.CodeType:  # cloudpickle drops the file name, which stacks need.
            return marshal.loads, (marshal.dumps(value),)
        if name := singleton_name(value):
            return pkgutil.resolve_name, (name,)
        if type(value) is functools.cached_property:  # Up to Python 3.11 it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is weakref.WeakKeyDictionary and all(isinstance(k, type) for k in value):
            return type(value), (dict(value),)  # The cache of `functools.singledispatch`.
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            if callable(value) and not issubclass(type(value), type | types.FunctionType):
                return self._wrapper(value)
            if type(value) is types.FunctionType and self.is_unimportable(value):
                return self._dynamic_function_reduce(value)
            if issubclass(type(value), type) and self.is_unimportable(value):
                reduced = cloudpickle.cloudpickle._dynamic_class_reduce(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        make, arguments, state, _, _, fill = reduced
        identity = (value.__bases__[0], value.__name__, _origins.get(value, id(value)))
        return _find_or_make, (*identity, make, arguments), (fill, state), None, None, _fill_once

    def _wrapper(self, wrapper: Any) -> object:
        """Reduce by value a decorated function that pickles as a name which leads nowhere."""
        state = getattr(wrapper, "__dict__", None)
        if type(state) is not dict or "__qualname__" not in state:
            return NotImplemented
        is_found = _imported(wrapper.__module__, state["__qualname__"]) is wrapper
        if is_found and not self.is_unimportable(wrapper):
            return NotImplemented
        if type(wrapper) is _CACHED_FUNCTION:
            if not any(each is state["__wrapped__"] for each in gc.get_referents(wrapper)):
                raise pickle.PicklingError(f"functools.wraps has hidden what {wrapper} caches")
            parameters = state["cache_parameters"]()
            rest = {key: state[key] for key in state if key != "cache_parameters"}
            return _cached, (state["__wrapped__"], parameters), rest
        if type(wrapper) in self.dispatch_table:
            return NotImplemented
        reduced = wrapper.__reduce_ex__(self.proto)
        return (object.__new__, (type(wrapper),), state) if isinstance(reduced, str) else reduced


def _cached(function: Callable, parameters: dict[str, Any]) -> Callable:
    return functools.lru_cache(**parameters)(function)


def _find_or_make(base: type, name: str, address: int, make: Callable, arguments: tuple) -> type:
    """The class at `address` if this process has it, or else a new class with no members yet."""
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
    """Give a class that `_find_or_make` made its members. One that it found is left alone."""
    if cls in _unfilled:
        fill, state = filling
        fill(cls, state)
        _unfilled.discard(cls)
