"""Brings the user's own modules, as a worker imports them, to the state that the parent's have.

Only the worker knows what a module looks like when it is new. So the parent sends a digest of each
value, and the worker asks for those that differ.

A changed value that cannot be pickled is treated in one of three ways. If the module fills it in
itself, as in `if _db is None: _db = connect()`, it does so again, along with any flag such as
`_initialised`. If it was None or is new, using it is an error that names it. Any other keeps its
original value, with one warning.

Where two changed values hold one object inside them, each gets a copy, unless that object has a
global of its own. An object of over 8 MB has the value of the moment of its first use.
"""

import contextlib
import enum
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from vecenv.mirror import store
from vecenv.mirror.bytecode import usage
from vecenv.mirror.catalogue import Catalogue, Origin, namespace, public
from vecenv.mirror.digests import Digester
from vecenv.mirror.fetching import Absent, Home, Path, Unsent, fetch, may_wait, problem, put_off

Summary = dict[Path, tuple[bytes, Home]]

_MISSING = object()
_NEW = b""  # In place of the digest of an object that the script put where there was none.
_DEFINITIONS = (types.FunctionType, staticmethod, classmethod, property)


def values(module: object) -> dict[Path, Any]:
    """Globals come first, since the rest may be aliases of them."""
    name = namespace(module).get("__name__")
    paths: dict[Path, Any] = {
        (key,): value
        for key, value in public(module).items()
        if not issubclass(type(value), types.ModuleType)
    }
    for path, value in list(paths.items()):
        kind = type(value)
        if issubclass(kind, type) and kind is not enum.EnumMeta and value.__module__ == name:
            for key, member in vars(value).copy().items():
                if key[:2] != "__" or type(member) in _DEFINITIONS:
                    paths[(*path, key)] = member
    for path, value in list(paths.items()):
        if type(value) is types.FunctionType and value.__module__ == name:
            for key in ("__defaults__", "__kwdefaults__"):
                if defaults := getattr(value, key):
                    paths[(*path, key)] = defaults
    return paths


def summarize(name: str, catalogue: Catalogue, filled: Collection[str]) -> Summary:
    """`filled` names the globals that a worker's copy has values for, if that is known."""
    digest, summary = Digester(set(catalogue.own)), {}
    for path, value in values(sys.modules.get(name)).items():
        home = catalogue.home(value)
        is_new = home is not None and len(path) == 1 and bool(filled) and path[0] not in filled
        summary[path] = (_NEW if is_new else digest(value), None if home == (name, *path) else home)
    return summary


class _Change(NamedTuple):
    owner: object
    key: str
    fresh: Any
    new: Any


class Updater:
    """The worker's side."""

    def __init__(self, origins: dict[str, Origin]) -> None:
        self.notices: list[str] = []
        self._origins = origins
        self._digest = Digester({name for name, each in origins.items() if each.own})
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
        if not self._update(module, patient=True):
            self._waiting.append(module)

    def finish(self) -> None:
        """Call this when no import is under way."""
        while self._waiting:
            self._update(self._waiting.pop(0), patient=False)

    def _update(self, module: types.ModuleType, patient: bool) -> bool:
        """False if a value could not be loaded yet: it may need a module that is half imported."""
        name = module.__name__
        present, ask = values(module), store.reader().ask
        filled = [path[0] for path, value in present.items() if not path[1:] and value is not None]
        summary: Summary = ask("module", name, "__name__", *filled) or ask("module", name) or {}
        # On another machine, a path that the module works out for itself is the right one.
        elsewhere = name in self._origins and self._origins[name].file != _file_of(module)
        complete = True
        for path, (digest, home) in summary.items():
            fresh = present.get(path, _MISSING)
            if fresh is not _MISSING and self._digest(fresh) == digest:
                continue
            if elsewhere and isinstance(fresh, str | os.PathLike) and os.path.isabs(fresh):
                continue
            if digest == _NEW and may_wait(module, path[0]):
                put_off(module, path[0], home)
                continue
            try:
                new = fetch(name, path, home)
            except Exception as error:
                if patient and not isinstance(error, Unsent):
                    complete = False
                    continue
                new = self._substitute(module, path, fresh, str(error))
            # The flag of a set-up that this process has yet to do for itself.
            if new is not fresh and not (type(new) is bool and _is_cache(present, path)):
                self._assign(module, path, fresh, new)
                if issubclass(type(new), (type, types.FunctionType)):
                    present = values(module)
        return complete

    def _assign(self, module: object, path: Path, fresh: Any, new: Any) -> None:
        owner = module
        with contextlib.suppress(AttributeError):  # The owner was replaced by what cannot be sent.
            for key in path[:-1]:
                owner = getattr(owner, key)
            setattr(owner, path[-1], new)
            if type(fresh) in (list, dict, set):
                self._collections.append(_Change(owner, path[-1], fresh, new))

    def _substitute(self, module: types.ModuleType, path: Path, fresh: Any, reason: str) -> Any:
        """What to use for a value that cannot be sent."""
        if _is_cache(values(module), path):
            return fresh
        if fresh is None or fresh is _MISSING:  # Most likely the envs have no use for it.
            return Absent(problem(module, path, reason))
        self.notices.append(f"{problem(module, path, reason)} They have its original value.")
        return fresh


def _is_cache(present: dict[Path, Any], path: Path) -> bool:
    """Whether the module's own code fills this in when it finds it empty."""
    functions = (
        value.__func__ if type(value) in (staticmethod, classmethod) else value
        for value in present.values()
    )
    codes = (each.__code__ for each in functions if type(each) is types.FunctionType)
    return any(path[-1] in usage(code).cached for code in codes)


@contextlib.contextmanager
def _undone(changes: list[_Change]) -> Iterator[None]:
    for change in changes:
        setattr(change.owner, change.key, change.fresh)
    try:
        yield
    finally:
        for change in changes:
            setattr(change.owner, change.key, change.new)


def _file_of(module: types.ModuleType) -> str:
    return os.path.abspath(vars(module).get("__file__") or "")
