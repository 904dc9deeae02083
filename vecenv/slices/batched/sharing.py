"""Finds out whether the order in which the envs' own code runs could matter.

In a batch, each env's wrapper runs up to its call of `step` before any of them goes on. That shows
if they all draw from one generator, write to one buffer, hold a lock or time that call. Such code
is found by reading it, since by running it the harm would be done. A false alarm costs only speed.
"""

import enum
import functools
import inspect
import logging
import pathlib
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from vecenv.slices.batched.forms import Part
from vecenv.slices.batched.uses import Item, Name, Use, summary_of

_GENERATORS = ("random", "numpy.random", "torch", "scipy.stats")
_OWN_GENERATORS = ("default_rng", "Generator", "RandomState", "Random")
_TRUSTED = sys.stdlib_module_names | {"numpy", "gymnasium"}
"""Packages whose functions change nothing but what they are given."""
_UNCHANGING = (
    int, float, complex, str, bytes, range, slice, frozenset, type(None), enum.Enum, np.generic,
    np.dtype, np.ufunc, pathlib.PurePath, logging.Logger, types.GetSetDescriptorType,
)  # fmt: skip
_READERS = {"shape", "dtype", "size", "ndim", "copy", "astype", "get", "items", "keys", "values"}
_OF_THE_PROCESS = {
    "time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns", "now",
    "process_time", "thread_time", "default_timer", "alarm", "setitimer", "seterr", "chdir",
}  # fmt: skip
"""Clocks and settings of the process. Used round the step beneath, they must see only one env's."""
_MOST_FUNCTIONS = 100
_MISSING = object()


class _Found(Exception):
    """Some code rules out a batch, whatever the other envs do. The message says how."""


def why_in_turn(chains: Mapping[int, Iterable[Part]]) -> str | None:
    """Why each env must finish its step before the next begins, or None if they need not."""
    users: dict[int | str, int] = {}
    held = []  # Or an id might come up twice.
    for env, chain in chains.items():
        for part in chain:
            if not part.form.has_user_code:
                continue
            name = type(part.instance).__name__
            try:
                reach = _Reach(part)
            except _Found as found:
                return f"{name} {found}"
            except Exception as error:  # Its attributes may be anything.
                return f"{name} has code that cannot be followed ({error})"
            held.append(reach)
            for key, (text, _) in reach.things.items():
                if users.setdefault(key, env) != env:
                    return f"{name} uses {text}, which the envs share"
    return None


