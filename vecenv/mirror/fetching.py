"""Fetches a value of one of the user's modules from the parent: now, at its first use, or never."""

import contextlib
import pickle
import sys
import types
from typing import Any, NoReturn

from vecenv.errors import VecEnvError
from vecenv.mirror import store
from vecenv.mirror.bytecode import names_in_functions

Path = tuple[str, ...]
"""From a module to a global, to a class's attribute, or to a function's defaults."""
Home = tuple[str, str] | None
"""A module and a name under which the same object is to be found."""


class Unsent(Exception):
    """Its message is the parent's reason."""


class Absent:
    """Stands for a value that could not be sent, and says so if it is used."""

    def __init__(self, message: str) -> None:
        vars(self)["_message"] = message

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise VecEnvError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries probe whatever a module holds.
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __getitem__ = __setitem__ = __iter__ = __len__ = __enter__ = _refuse
    __exit__ = __setattr__ = __contains__ = _refuse


def fetch(module: str, path: Path, home: Home, early: object = None) -> Any:
    if home and (found := getattr(sys.modules.get(home[0]), home[1], None)) is not None:
        return found
    if isinstance(early, bytes):
        return pickle.loads(early)
    pickled = store.reader().ask("value", module, *path) or "the run never asked for it"
    if isinstance(pickled, str):
        raise Unsent(pickled)
    return pickle.loads(pickled)


def problem(module: types.ModuleType, path: Path, reason: object) -> str:
    name = ".".join((module.__name__, *path))
    return f"{name} cannot be sent to the envs ({reason}); set it inside the factory."


def may_wait(module: types.ModuleType, name: str) -> bool:
    """Whether every use of this global would go through the module's `__getattr__`."""
    if not isinstance(vars(module).get("__getattr__", _PutOff(module)), _PutOff):
        return False
    with contextlib.suppress(Exception):
        code = module.__loader__.get_code(module.__name__)  # type: ignore[union-attr]
        return {name, "globals", "vars"}.isdisjoint(names_in_functions(code))
    return False


def put_off(module: types.ModuleType, name: str, home: Home) -> None:
    """Load it at its first use. It may be the trainer's model, which would import torch."""
    early = store.reader().ask("small", module.__name__, name)
    vars(module).pop(name, None)
    vars(module).setdefault("__getattr__", _PutOff(module)).names[name] = early, home


class _PutOff:
    def __init__(self, module: types.ModuleType) -> None:
        self.names: dict[str, tuple[bytes | str | None, Home]] = {}
        self._module = module

    def __call__(self, name: str) -> Any:
        module = self._module
        if name == "__all__":
            return [each for each in (*vars(module), *self.names) if each[0] != "_"]
        if name not in self.names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        early, home = self.names[name]
        try:
            value = fetch(module.__name__, (name,), home, early)
        except Unsent as reason:
            value = Absent(problem(module, (name,), reason))
        return vars(module).setdefault(name, value)
