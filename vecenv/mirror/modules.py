"""Brings modules, as a worker imports them, to the state that the parent's had.

Only the worker knows what a module looks like when it is new. So a snapshot has a digest of each
value, and the worker loads those that differ.

A changed value may be missing from the snapshot. If the module fills it in itself, as in
`if _db is None: _db = connect()`, it does so again, along with any flag such as `_initialised`.
Otherwise, using the value is an error that names it.

Where two changed values hold one object inside them, each gets a copy.
"""

import contextlib
import enum
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vecenv.introspection import namespace
from vecenv.mirror import store
from vecenv.mirror.catalogue import Origin, globals_of
from vecenv.mirror.digests import UNKNOWN, Digester
from vecenv.mirror.fetching import Absent, Home, Path, Unsent, defer, fetch, is_stored, problem
from vecenv.mirror.reading import GlobalsUsage, usage

Summary = dict[Path, tuple[bytes, Home]]
"""For each stored value of a module: its digest, and where else the same object is held."""

_MISSING = object()
_DEFINITIONS = (types.FunctionType, staticmethod, classmethod, property)


def values(module: object) -> dict[Path, Any]:
    """By path, a module's globals, and the members and defaults of its classes and functions.

    Globals come first, since the rest may be aliases of them.
    """
    name = namespace(module).get("__name__")
    paths: dict[Path, Any] = {
        (key,): value
        for key, value in globals_of(module).items()
        if not issubclass(type(value), types.ModuleType)
    }
    owners = list(paths.items())
    for path, value in owners:
        kind, members = type(value), {}
        if issubclass(kind, type) and kind is not enum.EnumMeta and value.__module__ == name:
            if not path[1:] or value.__qualname__ == ".".join(path):  # Or it may hold itself.
                members = vars(value).copy()
        elif kind is types.FunctionType and value.__module__ == name:
            defaults = {key: getattr(value, key) for key in ("__defaults__", "__kwdefaults__")}
            paths.update({(*path, key): each for key, each in defaults.items() if each})
            members = {} if path[1:] or hasattr(value, "__wrapped__") else vars(value).copy()
        for key, member in members.items():
            if key[:2] != "__" or type(member) in _DEFINITIONS:
                paths[(*path, key)] = member
                owners.append(((*path, key), member))
    return paths


def is_as_defined(module: object, path: Path, value: object) -> bool:
    """Whether this is a module's function or class, still where its `def` or `class` put it."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__  # type: ignore[attr-defined]
    elif type(value) is property:
        value = value.fget
    found = namespace(module)
    if type(value) is types.FunctionType:
        # `functools.wraps` copies a name to another function, but not to that function's code.
        is_native = value.__globals__ is found and value.__code__.co_name == path[-1]
        return is_native and value.__qualname__ == ".".join(path)
    return (
        issubclass(type(value), type)
        and value.__module__ == found.get("__name__")
        and value.__qualname__ == ".".join(path)  # type: ignore[attr-defined]
    )


class _Change(NamedTuple):
    owner: object
    key: str
    fresh: Any
    new: Any


class Updater:
    """In a worker, replaces each value of a module whose digest differs from the snapshot's."""

    def __init__(self, origins: dict[str, Origin]) -> None:
        self.modules = {key[1] for key in store.reader().entries if key[0] == "module"}
        """The names of the modules that the snapshot has a summary of."""
        self._origins = origins
        self._digest = Digester({name for name, each in origins.items() if each.mirrored})
        self._waiting: list[types.ModuleType] = []
        self._collections: list[_Change] = []

    def execute(self, module: types.ModuleType, run: Callable[[], None]) -> None:
        """Run a module's code, and then update it.

        What the code adds to another module's collections is in them already, as the parent has
        run it too. A list must not get it twice, and a registry may refuse to.
        """
        changes = list(self._collections)
        lists = [(each.new, each.new.copy()) for each in changes if type(each.new) is list]
        try:
            run()
        except Exception:
            if not changes:
                raise
            with _undone(changes):
                run()
        for collection, contents in lists:
            collection[:] = contents
        if not self.update(module, patient=True):
            self._waiting.append(module)

    def finish(self) -> None:
        """Update the modules that had to wait. Call this when no import is under way."""
        while self._waiting:
            self.update(self._waiting.pop(0))

    def update(self, module: types.ModuleType, patient: bool = False) -> bool:
        """Give a module the snapshot's values.

        Args:
            patient: Whether to skip a value that fails to load, since it may need a module that is
                half imported.

        Returns:
            False if a value was skipped, so that the module must be updated again.
        """
        name, present = module.__name__, values(module)
        origin = self._origins.get(name, Origin())
        summary: Summary = store.reader().entries.get(("module", name), {})
        complete = True
        for path, (digest, home) in summary.items():
            fresh = present.get(path, _MISSING)
            if not (home or is_stored(name, path)):  # Version 2 stored only what differed.
                continue
            if fresh is not _MISSING and digest != UNKNOWN and self._digest(fresh) == digest:
                continue
            # On another machine, a path that the module works out for itself is the right one.
            is_path = isinstance(fresh, str | os.PathLike) and os.path.isabs(fresh)
            if is_path and not store.reader().live and origin.file != _file_of(module):
                continue
            # What a library assigns for itself is its state in one process, and is no setting.
            if not origin.mirrored and any(path[-1] in each.changed for each in _usages(present)):
                continue
            if (fresh is None or fresh is _MISSING) and defer(module, path, home):
                continue
            try:
                new = fetch(name, path, home)
            except Exception as error:
                if patient and not isinstance(error, Unsent):
                    complete = False
                    continue
                new = Absent(problem(name, path, error))
            # A cache, or the flag of a set-up that this process has yet to do for itself.
            if type(new) in (Absent, bool) and any(path[-1] in u.cached for u in _usages(present)):
                continue
            self._assign(module, path, fresh, new)
            if issubclass(type(new), (type, types.FunctionType)):
                present = values(module)
        return complete

    def _assign(self, module: object, path: Path, fresh: object, new: object) -> None:
        owner = module
        with contextlib.suppress(AttributeError):  # The owner was replaced by what cannot be sent.
            for key in path[:-1]:
                owner = getattr(owner, key)
            setattr(owner, path[-1], new)
            if type(fresh) in (list, dict, set):
                self._collections.append(_Change(owner, path[-1], fresh, new))


def _usages(present: dict[Path, Any]) -> Iterator[GlobalsUsage]:
    """What each function among a module's values does with globals."""
    functions = (
        value.__func__ if type(value) in (staticmethod, classmethod) else value
        for value in present.values()
    )
    return (usage(each.__code__) for each in functions if type(each) is types.FunctionType)


@contextlib.contextmanager
def _undone(changes: list[_Change]) -> Iterator[None]:
    """Put back the modules' original collections for a while."""
    for change in changes:
        setattr(change.owner, change.key, change.fresh)
    try:
        yield
    finally:
        for change in changes:
            setattr(change.owner, change.key, change.new)


def _file_of(module: types.ModuleType) -> str:
    return os.path.abspath(vars(module).get("__file__") or "")
