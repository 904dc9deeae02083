"""What an env was given when it was built, as opposed to the state that it has come to since.

A load compares the arguments, and lets the new run keep its own paths and its own large data.
"""

import dataclasses
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from vecenv.storage import classes, variables
from vecenv.storage.attributes import (
    ATOMS,
    FEW,
    NOT_STATE,
    children,
    few_children,
    fields_of,
    saves_itself,
)
from vecenv.storage.paths import Paths, is_path, paths_of

LARGE_BYTES = 4096
_DEPTH = 3  # How far below a layer an argument is looked for.
_MEMORY_DEPTH, _MOST_OBJECTS = 8, 10_000
_NOT_DATA = (type, types.ModuleType, gymnasium.Space, gymnasium.envs.registration.EnvSpec)


@dataclasses.dataclass
class Origin:
    """What one env, or one stack of vector wrappers, was built with."""

    arguments: dict[str, str] = dataclasses.field(default_factory=dict)
    """By its place, its class and its parameter, the text of each plain constructor argument."""
    paths: Paths = dataclasses.field(default_factory=dict)
    """The texts that may name its files and folders."""
    memory: list[Callable[[], Any]] = dataclasses.field(default_factory=list)
    """Weak references to its large or borrowed arrays, and to its tensors."""
    captured: Sequence[object] = ()
    """What its factory captured, if the script holds the very same objects."""
    is_shared: bool = False
    """Whether the script may hold any part of it, as it may of a vector wrapper."""

    def data_bytes(self) -> int:
        """The size of the arrays and tensors in `memory`."""
        return sum(getattr(reference(), "nbytes", 0) for reference in self.memory)


def of_an_env(layers: Sequence[object], callers_factory: object = None) -> Origin:
    """The origin of an env that was just built. Give the factory only if it ran in the caller."""
    variables.note_built(tuple(map(type, layers)))
    return Origin(
        dict(arguments_of(layers, range(len(layers)))),
        paths_of(layers),
        _memory_of(layers),
        _captured_by(callers_factory, _DEPTH),
    )


def arguments_of(layers: Sequence[object], depths: Iterable[int]) -> Iterator[tuple[str, str]]:
    """The place and text of each argument that a layer, or an object that it made, has stored."""
    ids = {*map(id, layers)}
    for depth in depths:
        cls: type = type(layers[depth])
        parameters = classes.construction(cls).parameters
        fields = fields_of(layers[depth]) if parameters and not saves_itself(cls) else {}
        holders = {"": (cls, fields)} | {
            f".{name}": (type(value), fields_of(value))
            for name, value in fields.items()
            if name in classes.construction(cls).passed_on and id(value) not in ids
        }
        for where, (holder, held) in holders.items():
            for name, parameter in classes.construction(holder).arguments.items():
                is_state = name in held and name not in NOT_STATE and id(held[name]) not in ids
                if is_state and (not where or parameter in parameters):
                    place = f"{depth}{where}.{name} {cls.__name__}({parameter}"
                    yield from _plain_parts(place, held[name], holder, _DEPTH)


def _plain_parts(place: str, value: object, cls: type, depth: int) -> Iterator[tuple[str, str]]:
    """The place and text of the numbers, strings and small arrays in an argument of `cls`."""
    if type(value) in ATOMS or isinstance(value, np.number):
        if not is_path(place, value):
            yield place, repr(value.item() if isinstance(value, np.generic) else value)
    elif type(value) is np.ndarray:
        if value.size <= FEW and value.flags.owndata and not value.dtype.hasobject:
            yield place, repr(value.tolist())
    elif depth and not callable(value):
        for key, child in few_children(value):
            # A configuration of the whole run has entries that are none of the env's business.
            if not isinstance(key, str) or key in classes.words(cls):
                yield from _plain_parts(f"{place}.{key}", child, cls, depth - 1)


def differences(saved: dict[str, str], own: dict[str, str]) -> list[str]:
    """Words for each argument in which two results of `arguments_of` differ."""
    if saved == own:
        return []
    return [
        f"{place.split(' ', 1)[1]}={value:.80}) where the saved one had {saved[place]:.80}"
        for place, value in own.items()
        if saved.get(place, value) != value
    ]


def _memory_of(layers: Sequence[object]) -> list[Callable[[], Any]]:
    """Find `Origin.memory`. The garbage collector sees into compiled objects, such as a table."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    found: list[Callable[[], Any]] = []
    level: list[Any] = [
        value
        for layer in layers
        for name, value in fields_of(layer).items()
        if type(value) not in ATOMS and name not in NOT_STATE
    ]
    seen = set(map(id, layers))
    for _ in range(_MEMORY_DEPTH):
        holders: list[object] = []
        for value in level[:_MOST_OBJECTS]:
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, np.ndarray):
                if value.nbytes >= LARGE_BYTES or not value.flags.owndata:
                    found.append(weakref.ref(value))
            elif isinstance(value, tensor):
                found.append(weakref.ref(value))
            elif isinstance(value, types.FunctionType):
                holders += value.__closure__ or ()
            elif not isinstance(value, _NOT_DATA):
                holders.append(value)
        if not (level := gc.get_referents(*holders)):
            break
    return found


def _captured_by(factory: object, depth: int) -> list[object]:
    """A factory's closure, defaults and bound arguments, and the globals that it names."""
    if not depth or not isinstance(factory, types.FunctionType | functools.partial):
        return []
    values = [value for _, value in children(factory)]
    if isinstance(factory, types.FunctionType):
        named = (name for name in factory.__code__.co_names if name in factory.__globals__)
        values += [factory.__globals__[name] for name in named]
    return values + [each for value in values for each in _captured_by(value, depth - 1)]
