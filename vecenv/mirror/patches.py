"""Changes that the script made to libraries, as far as they can be found at no great cost.

They are the user's functions put into Gymnasium or into a library that the script names, names
added to a few modules, as by `np.bool8 = np.bool_`, and constants.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vecenv.bytecode import mentions
from vecenv.introspection import namespace, package_of
from vecenv.mirror import fetching
from vecenv.mirror.catalogue import Catalogue, globals_of

_SHIMMED = ("numpy", "gymnasium", "collections")


class Patch(NamedTuple):
    """A place in a library at which the script has put a value."""

    path: fetching.Path
    replaces: bool
    """Whether it replaces a library's function. If not, it is set only where it is missing."""


class Mentions(NamedTuple):
    """What the user's code may have changed."""

    words: set[str]
    """The names that occur in the user's code."""
    libraries: set[str]
    """The libraries' modules that the user's code holds or names."""

    @classmethod
    def of(cls, catalogue: Catalogue) -> Mentions:
        spaces = [namespace(sys.modules.get(name)) for name in catalogue.users]
        held = [value for space in spaces for value in space.copy().values()]
        codes, authors = set(), set(map(id, spaces))
        for frame, _ in traceback.walk_stack(sys._getframe()):  # The script's top level is here.
            if id(frame.f_globals) in authors:
                codes.add(frame.f_code)
        names = set()
        for value in held:
            if type(value) is types.ModuleType:
                names.add(namespace(value).get("__name__"))
            elif type(value) is types.FunctionType and id(value.__globals__) in authors:
                codes.add(value.__code__)
            elif issubclass(type(value), type | types.FunctionType):
                names.add(value.__module__)
        words = {part for code in codes for word in mentions(code) for part in word.split(".")}
        tops = words | {package_of(name) for name in names}
        libraries = {
            name
            for name in sys.modules.copy()
            if (top := package_of(name)) in tops
            and top not in ("vecenv", "sys")
            and (name in names or name.rpartition(".")[2] in words)
        }
        return cls(words, libraries - catalogue.users)

    def is_constant(self, path: fetching.Path, value: object) -> bool:
        """Whether a library's value is plain data that the script is likely to have set."""
        return (path[-1].isupper() or path[-1] in self.words) and _is_plain(value)


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (dict, list, tuple):
        items = [*value, *value.values()] if type(value) is dict else value
        return bool(depth) and len(value) < 1000 and all(_is_plain(v, depth - 1) for v in items)
    return type(value) in (type(None), bool, int, float, str, np.float64, np.float32, np.ndarray)


def find(catalogue: Catalogue, libraries: set[str]) -> dict[str, list[Patch]]:
    """By module, the patches that the user has made to Gymnasium and to these libraries."""
    mirrored = {"__main__", *catalogue.mirrored}
    authors = {id(namespace(sys.modules.get(name))) for name in mirrored if not _in_gymnasium(name)}
    found: dict[str, list[Patch]] = {}
    for name in libraries.union(filter(_in_gymnasium, sys.modules.copy())) - mirrored:
        if paths := _replaced(name, authors):
            found[name] = [Patch(path, True) for path in paths]
    for name in _SHIMMED:
        listed = set(getattr(sys.modules[name], "__all__", ()))
        for key, value in globals_of(sys.modules[name]).items():
            if key not in listed and key[0] != "_" and type(value) is not types.ModuleType:
                found.setdefault(name, []).append(Patch((key,), False))
    return found


def _replaced(name: str, authors: set[int]) -> list[fetching.Path]:
    """The paths in a module of the functions whose globals have one of the ids in `authors`."""
    function = types.FunctionType
    owners: dict[fetching.Path, Mapping[str, Any]] = {(): namespace(sys.modules.get(name))}
    for key, value in tuple(owners[()].items()):
        if issubclass(type(value), type) and vars(value).get("__module__") == name:
            owners[key,] = vars(value)
    return [
        (*path, key)
        for path, members in owners.items()
        for key, value in tuple(members.items())
        if type(value) is function and id(value.__globals__) in authors
    ]


def _in_gymnasium(name: str) -> bool:
    return package_of(name) == "gymnasium"


def apply(name: str, patches: list[Patch]) -> None:
    """In a worker, make the same patches to the module `name`."""
    module = sys.modules[name]
    for path, replaces in patches:
        owner = functools.reduce(getattr, path[:-1], module)
        if replaces:
            try:
                value = fetching.fetch(name, path)
            except fetching.Unsent as reason:
                value = fetching.Absent(fetching.problem(name, path, reason))
            setattr(owner, path[-1], value)
        elif path[0] not in vars(module):
            with contextlib.suppress(fetching.Unsent):  # Using it is then an AttributeError.
                setattr(module, path[0], fetching.fetch(name, path))
