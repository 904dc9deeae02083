"""Reads an env's code to find what it shares with the other envs of its process, and changes.

No code of the env's is run: names are looked up in the dicts of modules, classes and instances.
"""

import functools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from vecenv.bytecode import MUTATORS, Access, accesses, changes_argument
from vecenv.introspection import enclosed, namespace
from vecenv.isolation.fork_shared import is_shared_by_forks
from vecenv.isolation.user_code import ATOMS, CACHE, CONTAINERS, is_users, walk

_MISSING: Any = object()
_INNER_ENVS = ("env", "aec_env", "gym_env", "_env")


class Named(NamedTuple):
    """A value, and the dotted name by which the env's code reaches it."""

    name: str
    value: Any


class _AnyInstance(NamedTuple):
    """Stands for `self` in the methods of a class of which no instance is at hand."""

    cls: type


def nested_envs(env: object) -> list[Any]:
    """An env and all the envs inside it, from the outside in, whichever library's they are.

    Unlike a checkpoint's layers, these go on beneath an env that says that it is unwrapped.
    """
    layers = {id(env): env}
    while True:
        inner = (namespace(env).get(name) for name in _INNER_ENVS)
        env = next((each for each in inner if hasattr(type(each), "step")), env)
        if id(env) in layers:
            return list(layers.values())
        layers[id(env)] = env


class EnvCode:
    """What the code that was given to `add` names and changes.

    Args:
        packages: The libraries whose code is read, besides the user's.
        before_copying: Whether factories are yet to be copied. A global that only a factory names
            is then not shared, since each env will get a copy.
    """

    def __init__(self, packages: Collection[str] = (), before_copying: bool = False) -> None:
        self.packages, self._before_copying = packages, before_copying
        self.shared: dict[int, Named] = {}
        """By id, the globals, class attributes and enclosed variables that the code names."""
        self.defaults: list[Named] = []
        """The default arguments that all envs' calls share."""
        self.variables: dict[str, Callable[[], object]] = {}
        """By name, how to read each global and class attribute that the code names."""
        self.foreign: dict[int, Any] = {}
        """By id, the libraries' modules, functions and objects that were reached."""
        self.words: set[str] = set()
        """Every global and attribute that the code mentions."""
        self._parts_of_shared: set[int] = set()
        self._assigned: list[Named] = []
        self._changed_if_shared: list[Named] = []
        self._changed_through_self: list[tuple[Access, object]] = []
        self._shared_kinds: set[type] = set()
        """The user's classes of which an instance is shared, or will be once a cache is filled."""
        self._seen: dict[tuple[int, ...], object] = {}
        self._unread: list[tuple[types.FunctionType, object, bool]] = []

    def add(self, values: Iterable[object] = (), layers: Iterable[object] = ()) -> None:
        """Read the methods of envs and wrappers, and the code in values such as a factory."""
        for layer in layers:
            self._add_class(type(layer), layer)
        for value in values:
            self._add_value(value, shared=False)
        while self._unread:
            self._read(*self._unread.pop())

    def is_shared(self, value: object) -> bool:
        """Whether a value is one of the `shared` values, or lies inside one."""
        return id(value) in self._parts_of_shared

    def changed(self) -> Iterator[Named]:
        """The shared things that the code assigns, or changes in place."""
        yield from self._assigned
        yield from (each for each in self._changed_if_shared if self.is_shared(each.value))
        for access, value in self._changed_through_self:  # It may hold a shared thing by now.
            for depth, key in enumerate(access.path[1:], 2):
                value = _look_up(value, key)[0]
                if self.is_shared(value) and (depth < len(access.path) or access.change == "item"):
                    yield Named(".".join(access.path), value)
        for cls in self._shared_kinds:
            if method := _method_that_changes_self(cls, self.words, self.packages):
                yield Named(f"an object through {cls.__name__}.{method}", None)

    def _is_new(self, *key: object) -> bool:
        ids = tuple(map(id, key))
        return self._seen.setdefault(ids, key) is key

    def _add_value(self, value: object, shared: bool, first_argument: object = _MISSING) -> None:
        if type(value) in ATOMS or not self._is_new(value, shared, first_argument):
            return
        for part in walk(value, self.packages):
            if (kind := type(part)) in ATOMS:
                continue
            if shared:
                self._parts_of_shared.add(id(part))
            cls = part if issubclass(kind, type) else kind
            if kind is types.FunctionType:
                self._unread.append((part, first_argument, shared))
            elif is_users(cls.__module__, self.packages):
                self._add_class(cls)
                if shared and cls is not part and not is_shared_by_forks(part):
                    self._shared_kinds.add(cls)
            else:
                self.foreign[id(part)] = part
                if shared and kind is CACHE:
                    self._shared_kinds.update(self._classes_made_by(part.__wrapped__))

    def _classes_made_by(self, function: Any) -> Iterator[type]:
        for name in getattr(getattr(function, "__code__", None), "co_names", ()):
            value = function.__globals__.get(name)
            if issubclass(type(value), type) and is_users(value.__module__, self.packages):
                yield value

    def _add_class(self, cls: type, instance: object = _MISSING) -> None:
        if not self._is_new(cls) and instance is _MISSING:
            return
        instance = _AnyInstance(cls) if instance is _MISSING else instance
        for base in (base for base in cls.__mro__ if is_users(base.__module__, self.packages)):
            self._parts_of_shared.add(id(base))
            for name, member in list(vars(base).items()):
                if name == "__init_subclass__":  # It runs at an import, and never for an env.
                    continue
                if type(member) is classmethod or name == "__new__":
                    self._add_value(member, True, cls)
                elif type(member) is staticmethod:
                    self._add_value(member, True)
                elif callable(member) or type(member) is property:
                    self._add_value(member, True, instance)

    def _read(self, function: types.FunctionType, first_argument: object, shared: bool) -> None:
        """Read a function. If it is not `shared`, each env has a copy of it and of its closure."""
        cells, module = enclosed(function), function.__globals__.get("__name__")
        if not is_users(
            module, self.packages
        ):  # A library's decorator or factory, round user's code.
            for value in cells.values():
                if callable(value) or not shared:
                    self._add_value(value, shared, first_argument)
            return
        for name, default in _defaults_of(function).items():
            self._add_value(default, shared)
            if shared and type(default) not in ATOMS:
                named = Named(f"the default of {name} in {function.__qualname__}", default)
                self.defaults.append(named)
                if changes_argument(function.__code__, name):
                    self._changed_if_shared.append(named)
        self.words.update(function.__code__.co_names)
        real_globals = {} if self._before_copying else namespace(sys.modules.get(str(module)))
        for access in accesses(function.__code__):
            self.words.update(access.path)
            name = access.path[0]
            if access.change == "name" and len(access.path) == 1:
                if shared or access.root == "global":
                    self._assigned.append(Named(name, None))
            elif access.root == "global":
                value = function.__globals__.get(name, _MISSING)
                self._follow(access, value, shared or real_globals.get(name, _MISSING) is value)
                if value is not _MISSING:
                    self.variables[name] = functools.partial(function.__globals__.get, name)
            elif access.root == "cell":
                self._follow(access, cells.get(name, _MISSING), shared)
            elif access.root == "module":
                self._follow(access, sys.modules.get(name, _MISSING), True)
            else:
                self._follow(access, first_argument, False)
                if (use := access.counting_mutators()).change and "metadata" not in use.path:
                    self._changed_through_self.append((use, first_argument))

    def _follow(self, access: Access, value: object, shared: bool) -> None:
        """Look up each part of a dotted name in turn, from the value of the first."""
        whole = ".".join(access.path)
        path = access.path[:-1] if access.change == "name" else access.path
        # Gymnasium's own envs write to their class's metadata, on which no result depends.
        if "metadata" in path:
            return
        last, in_library = None, False
        for depth, key in enumerate(path):
            if depth:
                holder, (value, is_classes) = value, _look_up(value, key)
                shared = shared or is_classes
            if value is _MISSING:
                break
            if depth and shared and not in_library:
                holder = _class_of(holder) if is_classes else holder
                self.variables[".".join(path[: depth + 1])] = functools.partial(
                    _stored, holder, key
                )
            in_library = in_library or _is_library(value, self.packages)
            last = Named(".".join(path[: depth + 1]), value)
            if in_library:
                self.foreign[id(value)] = value
            elif isinstance(value, types.ModuleType):
                shared = True
                self._parts_of_shared.add(id(value))
            elif shared or access.root != "self":
                self._add_value(value, shared)
                if shared and type(value) not in ATOMS:
                    self.shared.setdefault(id(value), last)
        if last is None or in_library:
            return
        if access.change == "name":
            self._changed_if_shared.append(last._replace(name=whole))
        elif access.change or _is_changed_by(last.value, path[-1]):
            self._changed_if_shared.append(last)


