"""Finds the state that an env keeps outside itself: in modules, classes and global generators.

It follows the names in the env's methods. A constructor is left out, since the new run has run it.
"""

import contextlib
import functools
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from vecenv.storage import bytecode
from vecenv.storage.attributes import few_children
from vecenv.storage.refilling import form_of, global_generators, is_generator

_STATELESS = frozenset({"gymnasium", "gym", "stable_baselines3", "torch", "numpy", "vecenv"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_TORCH_DRAWS = re.compile("rand|normal|bernoulli|multinomial|poisson|dropout")
_MISSING = object()


class Variable(NamedTuple):
    holder: dict[str, Any] | type
    """The globals of a module, or a class."""
    name: str

    def get(self) -> Any:
        names = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return names.get(self.name)

    def set(self, value: object) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name, value)


class Ambient:
    """`layers` are the classes of the env's layers. `held` are the classes and functions in it."""

    def __init__(self, layers: Iterable[type], held: Iterable[object]) -> None:
        self.variables: dict[str, Variable] = {}
        self.drawn_from: set[str] = set()
        """The names of the global generators that the env's code calls."""
        self.named: dict[str, object] = {}
        """All the other objects that the code reads from a module."""
        self._globals = {id(each): name for name, each in global_generators().items()}
        self._seen: set[int] = set()
        for cls in layers:
            self._follow(cls, even_if_installed=True)
        for each in held:
            self._follow(each)

    def _follow(self, code: object, even_if_installed: bool = False) -> None:
        if id(code) in self._seen:
            return
        self._seen.add(id(code))
        if isinstance(code, types.FunctionType) and _is_the_envs(code, even_if_installed):
            self._read(code, None)
        elif isinstance(code, type):
            for method in _methods(code, even_if_installed):
                self._read(method, code)

    def _read(self, function: types.FunctionType, cls: type | None) -> None:
        for use in sorted(bytecode.uses(function.__code__)):
            first, *rest = use.names
            if use.is_global:
                self._resolve(function.__globals__, use.names, use, function)
            elif cls is None or first not in ("self", "cls") or not rest:
                continue
            elif first == "cls" or rest[0] == "__class__":
                self._resolve(cls, rest if first == "cls" else rest[1:], use, function)
            elif rest[0] not in _instance_attributes(cls):
                self._resolve(cls, rest, use, function)

    def _resolve(
        self, holder: Any, names: Iterable[str], use: bytecode.Use, function: types.FunctionType
    ) -> None:
        """Follow a dotted name through modules and classes, as far as any other object."""
        names = list(names)
        for at, name in enumerate(names):
            if isinstance(holder, type):
                holder = next((base for base in holder.__mro__ if name in vars(base)), holder)
            value = (holder if isinstance(holder, dict) else vars(holder)).get(name, _MISSING)
            is_last = at == len(names) - 1
            if isinstance(value, types.ModuleType | type) and not (is_last and use.assigned):
                self._follow(value)
                holder = value if isinstance(value, type) else vars(value)
            elif value is _MISSING and not (is_last and use.assigned):
                return
            else:
                self._note(Variable(holder, name), use.assigned or use.changed, function)
                return

    def _note(self, variable: Variable, is_changed: bool, user: types.FunctionType) -> None:
        holder, name = variable
        value = variable.get()
        home = holder.get("__name__") if isinstance(holder, dict) else holder.__module__
        path = f"{home}.{name}" if isinstance(holder, dict) else f"{home}:{holder.__name__}.{name}"
        owner = value
        if inspect.isroutine(value):
            owner = getattr(inspect.unwrap(value), "__self__", value)  # type: ignore[arg-type]
        if id(owner) in self._globals:
            self.drawn_from.add(self._globals[id(owner)])
        elif str(home).startswith("torch") and _TORCH_DRAWS.match(name):
            self.drawn_from.add("torch")
        elif not _may_keep_state(str(home)) or hasattr(type(value), "__set__"):
            return
        elif isinstance(value, types.FunctionType) and not is_changed:
            self._follow(value, even_if_installed=_package(value) == _package(user))
        elif is_changed or self._changes_by_itself(owner, 2):
            if self.variables.setdefault(path, variable).holder is not holder:
                self.variables[f"{path} in {user.__qualname__}"] = variable
        else:
            self.named[path] = value
            self._follow(type(value))

    def _changes_by_itself(self, value: object, depth: int) -> bool:
        if id(value) in self._globals:
            self.drawn_from.add(self._globals[id(value)])
            return False
        cls = type(value)
        if is_generator(value) or (hasattr(cls, "__next__") and not hasattr(cls, "fileno")):
            return True
        if isinstance(value, type | types.ModuleType) or inspect.isroutine(value):
            return False
        for method in _methods(cls, False) if form_of(value) else ():
            own = (use for use in bytecode.uses(method.__code__) if use.names[0] == "self")
            if any(use.assigned or use.changed for use in own):
                return True
        inside = (child for _, child in few_children(value))
        return depth > 0 and any(self._changes_by_itself(each, depth - 1) for each in inside)


def find(path: str) -> Variable:
    """For a variable that only the saved env's code led to, through an object that it had made."""
    home, _, name = path.partition(" in ")[0].rpartition(".")
    module, _, cls = home.partition(":")
    with contextlib.suppress(KeyError, AttributeError):
        found = sys.modules[module]
        return Variable(getattr(found, cls) if cls else vars(found), name)
    raise LookupError(f"this program has no {path}")


def _package(function: types.FunctionType) -> str:
    return str(function.__module__).partition(".")[0]


def _may_keep_state(module: str) -> bool:
    package = module.partition(".")[0]
    return package not in _STATELESS and package not in sys.stdlib_module_names


def _is_the_envs(function: types.FunctionType, even_if_installed: bool) -> bool:
    is_installed = function.__code__.co_filename.startswith(_INSTALLED)
    return _may_keep_state(str(function.__module__)) and (even_if_installed or not is_installed)


@functools.lru_cache(1024)
def _methods(cls: type, even_if_installed: bool) -> list[types.FunctionType]:
    """Those that may run between a reset and a checkpoint."""
    return [
        method
        for name, method in bytecode.methods_of(cls)
        if name not in ("__init__", "__post_init__", "__del__", "close", "render")
        and _is_the_envs(method, even_if_installed)
    ]


@functools.lru_cache(1024)
def _instance_attributes(cls: type) -> frozenset[str]:
    uses = (use for _, method in bytecode.methods_of(cls) for use in bytecode.uses(method.__code__))
    assigned = (use.names for use in uses if use.assigned and len(use.names) == 2)
    return frozenset(name for owner, name in assigned if owner == "self")
