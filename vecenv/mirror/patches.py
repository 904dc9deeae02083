"""Changes that the script made to libraries, as far as they can be found at no great cost.

They are the user's functions put into Gymnasium or into a library that the script names, and names
added to a few modules, as by `np.bool8 = np.bool_`.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from vecenv.mirror import fetching
from vecenv.mirror.catalogue import Catalogue, namespace, public

_SHIMMED = ("numpy", "gymnasium", "collections")


class Patch(NamedTuple):
    path: fetching.Path
    replaces: bool
    """If not, it is a name that a worker needs only if its copy of the module lacks it."""


def find(catalogue: Catalogue) -> dict[str, list[Patch]]:
    own = {"__main__", *catalogue.own}
    authors = {id(namespace(sys.modules.get(name))) for name in own if not _in_gymnasium(name)}
    found: dict[str, list[Patch]] = {}
    for name in _candidates() - own:
        if paths := _replaced(name, authors):
            found[name] = [Patch(path, True) for path in paths]
    for name in _SHIMMED:
        listed = set(getattr(sys.modules[name], "__all__", ()))
        for key, value in public(sys.modules[name]).items():
            if key not in listed and key[0] != "_" and type(value) is not types.ModuleType:
                found.setdefault(name, []).append(Patch((key,), False))
    return found


def _replaced(name: str, authors: set[int]) -> list[fetching.Path]:
    """Every start pays for this, on thousands of values. Most are passed over by their type."""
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
    return name.partition(".")[0] == "gymnasium"


def _candidates() -> set[str]:
    names = set(filter(_in_gymnasium, sys.modules.copy()))
    for value in public(sys.modules["__main__"]).values():
        if type(value) is types.ModuleType:
            names.add(value.__name__)
        elif issubclass(type(value), type):
            names.add(value.__module__)
    return {
        name for name in names if name.partition(".")[0] not in ("vecenv", "sys", "__mp_main__")
    }


def apply(name: str, patches: list[Patch]) -> None:
    module = sys.modules[name]
    for path, replaces in patches:
        owner = functools.reduce(getattr, path[:-1], module)
        if replaces:
            try:
                value = fetching.fetch(name, path, None)
            except fetching.Unsent as reason:
                value = fetching.Absent(fetching.problem(module, path, reason))
            setattr(owner, path[-1], value)
        elif path[0] not in vars(module):
            with contextlib.suppress(fetching.Unsent):  # Using it is then an AttributeError.
                setattr(module, path[0], fetching.fetch(name, path, None))