def _defaults_of(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    last = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(last), **(function.__kwdefaults__ or {})}


def _method_that_changes_self(cls: type, words: set[str], packages: Collection[str]) -> str | None:
    """The name of a method that changes its instance, and that `words` has or a call runs."""
    for base in (base for base in cls.__mro__ if is_users(base.__module__, packages)):
        for name, method in vars(base).items():
            is_called = name == "__call__" or (name in words and not name.startswith("__"))
            is_function = type(method) is types.FunctionType
            if is_called and is_function and changes_argument(method.__code__):
                return name
    return None


def _class_of(value: Any) -> type:
    if type(value) is _AnyInstance:
        return value.cls
    return value if issubclass(type(value), type) else type(value)


def _stored(holder: object, key: str) -> object:
    return _look_up(holder, key)[0]


def _look_up(value: Any, key: str) -> tuple[Any, bool]:
    """An attribute that is stored and not computed, and whether it is a class's."""
    cls = value.cls if type(value) is _AnyInstance else type(value)
    if key == "__class__":
        return cls, True
    if issubclass(cls, type) and type(value) is not _AnyInstance:
        cls = value
    elif key in namespace(value):
        return namespace(value)[key], False
    elif _is_set_on_instances(cls, key):
        return _MISSING, False
    found = next((vars(base)[key] for base in cls.__mro__ if key in vars(base)), _MISSING)
    return _MISSING if hasattr(type(found), "__get__") else found, True


def _is_set_on_instances(cls: type, key: str) -> bool:
    """Whether a class attribute is only a default, in place of which `self` gets its own."""
    if not any(key in vars(base) and not callable(vars(base)[key]) for base in cls.__mro__):
        return False
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return any(
        access.root == "self" and access.path[1:] == (key,) and access.change == "name"
        for member in members
        if type(member) is types.FunctionType and member.__name__ in ("__init__", "reset")
        for access in accesses(member.__code__)
    )


def _is_library(value: object, packages: Collection[str]) -> bool:
    if issubclass(type(value), types.ModuleType):
        return not is_users(namespace(value).get("__name__"), packages)
    return issubclass(type(value), type) and not is_users(value.__module__, packages)


def _is_changed_by(value: object, method: str) -> bool:
    """Whether calling the method of this name changes a container, an array or a space."""
    if issubclass(type(value), Space):
        return method == "sample"
    return method in MUTATORS and issubclass(type(value), (*CONTAINERS, np.ndarray))
