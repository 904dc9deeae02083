"""Finds what the envs' code names, by following references and bytecode from the factories.

A named value is sent whatever its size, and only named values go into a recording. Attributes are
matched by name alone: if any of that code reads `.gravity`, that of every module and namespace
within reach is named.
"""

import collections
import contextlib
import functools
import gc
import importlib.machinery
import importlib.util
import logging
import os
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium

from vecenv.bytecode import mentions
from vecenv.introspection import namespace, package_of
from vecenv.mirror.catalogue import FOUNDATIONS, Catalogue, globals_of
from vecenv.mirror.reading import COMPUTING_NAMES, Reads, reads
from vecenv.mirror.redaction import holds_settings, settings_of
from vecenv.mirror.sets import is_set_of_strings
from vecenv.pickling import singleton_name

_NUMBERS = {type(None), bool, int, float, complex}
_DEAD_ENDS = (logging.Logger, types.FrameType, types.CodeType, types.GeneratorType)
_LONGEST_NAME = 200
_MOST_MODULES = 5000  # A data set may have millions of strings that look like entry points.


class Reach:
    """All the values, names and packages that can be reached from those given to `add`."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.names: set[str] = set()
        """The attributes that the code reads, and the strings that may be attributes' names."""
        self.packages: set[str] = set()
        """The top-level packages that the code uses."""
        self.variables: set[str] = set()
        """The environment variables that the user's functions name."""
        self.has_sets_of_strings = False
        """Whether a set of strings was reached, whose order a slower pickler then has to keep."""
        self._catalogue = catalogue
        self._followed = {*catalogue.mirrored, *catalogue.users}
        """The modules whose code is read in full: the script, the user's, and those that define
        envs.
        """
        self._todo: list[object] = []
        self._seen: dict[int, object] = {}
        self._globals: set[tuple[str, str]] = set()
        """The module and name of each global that the module's own code reads."""
        self._attributes: set[tuple[str, str]] = set()
        """The module and name of each global that other code takes from the module."""
        self._imported: set[str] = set()
        self._held: set[str] = set()
        """The modules that some code holds as objects, and so may read any attribute of."""
        self._waiting: dict[str, list[tuple[str | None, object]]] = collections.defaultdict(list)
        """By name, the attributes that no code has read yet, each with the module that has it."""
        self._settings: dict[int, dict[str, Any]] = {}
        """By id, the attributes of each object or class of which `holds_settings` is true."""
        self._new_settings: list[int] = []
        self._holds_settings: Callable[[type], bool] = functools.cache(
            functools.partial(holds_settings, users=catalogue.users)
        )
        self._unpacks = False
        """Whether some code reads all of an object's attributes, so that none can be left out."""

    def add(self, *values: object) -> None:
        """Follow these values to everything that they name."""
        self._todo += values
        while self._todo:
            while self._todo:
                self._visit(self._todo.pop())
            # An object of which no code reads anything by name is for code that was not seen.
            new, self._new_settings = self._new_settings, []
            for key in list(self._settings) if self._unpacks else new:
                if self._unpacks or self.names.isdisjoint(self._settings[key]):
                    self._todo += self._settings.pop(key).values()

    def has_global(self, module: str, name: str, value: object) -> bool:
        """Whether the code names a module's global, or reaches its value by another name."""
        is_alias = self.has(value) and not isinstance(value, str)
        return is_alias or (module, name) in self._globals or self.is_attribute(module, name)

    def has(self, value: object) -> bool:
        """Whether this very object was reached."""
        return id(value) in self._seen

    def is_attribute(self, module: str, name: str) -> bool:
        """Whether code gets a global from its module, as `from __main__ import name` does."""
        return (module, name) in self._attributes

    def unnamed_attributes(self, value: object) -> list[str]:
        """The attributes of a settings object that no code names, and a recording leaves out.

        Numbers are never left out: they are no secrets, and code that was not seen may need them.
        """
        data = self._settings.get(id(value), {})
        return [key for key in data if key not in self.names and type(data[key]) not in _NUMBERS]

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _NUMBERS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is str:
            self._text(value)
        elif issubclass(kind, types.ModuleType):
            self._hold(namespace(value).get("__name__", ""))
        elif kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, _DEAD_ENDS) or singleton_name(value):
            self._todo.append(kind)
        elif self._holds_settings(kind):
            self._offer_settings(value)
            self._todo.append(kind)
        else:
            self.has_sets_of_strings |= is_set_of_strings(value)
            self._todo.append(kind)
            self._todo += [each for each in gc.get_referents(value) if type(each) not in _NUMBERS]

    def _text(self, text: str) -> None:
        """Follow a string, which may name an attribute, a module, an entry point or an env id."""
        if len(text) > _LONGEST_NAME:
            return
        self._name([text])
        if text in gymnasium.registry:
            self._todo.append(gymnasium.registry[text])
        module, colon, rest = text.partition(":")
        if colon and module.replace(".", "").isidentifier() and len(self._imported) < _MOST_MODULES:
            self._todo.append(rest)
            self._take(module, [rest.partition(".")[0]])
        elif text in self._followed:
            self._hold(text)
        elif (parts := text.rpartition("."))[0] in self._followed:
            self._take(parts[0], parts[2:])

    def _name(self, names: Iterable[str]) -> None:
        """Note names that the code reads, and follow the attributes that were waiting for them."""
        for name in names:
            self.names.add(name)
            for module, value in self._waiting.pop(name, ()):
                self._todo.append(value)
                if module:
                    self._attributes.add((module, name))

    def _offer(self, module: str | None, attributes: dict[str, Any]) -> None:
        """Follow each attribute as soon as some code reads one of its name."""
        for name, value in attributes.items():
            self._waiting[name].append((module, value))
        self._name(self.names.intersection(attributes))

    def _offer_settings(self, owner: object) -> dict[str, Any]:
        data = self._settings[id(owner)] = settings_of(owner)
        self._new_settings.append(id(owner))
        self._offer(None, data)
        return data

    def _class(self, cls: type) -> None:
        module = str(cls.__module__)
        self._import(module)
        self._todo += cls.__bases__
        if module not in self._followed:  # Of a library's class, only what takes the settings.
            self._todo.append(None if self._is_skipped(module) else vars(cls).get("__init__"))
            return
        data = self._offer_settings(cls) if self._holds_settings(cls) else {}
        for name, member in vars(cls).copy().items():
            if name[:2] == "__":
                self._todo += [member] if callable(member) else []
            elif name not in data:
                self._todo.append(member)

    def _function(self, function: types.FunctionType) -> None:
        self._todo.append(function.__closure__)
        if _is_generated(function):
            return
        self._todo += [function.__defaults__, function.__kwdefaults__]
        self._todo += [value for name, value in vars(function).items() if name != "__module__"]
        found = function.__globals__
        module = str(found.get("__name__"))
        self._import(module)
        if module in self._followed:
            code = reads(function.__code__)
            self._code(code, module, found, code.globals)
            if not code.globals.isdisjoint(COMPUTING_NAMES):
                self._hold(module)
        elif not self._is_skipped(module):
            self._name(mentions(function.__code__))

    def _code(self, code: Reads, module: str, found: dict[str, Any], used: set[str]) -> None:
        """Follow the code of a module, whose globals are `found`, and of which it reads `used`."""
        self._name(code.attributes | (code.globals & {"import_module"}))
        self._todo += code.strings
        if not (code.attributes | code.globals).isdisjoint(("environ", "getenv")):
            self.variables |= code.strings & os.environ.keys()
        for name in used & found.keys():
            self._globals.add((module, name))
            self._todo.append(found[name])
        for name, taken in code.imports:
            with contextlib.suppress(ImportError, ValueError):
                name = importlib.util.resolve_name(name, found.get("__package__"))
                if taken:
                    self._take(name, taken)
                else:
                    self._hold(package_of(name))
                    self._hold(name)
        if module in self._catalogue.users:
            for name in code.unpacked | code.searched:
                if name in found and type(found[name]) is types.ModuleType:
                    if found[name].__name__ in self._followed:
                        self._take(found[name].__name__, ["*"])
                elif name in found or (name != "self" and name in code.unpacked):
                    self._unpacks = True

    def _take(self, module: str, names: Iterable[str]) -> None:
        """Follow `from module import names`."""
        self._import(module)
        found = globals_of(sys.modules.get(module))
        for name in found if "*" in names else names:
            if name in found:
                self._attributes.add((module, name))
                self._todo.append(found[name])
            elif name.isidentifier():
                self._import(f"{module}.{name}")

    def _hold(self, module: str) -> None:
        """Follow a module that the code has as an object, and so may read any attribute of."""
        self._import(module)
        if module not in self._held and not self._is_skipped(module):
            self._held.add(module)
            self._offer(module, globals_of(sys.modules.get(module)))
        if module == "pickle":  # What the envs load may be an instance of any class of the script.
            self._todo += [
                v for v in globals_of(sys.modules["__main__"]).values() if type(v) is type
            ]

    def _import(self, module: str) -> None:
        """Follow the code that a worker runs when it imports a module."""
        if not module or module in self._imported:
            return
        self._imported.add(module)
        self.packages.add(package_of(module))
        self._import(module.rpartition(".")[0])
        found = namespace(sys.modules.get(module))
        if module not in sys.modules:
            self._not_yet_imported(module)
        elif module in self._catalogue.users and module in self._catalogue.mirrored:
            code = reads(_code_of(found.get("__spec__")))
            for name, taken in code.imports:  # Only what the top level goes on to read counts.
                with contextlib.suppress(ImportError, ValueError):
                    name = importlib.util.resolve_name(name, found.get("__package__"))
                    self._take(name, code.globals.intersection(taken))
            used = {name for name in code.globals if type(found.get(name)) is types.ModuleType}
            self._code(code._replace(imports=[], strings=set()), module, found, used)
        elif module in self._followed and module not in self._catalogue.users:
            modules = (v for v in found.copy().values() if type(v) is types.ModuleType)
            self.packages.update(package_of(each.__name__) for each in modules)

    def _not_yet_imported(self, module: str) -> None:
        """Follow all the code of a module that only a worker will import."""
        if self._is_skipped(module) or (spec := _find(module)) is None:
            return
        top = _code_of(spec)
        if not self._catalogue.is_users(module, spec.origin):
            self._name(mentions(top))
            return
        found = {"__package__": spec.parent}
        self._code(reads(top)._replace(strings=set()), module, found, set())
        for code in top.co_consts:
            if isinstance(code, types.CodeType):
                self._code(reads(code), module, found, set())

    def _is_skipped(self, module: str) -> bool:
        """Whether a module is a basic library's, such as NumPy's, and reads no user's settings."""
        top = package_of(module)
        is_basic = top in FOUNDATIONS or top in sys.stdlib_module_names
        return is_basic and module not in self._followed


def _is_generated(function: types.FunctionType) -> bool:
    """Whether `dataclass` wrote a method. Such a method mentions every field, used or not."""
    return function.__code__.co_filename == "<string>" and function.__name__[:2] == "__"


def _find(module: str) -> importlib.machinery.ModuleSpec | None:
    """A module's spec. Unlike `importlib.util.find_spec`, this imports no parent package."""
    parent, _, name = module.rpartition(".")
    with contextlib.suppress(Exception):
        if not parent or parent in sys.modules:
            return importlib.util.find_spec(module)
        if (above := _find(parent)) and above.submodule_search_locations and name:
            return importlib.machinery.PathFinder.find_spec(
                module, list(above.submodule_search_locations)
            )
    return None


def _code_of(spec: Any) -> types.CodeType:
    """The top-level code of a module, or empty code if it has no source."""
    with contextlib.suppress(Exception):
        if isinstance(code := spec.loader.get_code(spec.name), types.CodeType):
            return code
    return compile("", "", "exec")
