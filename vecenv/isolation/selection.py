"""Which of the objects that factories capture an env needs its own copy of."""

import enum
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np

from vecenv.arrays import base_array
from vecenv.bytecode import accesses
from vecenv.introspection import enclosed, namespace
from vecenv.isolation.env_code import EnvCode
from vecenv.isolation.fork_shared import is_shared_by_forks
from vecenv.isolation.user_code import ATOMS, is_users
from vecenv.system.mappings import Mappings

_CONSTANT = (type, types.ModuleType, types.CodeType, enum.Enum, np.dtype, np.generic)


class Selection:
    """Decides what is copied: everything but what cannot change and what must stay one object.

    Whatever the envs' classes name must stay one object, since their methods would not see a change
    to a copy. A change to such an object is one of the signs in `signs.py`.
    """

    def __init__(self, factories: Iterable[Callable]) -> None:
        self._env_code = EnvCode(before_copying=True)
        self._env_code.add([*factories, *_registered_classes()])
        self._mappings = Mappings()
        self._functions: dict[types.FunctionType, bool] = {}
        self._held_by: dict[str, set[int]] = {}
        self._assigned = {name for name, _ in self._env_code.changed()}

    def needs_copy(self, value: Any) -> bool:
        """Whether each env must get its own copy of a value."""
        kind = type(value)
        if kind in ATOMS or issubclass(kind, _CONSTANT) or self._env_code.is_shared(value):
            return False
        if kind in (tuple, list, dict, set, frozenset, types.CellType):
            return True
        if kind is types.FunctionType:
            return self._has_state(value)
        if kind is np.ndarray and not (value.flags.writeable or base_array(value).flags.writeable):
            return False
        is_singleton = self._is_in_library(value, kind.__module__)
        return not (is_singleton or is_shared_by_forks(value, self._mappings))

    def globals_to_copy(self, function: types.FunctionType) -> dict[str, Any]:
        """By name, the globals of a user's function that each env needs a copy of.

        A function that reads a global which some code assigns keeps the real ones, to see that
        change.
        """
        if not is_users(function.__globals__.get("__name__")):
            return {}
        names = [each.path[0] for each in accesses(function.__code__) if each.root == "global"]
        if not self._assigned.isdisjoint(names):
            return {}
        values = {name: function.__globals__.get(name) for name in names}
        return {name: value for name, value in values.items() if self._can_change(value)}

    def _is_in_library(self, value: object, module: str) -> bool:
        """Whether a value is a global of a library's module, as `os.environ` is."""
        if module not in self._held_by:
            values = () if is_users(module) else namespace(sys.modules.get(module)).values()
            self._held_by[module] = set(map(id, values))
        return id(value) in self._held_by[module]

    def _can_change(self, value: Any) -> bool:
        if type(value) in (tuple, frozenset):
            return any(map(self._can_change, value))
        return self.needs_copy(value)

    def _has_state(self, function: types.FunctionType) -> bool:
        """Whether a function's closure, defaults or globals hold something that can change."""
        if function not in self._functions:
            self._functions[function] = False  # It may call itself.
            values = list(enclosed(function).values())
            assigns = False
            if is_users(function.__globals__.get("__name__")):
                values += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
                assigns = any(a.root == "cell" and a.change for a in accesses(function.__code__))
            elif self._is_in_library(function, function.__module__):
                return False
            self._functions[function] = (
                assigns
                or any(map(self._can_change, values))
                or bool(self.globals_to_copy(function))
            )
        return self._functions[function]


def _registered_classes() -> list[object]:
    """The user's entry points, which a factory reaches by an id."""
    found = []
    for spec in gymnasium.registry.values():
        entry = spec.entry_point
        if isinstance(entry, str):
            module, _, name = entry.partition(":")
            entry = namespace(sys.modules.get(module)).get(name)
        found.append(entry)
    return [each for each in set(found) if is_users(getattr(each, "__module__", None))]
