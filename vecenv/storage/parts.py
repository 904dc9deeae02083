"""Finds the parts of an env that a copy must refer to, since they cannot be replaced.

A checkpoint is loaded into envs that their factories have built. A simulator, an open file or a
class of the script's stays the object that the new env has, and is known by where it is in the env.
"""

import collections
import contextlib
import io
import sys
import types
from collections.abc import Iterable, Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import gymnasium
import numpy as np

from vecenv.simulators import SIMULATORS, Simulator

# How an env was built, and how it is shown, are the new run's business.
_OF_THE_BUILD = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
    | {"render_mode", "fullpath"}
)
_INNER = ("env", "_env", "aec_env")  # What wrappers call the env that they wrap.
_ATOMS = frozenset({bool, int, float, str, bytes, type(None), np.float32, np.float64, np.int64})
_CLOSED = (type, types.ModuleType, gymnasium.Space)


def layers_of(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    layers = [env]
    while not hasattr(type(layers[-1]), "unwrapped") or layers[-1].unwrapped is not layers[-1]:
        own = getattr(layers[-1], "__dict__", {})
        inner = next((own[name] for name in _INNER if name in own), None)
        if not hasattr(inner, "step") or any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def attributes_of(layer: Any) -> dict[str, Any]:
    """Those that are its state."""
    drawing = [name for each in SIMULATORS for name in each.drawing_attributes(layer)]
    left_out = _OF_THE_BUILD.union(drawing)
    return {name: value for name, value in vars(layer).items() if name not in left_out}


class Parts:
    """The result of one walk through an env, from the layers at these depths."""

    def __init__(self, env: Any, depths: Iterable[int]) -> None:
        self.layers = layers_of(env)
        self.paths: dict[int, list[str]] = {}
        """By the id of each part, the places where it was met."""
        self.natives: list[tuple[Any, Simulator]] = []
        self.constants: list[Any] = []
        """Objects of the env's module or class, which the env may tell apart with `is`."""
        self.arrays: list[np.ndarray] = []
        self._by_path: dict[str, Any] = {}
        self._found: dict[int, list[str]] = {}
        self._functions: dict[str, types.FunctionType] = {}
        self._classes: dict[tuple[str, str], type] = {}
        self._simulators = {cls: each for each in SIMULATORS for cls in each.native_types()}
        self._native_types = tuple(self._simulators)
        self._named: set[int] = set()
        for depth, layer in enumerate(self.layers):
            self._note(layer, f"layer {depth}")
            self._note_names(type(layer))
        self._walk([(f"layer {depth}", attributes_of(self.layers[depth])) for depth in depths])

    def _note(self, part: Any, path: str) -> None:
        self.paths.setdefault(id(part), []).append(path)
        self._by_path[path] = part

    def _note_names(self, cls: type) -> None:
        if cls.__module__.startswith("gymnasium."):
            return
        # A class that came by value has globals of its own, which only its methods lead to.
        names = {**getattr(getattr(cls, "step", None), "__globals__", {}), **vars(cls)}
        for name, value in names.items():
            kind = type(value)
            if isinstance(value, type):
                self._classes[_name_of(value)] = value
            elif kind is object or (_name_of(kind)[0] == cls.__module__ and _is_plain(value)):
                self._named.add(id(value))
                self._note(value, f"{cls.__name__}'s {name}")

    def _walk(self, pending: list[tuple[str, Any]]) -> None:
        seen = {id(layer): layer for layer in self.layers}  # Holding them keeps their ids unique.
        while pending:
            path, value = pending.pop()
            native = isinstance(value, self._native_types)
            if stays := native or _is_outside(value):
                self._note(value, path)
            if id(value) in seen:
                continue
            seen[id(value)] = value
            self._classes[_name_of(type(value))] = type(value)
            if native:
                kind = next(cls for cls in self._native_types if isinstance(value, cls))
                self.natives.append((value, self._simulators[kind]))
            elif id(value) in self._named:
                self.constants.append(value)
            elif isinstance(value, np.ndarray) and not stays:
                self.arrays.append(value)
            elif isinstance(value, types.FunctionType):
                self._functions[function_key(value)] = value
            inside = [
                (f"{path}.{key}", child)
                for key, child in _children(value)
                if type(child) not in _ATOMS
                and (not stays or isinstance(child, self._native_types))
            ]
            pending += reversed(inside)

    # A pickle calls the next three, by name, on the parts of the env that it is loaded into.

    def find(self, paths: list[str]) -> Any:
        for path in paths:
            part = self._by_path.get(path)
            if part is not None and self._found.setdefault(id(part), paths) == paths:
                return part
        raise LookupError(f"it has nothing to take the place of the saved env's {paths[0]}")

    def find_class(self, base: type, module: str, name: str) -> type:
        """A copy of a class would fail every `isinstance`, and an enum's members every `==`."""
        if (module, name) in self._classes:
            return self._classes[module, name]
        with contextlib.suppress(KeyError, AttributeError):
            return getattr(sys.modules[module], name)
        cls: type
        for cls in reversed(type.__subclasses__(base)):
            if _name_of(cls) == (module, name):
                return cls
        raise LookupError(f"this program has no class {module}.{name}")

    def rebind(
        self, key: str, python: tuple[int, int], copy: types.FunctionType
    ) -> types.FunctionType:
        """A function that came by value, with the globals of the one that the new env has."""
        if python != sys.version_info[:2]:
            raise LookupError(f"it holds a function of Python {python[0]}.{python[1]}")
        twin = self._functions.get(key)
        if twin is None or twin.__code__.co_code != copy.__code__.co_code:
            return copy
        code = (
            twin.__code__ if twin.__code__.co_consts == copy.__code__.co_consts else copy.__code__
        )
        bound = types.FunctionType(
            code, twin.__globals__, None, copy.__defaults__, copy.__closure__
        )
        bound.__qualname__, bound.__kwdefaults__ = copy.__qualname__, copy.__kwdefaults__
        bound.__module__, bound.__dict__ = copy.__module__, copy.__dict__
        return bound


def function_key(function: types.FunctionType) -> str:
    return f"{function.__module__}:{function.__qualname__}:{function.__code__.co_names}"


def _name_of(cls: type) -> tuple[str, str]:
    return getattr(cls, "__module__", ""), cls.__name__  # SWIG's have no module.


def _is_plain(value: Any) -> bool:
    equals: Any = type(value).__eq__
    own_pickle: Any = type(value).__reduce_ex__
    plain = equals is object.__eq__ and own_pickle is object.__reduce_ex__
    return plain and hasattr(value, "__dict__")


def _is_outside(value: Any) -> bool:
    """Whether it is none of the env's state: a log, code, or memory that others write to."""
    if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        is_console = value in (sys.stdout, sys.stderr)
        return is_console or (not value.closed and value.seekable() and not value.readable())
    if isinstance(value, np.memmap):
        return value.mode not in ("c", None)
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        tensor: Any = value
        return tensor.is_cpu and tensor.is_shared()
    if isinstance(value, types.BuiltinFunctionType):  # OpenCV's name no module to be found in.
        return value.__module__ is None and isinstance(value.__self__, types.ModuleType | None)
    return _name_of(type(value)) == ("_csv", "writer") or isinstance(value, SharedMemory)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        # Any other key's text may hold an address.
        yield from (
            (key if type(key) in _ATOMS else k, child)
            for k, (key, child) in enumerate(value.items())
        )
    elif isinstance(value, list | tuple | collections.deque):
        yield from enumerate(value)
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                yield name, cell.cell_contents
    elif not isinstance(value, _CLOSED) and type(value).__dictoffset__:
        yield from vars(value).items()
