"""Finds the state that an env keeps outside itself: in modules, classes and global generators.

It follows the names in the env's methods. A constructor is left out, since the new run has run it.
"""

import contextlib
import functools
import inspect
import itertools
import re
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from vecenv.bytecode import Access, Change, accesses
from vecenv.storage import classes
from vecenv.storage.attributes import ATOMS, FEW, few_children
from vecenv.storage.refilling import form_of, global_generators, is_generator

_STATELESS = frozenset({"gymnasium", "gym", "stable_baselines3", "torch", "numpy", "vecenv"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_TORCH_DRAWS = re.compile("rand|normal|bernoulli|multinomial|poisson|dropout")
_MISSING = object()
_DEPTH, _MOST_NUMBERS = 2, 4096
_built: dict[int, tuple[object, object]] = {}
"""By id, each container that envs' code names, and its fingerprint when an env was last built."""


class Variable(NamedTuple):
    holder: dict[str, Any] | type | types.CellType
    """The globals of a module, a class, or a variable of the function that defined a class."""
    name: str

    def get(self, default: object = None) -> Any:
        if isinstance(self.holder, types.CellType):
            try:
                return self.holder.cell_contents
            except ValueError:  # It is empty.
                return default
        names = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return names.get(self.name, default)

    def set(self, value: object) -> None:
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict):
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
        """A function that is no method is saved with its own closure."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for root, (first, *rest), change in _uses(function):
            holder: Any = cls
            if root in ("global", "module"):
                holder = function.__globals__ if root == "global" else sys.modules
                rest = [first, *rest]
            elif cls is None:
                continue
            elif root == "cell":
                holder, rest = cells[first], [first, *rest]
            elif rest[:1] == ["__class__"]:
                rest = rest[1:]
            elif first != "cls" and classes.assigned_attributes(cls, True).intersection(rest[:1]):
                continue
            self._resolve(holder, rest, change, function)

    def _resolve(
        self, holder: Any, names: list[str], change: Change, user: types.FunctionType
    ) -> None:
        """Follow a dotted name through modules and classes, as far as any other object."""
        for at, name in enumerate(names):
            if isinstance(holder, type):
                holder = next((base for base in holder.__mro__ if name in vars(base)), holder)
            value = Variable(holder, name).get(_MISSING)
            is_assigned = change == "name" and at == len(names) - 1
            if isinstance(value, types.ModuleType | type) and not is_assigned:
                self._follow(value)
                holder = value if isinstance(value, type) else vars(value)
                continue
            if value is not _MISSING or is_assigned:
                self._note(Variable(holder, name), change is not None, user)
            return

    def _note(self, variable: Variable, is_changed: bool, user: types.FunctionType) -> None:
        holder, name = variable
        value = variable.get()
        if isinstance(holder, dict):
            home, path = holder.get("__name__"), f"{holder.get('__name__')}.{name}"
        elif isinstance(holder, type):
            home, path = holder.__module__, f"{holder.__module__}:{holder.__name__}.{name}"
        else:
            home, path = user.__module__, f"{user.__module__}:<enclosed>.{name}"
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
        elif is_changed or self._changes_by_itself(owner, _DEPTH) or _differs_from_built(value):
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
            if any(use.root == "self" and use.change for use in _uses(method)):
                return True
        inside = (child for _, child in few_children(value))
        return depth > 0 and any(self._changes_by_itself(each, depth - 1) for each in inside)


def note_built(layers: tuple[type, ...]) -> None:
    """Call this when an env has been built. Bytecode misses changes such as `rng.shuffle(DECK)`."""
    for value in _named_data(layers):
        _built[id(value)] = value, _fingerprint(value, _DEPTH)


@functools.lru_cache(64)
def _named_data(layers: tuple[type, ...]) -> list[object]:
    named = Ambient(layers, ()).named.values()
    return [value for value in named if isinstance(value, list | dict | set | deque | np.ndarray)]


def _differs_from_built(value: object) -> bool:
    return id(value) in _built and _built[id(value)][1] != _fingerprint(value, _DEPTH)


def _fingerprint(value: Any, depth: int) -> object:
    """Of the first items alone, so that large data costs little."""
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else value.flat[:_MOST_NUMBERS].tobytes()
    if isinstance(value, list | dict | set | deque) and depth:
        items = itertools.islice(value.values() if isinstance(value, dict) else value, FEW)
        return len(value), [_fingerprint(item, depth - 1) for item in items]
    return repr(value) if type(value) in ATOMS else id(value)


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
        for name, method in classes.methods_of(cls)
        if name not in ("__init__", "__post_init__", "__del__", "close", "render")
        and _is_the_envs(method, even_if_installed)
    ]


def _uses(function: types.FunctionType) -> list[Access]:
    return [each.counting_mutators() for each in accesses(function.__code__)]