class _Reach:
    """Collects in `things` the objects that one wrapper's or env's code may change."""

    def __init__(self, part: Part) -> None:
        self.things: dict[int | str, tuple[str, object]] = {}
        """By each object's id: the code's name for the object, and the object."""
        self._root = part.instance
        self._seen: set[tuple[int, int]] = set()
        self._in_step = True
        if part.is_custom:
            self._follow(part.instance, Name("self", False, ("step",), Use.OTHER))
        # Resets keep their order among themselves, so only what they assign can reach a step.
        self._in_step = False
        self._follow(part.instance, Name("self", False, ("reset",), Use.OTHER))

    def _note(self, thing: object, name: object, use: Use) -> None:
        if self._in_step or use is Use.WRITE:
            self.things.setdefault(id(thing), (str(name), thing))

    def _note_generator(self, module: object) -> bool:
        for generator in _GENERATORS:
            if f"{module}.".startswith(f"{generator}."):
                if self._in_step:
                    self.things[generator] = f"the global generator of {generator}", None
                return True
        return False

    def _read(self, function: types.FunctionType, owner: object = _MISSING) -> None:
        """Follow all that a function names. A method is given the object that it is called on."""
        if (id(function), id(owner)) in self._seen:
            return
        self._seen.add((id(function), id(owner)))
        if len(self._seen) > _MOST_FUNCTIONS:
            if self._in_step:
                raise _Found("calls too much code to tell whether the envs share any of it")
            return
        code, summary = function.__code__, summary_of(function.__code__)
        if self._in_step and summary.has_with:
            raise _Found(f"has a `with` in {code.co_name}, which may hold for one env at a time")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for variable in summary.assigned_globals:
            self._note(function.__globals__, variable, Use.WRITE)
        for variable in summary.assigned_cells:
            self._note(cells[variable], variable, Use.WRITE)
        for module in summary.imported:
            self._note_generator(module)
        variables, begun = _variables(function, cells, owner), None
        for name in summary.names:
            scope = function.__globals__ if name.is_global else variables
            if name.variable in scope:
                self._follow(scope[name.variable], name)
            last = name.path[-1] if name.path else name.variable
            if name.is_global and last in _OF_THE_PROCESS:
                begun = name
            if begun and self._in_step and last == "step":
                raise _Found(f"calls {begun} before the step beneath it")
        if owner is not _MISSING and "super" in code.co_names:
            for method in code.co_names:
                for base in type(owner).__mro__:
                    if type(inherited := vars(base).get(method)) is types.FunctionType:
                        self._call(inherited, owner, Name("super()", False, (method,), Use.OTHER))

    def _follow(self, value: object, name: Name) -> None:
        """Go along a name's path, and note what it ends in."""
        for step in name.path:
            holder, value = value, _step(value, step)
            if value is _MISSING:
                if type(step) is Item and name.use is Use.WRITE:
                    self._note(holder, name, name.use)
                return
            if isinstance(holder, types.ModuleType) and (
                step in _OWN_GENERATORS or self._note_generator(holder.__name__)
            ):
                return
            if type(step) is str and _binds(holder, step, value):
                self._call(value.fget if type(value) is property else value, holder, name)
                return
        self._use(value, name)

    def _call(self, method: object, owner: object, name: Name) -> None:
        if type(method) is classmethod:
            method, owner = method.__func__, owner if isinstance(owner, type) else type(owner)
        if type(method) is types.FunctionType and (owner is self._root or not _trusted(method)):
            if not self._note_generator(method.__module__):
                self._read(method, owner)
        elif name.path and name.path[-1] in _READERS:
            self._use_items(owner, name)
        elif not _unchanging(owner):
            self._note(owner, name, Use.OTHER)

    def _use_items(self, table: object, name: Name) -> None:
        """A lookup changes nothing, but the code may change or call any item that it finds."""
        items = table.values() if isinstance(table, dict) else table
        if isinstance(table, dict | list) and (id(table), 0) not in self._seen:
            self._seen.add((id(table), 0))
            for item in cast(Iterable, items):
                self._use(item, name._replace(path=(), use=Use.OTHER))

    def _use(self, value: object, name: Name) -> None:
        if _unchanging(value) or name.use is Use.OPERAND:
            return
        if name.use is Use.WRITE:
            self._note(value, name, name.use)
        elif name.use is Use.LOOKUP and type(value) in (dict, list, np.ndarray):
            self._use_items(value, name)
        elif isinstance(value, types.ModuleType):
            self._note_generator(value.__name__)
        elif type(value) is types.MethodType:
            self._call(value.__func__, value.__self__, name)
        elif type(value) is types.BuiltinFunctionType:
            if not isinstance(value.__self__, types.ModuleType | type):
                self._call(value, value.__self__, name)
            self._note_generator(value.__module__)
        elif isinstance(value, functools.partial):
            for each in (value.func, *value.args, *value.keywords.values()):
                self._use(each, name)
        elif callable(value):
            self._use_callable(value, name)
        else:
            self._note(value, name, name.use)

    def _use_callable(self, value: Any, name: Name) -> None:
        home = _step(value, "__module__") if isinstance(value, type) else type(value).__module__
        if type(value) in (types.FunctionType, type(np.random.default_rng)):
            home = value.__module__
        if self._note_generator(home) or isinstance(value, type):
            return
        if type(value) is types.FunctionType:
            if not _trusted(value):
                self._read(value)
        elif (wrapped := _step(value, "__wrapped__")) is not _MISSING:
            self._use(wrapped, name)
        elif str(home).partition(".")[0] not in _TRUSTED:
            self._call(_step(value, "__call__"), value, name)
        else:
            self._call(None, getattr(value, "__self__", None), name)


def _variables(
    function: types.FunctionType, cells: dict[str, types.CellType], owner: object
) -> dict[str, Any]:
    """The local variables whose values are known before a call."""
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
    known = dict(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
    known |= function.__kwdefaults__ or {}
    known |= {name: _step(cell, "cell_contents") for name, cell in cells.items()}
    return known | ({arguments[0]: owner} if arguments and owner is not _MISSING else {})


def _step(holder: Any, step: str | Item) -> Any:
    """An attribute or an item, found without running any code of the user's."""
    try:
        if isinstance(step, Item):
            return holder[step.key] if type(holder) in (dict, list, tuple) else _MISSING
        if step in ("__class__", "cell_contents", "unwrapped"):
            return getattr(holder, step)
        if isinstance(holder, types.ModuleType):
            return vars(holder)[step]
        found = inspect.getattr_static(holder, step)
        if type(found) is types.MemberDescriptorType:
            return getattr(holder, step)
        return found.__func__ if type(found) is staticmethod else found
    except (AttributeError, LookupError, TypeError, ValueError):
        return _MISSING


def _binds(holder: object, name: str, value: object) -> bool:
    """Whether an attribute is a method or a property of its holder."""
    if isinstance(holder, type):
        return type(value) is classmethod
    inherited = (vars(base)[name] for base in type(holder).__mro__ if name in vars(base))
    return hasattr(type(value), "__get__") and next(inherited, None) is value


def _trusted(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] in _TRUSTED


def _unchanging(value: object) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(item, type) or _unchanging(item) for item in value)
    return value is _MISSING or isinstance(value, _UNCHANGING)
