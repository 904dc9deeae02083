"""Tells the user's code and data from those of libraries, and walks through the user's data."""

import argparse
import collections
import functools
import gc
import os
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from vecenv.introspection import env_classes, namespace, package_of

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), object})
"""The types whose values hold no other object, and cannot change."""
CONTAINERS = (list, dict, set, collections.deque, bytearray)
"""The standard containers that can change."""
CACHE = type(functools.cache(int))
"""The type of a function under `functools.cache` or `lru_cache`."""

# Known to keep no env's state in the process, wherever they are installed. MiniGrid's classes hold
# a cache of drawn tiles, and PettingZoo's wrappers a list of warnings, which would look like state.
_TRUSTED = (
    "gymnasium.", "gym.", "minigrid.", "pettingzoo.utils.", "vecenv.", "numpy.", "torch.",
    "builtins.",
)  # fmt: skip
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_MOST_WALKED = 2000


def is_users(module: object, packages: Collection[str] = ()) -> bool:
    """Whether the module of this name is the user's, or belongs to one of `packages`.

    Unlike `mirror.catalogue`, this reads nothing from disk, since every forked worker asks it.
    """
    if not isinstance(module, str) or f"{module}.".startswith(_TRUSTED):
        return False
    package, file = package_of(module), namespace(sys.modules.get(module)).get("__file__")
    if isinstance(file, str) and "-packages" + os.sep in file:
        return package in packages
    if isinstance(file, str):
        return not file.startswith(_STANDARD_LIBRARY)
    return package not in sys.stdlib_module_names and (package == module or package in packages)


def user_modules(inherited: bool = False) -> list[types.ModuleType]:
    """The user's modules, and any library's modules that define envs.

    Args:
        inherited: Whether the template's answer may serve, if nothing was imported since. A fork
            that reads every module has to copy the pages of them all.
    """
    if not inherited:
        _user_modules.cache_clear()
    return _user_modules(len(sys.modules))


@functools.lru_cache(1)
def _user_modules(imported: int) -> list[types.ModuleType]:
    with_envs = {cls.__module__ for cls in env_classes(with_wrappers=True)}
    packages = {package_of(name) for name in with_envs}
    modules = sys.modules.copy().items()
    return [m for name, m in modules if is_users(name, packages if name in with_envs else ())]


def walk(value: object, packages: Collection[str] = ()) -> Iterator[Any]:
    """A value and what it holds, the nearest first, up to a limit.

    This goes through containers, partial functions, caches and instances of the user's classes. It
    does not enter modules, classes, functions or a library's objects.
    """
    queue, seen = [value], {id(value)}
    for item in queue:
        yield item
        if type(item) in ATOMS:
            continue
        for part in _parts(item, packages):
            if len(queue) >= _MOST_WALKED:
                break
            if type(part) in ATOMS or id(part) not in seen:
                seen.add(id(part))
                queue.append(part)


def _parts(value: Any, packages: Collection[str]) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, dict):
        return (part for pair in dict.items(value) for part in pair)
    for container in (list, tuple, set, frozenset, collections.deque):
        if issubclass(kind, container):
            return container.__iter__(value)
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is staticmethod or kind is classmethod:
        return (value.__func__,)
    if kind is property:
        return value.fget, value.fset
    if kind is CACHE:  # Its function, keys and results.
        return gc.get_referents(value)
    if issubclass(kind, (type, types.ModuleType)):
        return ()
    if issubclass(kind, _NAMESPACES) or is_users(kind.__module__, packages):
        slots = (each for each in vars(kind).values() if type(each) is types.MemberDescriptorType)
        return *namespace(value).values(), *(getattr(value, s.__name__, None) for s in slots)
    return ()
