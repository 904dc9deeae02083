"""Loads a value of the script or of a module from the snapshot: now, at its first use, or never."""

import contextlib
import pickle
import sys
import types
from typing import Any, NoReturn

from vecenv.bytecode import mentions
from vecenv.errors import VecEnvError
from vecenv.mirror import store

Path = tuple[str, ...]
"""The names that lead from a module to a global, a class's attribute or a function's defaults."""
Home = tuple[str, str] | None
"""A module and a name under which the same object is to be found."""
NOT_RECORDED = "a recording holds only what the env's code names"


class Unsent(Exception):
    """The snapshot lacks a value. The message is the reason."""


class Absent:
    """Stands for a value that could not be sent, and says so if it is used."""

    def __init__(self, message: str) -> None:
        vars(self)["_message"] = message

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise VecEnvError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries probe whatever a module holds.
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __getitem__ = __setitem__ = __iter__ = __len__ = __enter__ = _refuse
    __exit__ = __setattr__ = __contains__ = __eq__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __matmul__ = __rmatmul__ = __float__ = __index__ = __fspath__ = __array__ = _refuse
    __hash__ = object.__hash__


def is_stored(module: str, path: Path) -> bool:
    """Whether the snapshot has a value at this path, or a reason for lacking one."""
    return _stored(module, path) is not None


def _stored(module: str, path: Path) -> bytes | str | None:
    entries = store.reader().entries
    return entries.get(("value", module, *path)) or entries.get(("small", module, *path))


def fetch(module: str, path: Path, home: Home = None) -> Any:
    """The value at a path: the object at `home` if this process has it, or else the stored one.

    Raises:
        Unsent: The snapshot lacks the value.
    """
    if home and (found := getattr(sys.modules.get(home[0]), home[1], None)) is not None:
        return found
    pickled = _stored(module, path) or NOT_RECORDED
    if isinstance(pickled, str):
        raise Unsent(pickled)
    return pickle.loads(pickled)


def problem(module: str, path: Path, reason: object) -> str:
    """The message for the use of a value that could not be sent."""
    name = ".".join((module, *path))
    return f"{name} cannot be sent to the envs ({reason}). Create it, or name it, in the factory."


def defer(module: types.ModuleType, path: Path, home: Home) -> bool:
    """Arrange to load a global only at its first use, and say whether that could be arranged.

    A global that no env's code names may be the trainer's, and import much that envs do not need.
    """
    if len(path) > 1 or ("small", module.__name__, *path) not in store.reader().entries:
        return False
    loader = vars(module).get("__getattr__", _Deferred(module))
    if not isinstance(loader, _Deferred) or _read_directly(module, path[0]):
        return False
    loader.homes[path[0]] = home
    vars(module)["__getattr__"] = loader
    vars(module).pop(path[0], None)
    return True


def _read_directly(module: types.ModuleType, name: str) -> bool:
    """Whether the module's own functions may use a global, which goes round `__getattr__`."""
    with contextlib.suppress(Exception):
        code = module.__loader__.get_code(module.__name__)  # type: ignore[union-attr]
        functions = (each for each in code.co_consts if isinstance(each, types.CodeType))
        return any(mentions(each) & {name, "globals", "vars"} for each in functions)
    return True


class _Deferred:
    """A module's `__getattr__`, which loads the globals that `defer` took out."""

    def __init__(self, module: types.ModuleType) -> None:
        self.homes: dict[str, Home] = {}
        self._module = module

    def __call__(self, name: str) -> object:
        module = self._module
        if name == "__all__":
            return [each for each in (*vars(module), *self.homes) if each[0] != "_"]
        if name not in self.homes:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        try:
            value = fetch(module.__name__, (name,), self.homes[name])
        except Unsent as reason:
            value = Absent(problem(module.__name__, (name,), reason))
        return vars(module).setdefault(name, value)
