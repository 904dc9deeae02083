"""The script as a worker has it: a `__main__` that was never run, and loads names as needed.

The script's classes exist once in a worker, and have `__main__`'s globals. Each env's factory has
globals of its own, so that what it hands to its env is that env's alone. The exception is a
function that changes what a class reads, or the reverse: the two must see the same object.
"""

from __future__ import annotations

import contextlib
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from vecenv.errors import VecEnvError
from vecenv.mirror.fetching import Unsent, fetch, problem
from vecenv.mirror.reading import GlobalsUsage

_IN_A_CLASS = re.compile(r"\w\.(?!<locals>)")
_ABOUT = ("__name__", "__file__", "__package__", "__doc__")
_SIMPLE = (type, types.FunctionType, types.ModuleType, bool, int, float, str, tuple)


class Outline(NamedTuple):
    """A module that cannot be imported, without its values."""

    about: dict[str, Any]
    """The module's `__name__`, `__file__` and the like."""
    names: frozenset[str]
    simple: tuple[str, ...]
    """The names of the module's classes, functions, modules and constants: all cheap to load."""

    @classmethod
    def of(cls, module: object) -> Outline:
        found = dict(getattr(module, "__dict__", {}))
        names = [name for name in found if isinstance(name, str) and not name.startswith("__")]
        about = {name: found[name] for name in _ABOUT if isinstance(found.get(name), str)}
        simple = tuple(name for name in names if issubclass(type(found[name]), _SIMPLE))
        return cls(about, frozenset(names), simple)


def stand_in(module: types.ModuleType, name: str, outline: Outline) -> None:
    """Make an empty module stand for the parent's module `name`, and load each value on demand."""

    def load(attribute: str) -> Any:
        if attribute == "__all__":
            return outline.simple
        if attribute not in outline.names:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        try:
            value = fetch(name, (attribute,))
        except Unsent as reason:
            raise VecEnvError(problem(name, (attribute,), reason)) from None
        return vars(module).setdefault(attribute, value)

    vars(module).update(outline.about, __getattr__=load, __dir__=lambda: sorted(outline.names))


class _Script:
    """The worker's `__main__`, and what the script's functions are so far known to use of it."""

    def __init__(self, outline: Outline) -> None:
        self.module = types.ModuleType("__main__")
        self.first: dict | None = None
        """The first factory's own globals, in place of which it has those of `__main__`."""
        self.uses: dict[str, frozenset[str]] = {}
        self.of_classes: set[str] = set()
        self.changed: set[str] = set()
        self.computes_names = False
        self.unfetched = list(outline.simple)
        stand_in(self.module, "__main__", outline)

    def note(self, qualified_name: str, usage: GlobalsUsage) -> bool:
        """Note a function of the script, and say whether it must have `__main__`'s globals."""
        is_method = bool(_IN_A_CLASS.search(qualified_name))
        self.uses[qualified_name] = usage.names
        self.changed |= usage.changed
        reached = [qualified_name] if is_method or qualified_name in self.of_classes else []
        for name in reached:
            reached += self.uses.get(name, frozenset()) - self.of_classes
            self.of_classes.update(reached)
        self.computes_names |= usage.computes_names
        return (
            is_method or usage.computes_names or bool(usage.names & self.of_classes & self.changed)
        )


_script: _Script


def install(outline: Outline) -> None:
    """Replace this process's `__main__` with a stand-in for the script."""
    global _script
    _script = _Script(outline)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = _script.module


def make_function(
    make: Callable, arguments: tuple, qualified_name: str, usage: GlobalsUsage, in_factory: bool
) -> object:
    """Unpickle a function of the script, with `__main__`'s globals or with its factory's."""
    code, own_globals, *rest = arguments
    if in_factory and _script.first is None:
        _script.first = own_globals
    common = _script.note(qualified_name, usage) or not in_factory or own_globals is _script.first
    return make(code, vars(_script.module) if common else own_globals, *rest)


def fill_function(function: types.FunctionType, filling: tuple) -> None:
    """Set a function's state, but keep each global that has a value: envs may be using it."""
    fill, state, references = filling
    sent, present = state[1]["__globals__"], function.__globals__
    sent.update({name: present[name] for name in sent if name in present})
    sent.update(references)
    fill(function, state)


def finish_loading() -> None:
    """Fetch the script's simple values if code computes names: `globals()` skips `__getattr__`."""
    if _script.computes_names:
        names, _script.unfetched = _script.unfetched, []
        for name in names:
            with contextlib.suppress(VecEnvError):
                getattr(_script.module, name)
