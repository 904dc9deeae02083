"""One walk through an env, which finds the parts that a copy must refer to and not replace.

A checkpoint is loaded into envs that their factories have built. A simulator, an open file, shared
memory or a class of the script's stays the object that the new env has, and is known by its path:
where it is in the env.
"""

import io
import mmap
import sys
import types
from collections.abc import Iterable, Sequence
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

from vecenv.arrays import C_DATA, bytes_of, owner_of, span_of
from vecenv.introspection import global_generators
from vecenv.simulators import native_types
from vecenv.storage import refilling
from vecenv.storage.attributes import ATOMS, attributes_of, children
from vecenv.storage.origin import Origin
from vecenv.storage.variables import Variables
from vecenv.system.mappings import Mappings

_CONNECTED = ("synchronize", "queues", "sharedctypes", "connection", "managers")
_CONNECTED_MODULES = frozenset(f"multiprocessing.{name}" for name in _CONNECTED)


class Survey:
    """Sorts what some layers of an env hold by how a checkpoint must treat it.

    Args:
        layers: The env's wrappers from the outside in, and then the env.
        depths: The indices of the layers whose attributes are copied.
        origin: What the env was built with.
        saved: The paths of variables that a checkpoint holds, and that so count as state here too.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        depths: Iterable[int],
        origin: Origin,
        saved: Iterable[str] = (),
    ) -> None:
        self.paths: dict[int, list[str]] = {}
        """By the id of each part that stays, the places where it was met."""
        self.by_path: dict[str, Any] = {}
        """By path, each part that stays."""
        self.natives: list[Any] = []
        """The simulators' objects, such as an `MjData`, which a load fills in place."""
        self.outside: list[Any] = []
        """The parts that are none of the env's state, such as a log or shared memory."""
        self.constants: list[Any] = []
        """Objects of the env's module or class, which the env may tell apart with `is`."""
        self.refillable: dict[str, Any] = {}
        """By path, the objects that others hold too, and that a load fills in place."""
        self.functions: dict[str, types.FunctionType] = {}
        """By `function_key`, the functions that the env holds."""
        self.classes: dict[tuple[str, str], type] = {}
        """By `name_of`, the classes of all the objects that the walk met."""
        self.seen: dict[int, object] = {id(layer): layer for layer in layers}
        """By id, every object that the walk met."""
        self._named: set[int] = set()
        self._named_classes: dict[tuple[str, str], type] = {}
        self._mappings = Mappings()
        copied = {f"layer {depth}": layers[depth] for depth in depths}
        for depth, layer in enumerate(layers):
            self._note(layer, f"layer {depth}")
            self._note_names(type(layer))
        self._walk([(path, attributes_of(layer)) for path, layer in copied.items()])
        held = [*self.classes.values(), *self.functions.values()]
        self.variables = Variables(map(type, copied.values()), held)
        for path in filter(self.variables.constant.__contains__, saved):
            self.variables.changing[path] = self.variables.constant.pop(path)
        self._find_shared(origin, copied)

    def _note(self, part: object, path: str) -> None:
        self.paths.setdefault(id(part), []).append(path)
        self.by_path[path] = part

    def _note_names(self, cls: type) -> None:
        """Note the classes and the sentinel objects in a layer's class and module."""
        if cls.__module__.startswith("gymnasium."):
            return
        # A class that came by value has globals of its own, which only its methods lead to.
        names = {**getattr(getattr(cls, "step", None), "__globals__", {}), **vars(cls)}
        for name, value in names.items():
            kind = type(value)
            if isinstance(value, type):
                self._named_classes[name_of(value)] = value
            elif kind is object or (name_of(kind)[0] == cls.__module__ and _is_plain(value)):
                self._named.add(id(value))
                self._note(value, f"{cls.__name__}'s {name}")

    def class_named(self, module: str, name: str) -> type | None:
        """The class of this name that the env holds an instance of, or that its modules define."""
        return self.classes.get((module, name)) or self._named_classes.get((module, name))

    def _walk(self, pending: list[tuple[str, Any]]) -> None:
        seen, natives = self.seen, tuple(native_types())
        while pending:
            path, value = pending.pop()
            native = isinstance(value, natives)
            if stays := native or self.is_outside(value):
                self._note(value, path)
            if id(value) in seen:
                continue
            seen[id(value)] = value  # Holding it keeps its id unique.
            self.classes[name_of(type(value))] = type(value)
            if stays:
                (self.natives if native else self.outside).append(value)
            elif id(value) in self._named:
                self.constants.append(value)
            elif isinstance(value, types.FunctionType):
                self.functions[function_key(value)] = value
            inside = [
                (f"{path}.{key}", child)
                for key, child in children(value)
                if type(child) not in ATOMS and (not stays or isinstance(child, natives))
            ]
            pending += reversed(inside)

    def _find_shared(self, origin: Origin, copied: dict[str, Any]) -> None:
        """Find the objects that a module, a class or the script holds as well as the env."""
        roots = {path: variable.get() for path, variable in self.variables.changing.items()}
        constants = {path: variable.get() for path, variable in self.variables.constant.items()}
        for path, value in (constants | roots).items():
            if self.is_outside(value):
                self._note(value, path)
                self.outside.append(value)
        self._walk([(path, value) for path, value in roots.items() if type(value) not in ATOMS])
        roots |= {f"capture {k}": value for k, value in enumerate(origin.captured)}
        for path, layer in copied.items() if origin.is_shared else ():
            state = attributes_of(layer)
            lasting = refilling.lasting_parts(layer)
            roots |= {f"{path}.{name}": part for name, part in lasting if name in state}
        known = {*map(id, global_generators().values())}
        pending = [*reversed(roots.items())]
        while pending:
            path, value = pending.pop()
            if type(value) in ATOMS or id(value) in known or id(value) in self.paths:
                continue
            known.add(id(value))
            if refilling.form_of(value) and not self.is_outside(value):
                self.refillable[path] = value
                pending += ((f"{path}.{k}", part) for k, part in refilling.lasting_parts(value))

    def is_outside(self, value: object) -> bool:
        """Whether a value is a log, compiled code, or something that another process uses too."""
        cls = type(value)
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            is_console = value in (sys.stdout, sys.stderr)
            return is_console or (not value.closed and value.seekable() and not value.readable())
        if isinstance(value, (np.ndarray, memoryview, mmap.mmap, *C_DATA)):
            return self._is_shared_memory(value)
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            tensor: Any = value
            return tensor.is_cpu and (tensor.is_shared() or self._is_shared_memory(tensor))
        if isinstance(value, types.BuiltinFunctionType):  # OpenCV's name no module to be found in.
            return value.__module__ is None and isinstance(value.__self__, types.ModuleType | None)
        if name_of(cls) == ("_csv", "writer") or isinstance(value, SharedMemory):
            return True
        return any(name_of(base)[0] in _CONNECTED_MODULES for base in cls.__mro__[:-1])

    def _is_shared_memory(self, value: object) -> bool:
        if isinstance(value, np.memmap) and value.mode not in ("c", None):
            return True
        owner = owner_of(value) if isinstance(value, np.ndarray) else value
        if isinstance(owner, np.ndarray | bytes | bytearray) or type(owner).__name__ == "PyCapsule":
            return False
        if hasattr(owner, "_wrapper"):  # One of multiprocessing's arrays, on any system.
            return True
        held = bytes_of(value)
        return held is not None and self._mappings.at(span_of(held).start) is not None


def function_key(function: types.FunctionType) -> str:
    """A name by which a function is found again in another run."""
    return f"{function.__module__}:{function.__qualname__}:{function.__code__.co_names}"


def name_of(cls: type) -> tuple[str, str]:
    """The module and name by which a class is found again in another run."""
    return getattr(cls, "__module__", ""), cls.__name__  # SWIG's have no module.


def _is_plain(value: object) -> bool:
    """Whether an object compares by identity and is pickled as its attributes."""
    equals: Any = type(value).__eq__
    own_pickle: Any = type(value).__reduce_ex__
    plain = equals is object.__eq__ and own_pickle is object.__reduce_ex__
    return plain and hasattr(value, "__dict__")
