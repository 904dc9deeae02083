"""Finds the state that an env keeps outside itself: in modules, classes and global generators.

The search follows the names in the env's methods, but not in its constructor: the new run has run
that too. Stored checkpoints hold the paths that are made here.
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

from vecenv.bytecode import Change, changes_argument, uses
from vecenv.introspection import global_generators, package_of
from vecenv.storage import classes
from vecenv.storage.attributes import ATOMS, FEW, children, few_children
from vecenv.storage.refilling import form_of, is_generator

_STATELESS = frozenset({"gymnasium", "gym", "stable_baselines3", "torch", "numpy", "vecenv"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_TORCH_DRAWS = re.compile("rand|normal|bernoulli|multinomial|poisson|dropout")
_MISSING = object()
_DEPTH, _MOST_NUMBERS = 2, 4096
_as_built: dict[tuple[int, str], tuple["Variable", object]] = {}
"""Each variable that envs' code reads, and its fingerprint when an env was last built."""


class Variable(NamedTuple):
    """A place outside an env, in which the env may keep state."""

    holder: dict[str, Any] | type | types.CellType | types.FunctionType
    """A module's globals, a class, a variable of an enclosing function, or a function."""
    name: str

    def get(self, default: object = None) -> Any:
        if isinstance(self.holder, types.CellType):
            try:
                return self.holder.cell_contents
            except ValueError:  # It is empty.
                return default
        if isinstance(self.holder, types.FunctionType):
            return getattr(self.holder, self.name)
        names = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return names.get(self.name, default)

    def set(self, value: object) -> None:
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name, value)


class Variables:
    """The variables that an env's code names, sorted into state and constants.

    Args:
        layers: The classes of the env and its wrappers.
        held: The classes and functions that their attributes lead to.
    """

    def __init__(self, layers: Iterable[type], held: Iterable[object]) -> None:
        self.changing: dict[str, Variable] = {}
        """By path, the variables that are state."""
        self.drawn_from: set[str] = set()
        """The names of the global generators that the env's code calls."""
        self.constant: dict[str, Variable] = {}
        """By path, the other variables that the code reads."""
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
        if isinstance(code, types.FunctionType) and _is_env_code(code, even_if_installed):
            self._read(code, None)
        elif isinstance(code, type):
            for method in _methods(code, even_if_installed):
                self._read(method, code)

    def _read(self, function: types.FunctionType, cls: type | None) -> None:
        """Note the variables that a method of `cls`, or a plain function, names.

        A function that an env holds is pickled with its own closure and defaults.
        """
        if cls is not None or "<" not in function.__qualname__:
            for name in ("__defaults__", "__kwdefaults__"):
                if any(type(each) not in ATOMS for _, each in children(getattr(function, name))):
                    self._note(Variable(function, name), False, function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for root, (first, *rest), change in uses(function.__code__):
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
            scope = user.__qualname__ if holder is user else "<enclosed>"
            home, path = user.__module__, f"{user.__module__}:{scope}.{name}"
        owner = value
        if inspect.isroutine(value):
            owner = getattr(inspect.unwrap(value), "__self__", value)
        if id(owner) in self._globals:
            self.drawn_from.add(self._globals[id(owner)])
        elif str(home).startswith("torch") and _TORCH_DRAWS.match(name):
            self.drawn_from.add("torch")
        elif not _may_keep_state(str(home)) or hasattr(type(value), "__set__"):
            return
        elif isinstance(value, types.FunctionType) and not is_changed:
            is_at_home = package_of(value.__module__) == package_of(user.__module__)
            self._follow(value, even_if_installed=is_at_home)
        elif is_changed or self._changes_by_itself(owner, _DEPTH) or _has_changed(variable):
            if self.changing.setdefault(path, variable).holder is not holder:
                self.changing[f"{path} in {user.__qualname__}"] = variable
        else:
            self.constant[path] = variable
            self._follow(type(value))

    def _changes_by_itself(self, value: object, depth: int) -> bool:
        """Whether merely using the value may change it, as with a generator or an iterator."""
        if id(value) in self._globals:
            self.drawn_from.add(self._globals[id(value)])
            return False
        cls = type(value)
        if is_generator(value) or (hasattr(cls, "__next__") and not hasattr(cls, "fileno")):
            return True
        if isinstance(value, type | types.ModuleType) or inspect.isroutine(value):
            return False
        methods = _methods(cls, False) if form_of(value) else ()
        if any(changes_argument(method.__code__) for method in methods):
            return True
        inside = (child for _, child in few_children(value))
        return depth > 0 and any(self._changes_by_itself(each, depth - 1) for each in inside)


def note_built(layers: tuple[type, ...]) -> None:
    """Remember the constants of a new env with layers of these classes.

    Some changes show in no method's bytecode: `rng.shuffle(DECK)`, or what `apply` assigns.
    """
    for variable in _constants(layers):
        _as_built[id(variable.holder), variable.name] = variable, _fingerprint(variable.get())


@functools.lru_cache(64)
def _constants(layers: tuple[type, ...]) -> list[Variable]:
    found = Variables(layers, ())
    changed = (each for each in found.changing.values() if _has_changed(each))
    return [*found.constant.values(), *changed]


def _has_changed(variable: Variable) -> bool:
    known = _as_built.get((id(variable.holder), variable.name))
    return known is not None and known[1] != _fingerprint(variable.get())


def _fingerprint(value: object, depth: int = _DEPTH) -> object:
    """A summary that changes when `value` does. Of large data, only the first items count."""
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else value.flat[:_MOST_NUMBERS].tobytes()
    if isinstance(value, list | tuple | dict | set | deque) and depth:
        items = itertools.islice(value.values() if isinstance(value, dict) else value, FEW)
        return len(value), [_fingerprint(item, depth - 1) for item in items]
    return repr(value) if type(value) in ATOMS else id(value)


def find(path: str) -> Variable:
    """The variable at a path in a checkpoint, for when the new env's code does not lead to it."""
    home, _, name = path.partition(" in ")[0].rpartition(".")
    module, _, cls = home.partition(":")
    with contextlib.suppress(KeyError, AttributeError):
        found = sys.modules[module]
        return Variable(getattr(found, cls) if cls else vars(found), name)
    raise LookupError(f"this program has no {path}")


def _may_keep_state(module: str) -> bool:
    package = package_of(module)
    return package not in _STATELESS and package not in sys.stdlib_module_names


def _is_env_code(function: types.FunctionType, even_if_installed: bool) -> bool:
    """Whether to read a function. An installed package's are read only if it defines the env."""
    is_installed = function.__code__.co_filename.startswith(_INSTALLED)
    return _may_keep_state(str(function.__module__)) and (even_if_installed or not is_installed)


@classes.remembered
def _methods(cls: type, even_if_installed: bool) -> list[types.FunctionType]:
    """The methods of a class that may run between a reset and a checkpoint."""
    return [
        method
        for name, method in classes.methods_of(cls)
        if name not in ("__init__", "__post_init__", "__del__", "close", "render")
        and _is_env_code(method, even_if_installed)
    ]
