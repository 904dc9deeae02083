"""Resolves a copy's references to parts of the env that it is loaded into.

Stored checkpoints name the methods of `Parts`, so those keep their names and arguments.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from vecenv.simulators import Simulator, simulator_of
from vecenv.storage import refilling
from vecenv.storage.attributes import saves_itself
from vecenv.storage.origin import Origin
from vecenv.storage.survey import Survey, name_of

Decode = Callable[[Simulator, type, Any], Any]
"""`Simulator.decode`, done once for all the envs that are given the same state."""


class Parts:
    """Finds the new env's own objects while a copy is unpickled, and changes none of them.

    `natives` then lists the simulators' objects that the caller must load.
    """

    def __init__(
        self, layers: Sequence[Any], origin: Origin, decode: Decode, variables: Sequence[str]
    ) -> None:
        self.natives: list[tuple[Simulator, Any, Any, dict[str, Any]]] = []
        self._layers, self._origin, self._decode = layers, origin, decode
        self._variables = variables
        self._claims: dict[int, list[str]] = {}
        self._refilled: dict[str, Any] = {}

    @functools.cached_property
    def survey(self) -> Survey:
        """A walk through the new env. Most loads need none, and are several times faster for it."""
        depths = [k for k, layer in enumerate(self._layers) if not saves_itself(type(layer))]
        return Survey(self._layers, depths, self._origin, self._variables)

    def layer(self, depth: int) -> Any:
        """The new env's layer at this depth, counted from the outermost wrapper."""
        return self._layers[depth]

    def find(self, paths: list[str]) -> object:
        """The new env's object at one of the places where the saved env had one."""
        for path in paths:
            if self._claim(part := self.survey.by_path.get(path), paths):
                return part
        raise LookupError(f"it has nothing to take the place of the saved env's {paths[0]}")

    def _claim(self, part: object, paths: list[str]) -> bool:
        """Whether the part is free: one object must not take the place of two saved ones."""
        return part is not None and self._claims.setdefault(id(part), paths) == paths

    def native(self, paths: list[str], cls: type, state: object, held: dict[str, Any]) -> Any:
        """A simulator's object: the env's present one if the state fits it, or else a new one."""
        simulator, present = simulator_of(cls), self._present_native(paths, cls)
        decoded = self._decode(simulator, cls, state)
        native = simulator.native_for(present, decoded, held)
        if native is None:
            place = paths[0] if paths else cls.__name__
            raise LookupError(f"it has nothing to take the place of the saved env's {place}")
        self.natives.append((simulator, native, decoded, held))
        return native

    def _present_native(self, paths: list[str], cls: type) -> object:
        if place := _attribute_of_a_layer(*paths[:1]):  # That needs no survey.
            part = getattr(self._layers[place[0]], "__dict__", {}).get(place[1])
            if type(part) is cls and self._claim(part, paths):
                return part
        with contextlib.suppress(LookupError):
            if isinstance(part := self.find(paths), cls):
                return part
        return None

    def adopt(self, native: Any, state: object) -> None:
        """Note a simulator's object for loading, as version 1 needs: it stored states apart."""
        simulator = simulator_of(type(native))
        decoded = self._decode(simulator, type(native), state)
        held = simulator.held_by(native)
        if simulator.native_for(native, decoded, held) is not native:
            raise LookupError(f"its {type(native).__name__} has other parts than the saved one")
        self.natives.append((simulator, native, decoded, held))

    def refillable(self, path: str, form: refilling.Form) -> object:
        """The object that others hold too, or an empty one if the new run has none like it."""
        if path not in self._refilled:
            present = self.survey.refillable.get(path)
            self._refilled[path] = (
                present if refilling.form_of(present) == form else refilling.blank(form)
            )
        return self._refilled[path]

    def find_class(self, base: type, module: str, name: str) -> type:
        """This program's class of that name. A copy of the saved one would fail `isinstance`."""
        if found := self.survey.class_named(module, name):
            return found
        with contextlib.suppress(KeyError, AttributeError):
            return getattr(sys.modules[module], name)
        cls: type
        for cls in reversed(type.__subclasses__(base)):
            if name_of(cls) == (module, name):
                return cls
        raise LookupError(f"this program has no class {module}.{name}")

    def rebind(
        self, key: str, python: tuple[int, int], copy: types.FunctionType
    ) -> types.FunctionType:
        """A function that came by value, with the globals of the one that the new env has."""
        if python != sys.version_info[:2]:
            raise LookupError(f"it holds a function of Python {python[0]}.{python[1]}")
        twin = self.survey.functions.get(key)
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


@functools.lru_cache(256)
def _attribute_of_a_layer(path: str = "") -> tuple[int, str] | None:
    depth, _, name = path.removeprefix("layer ").partition(".")
    return (int(depth), name) if depth.isdigit() else None
