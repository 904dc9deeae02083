"""The layers of an env, and which of their attributes are state."""

import collections
import contextlib
import copyreg
import functools
import struct
import types
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from vecenv.introspection import enclosed
from vecenv.simulators import SIMULATORS
from vecenv.storage.classes import remembered

# How a layer was built, and how it is shown, are the new run's business.
NOT_STATE = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
    | {"render_mode", "fullpath", "class_attributes"}
)
ATOMS = frozenset({bool, int, float, str, bytes, type(None), np.float32, np.float64, np.int64})
"""The types whose values hold no other object, and cannot change."""
FEW = 64  # A container with more items is data, and holds no settings.
_INNER = ("env", "_env", "aec_env")  # What wrappers call the env that they wrap.
_CLOSED = (type, types.ModuleType, gymnasium.Space)


class _Bare:
    """An instance of a larger class has slots, or fields in C, which `vars` does not show."""


def layers_of(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):  # Most layers, at a third of the cost.
        layers.append(layers[-1].env)
    while not hasattr(type(layers[-1]), "unwrapped") or layers[-1].unwrapped is not layers[-1]:
        own = getattr(layers[-1], "__dict__", {})
        inner = next((own[name] for name in _INNER if name in own), None)
        if not hasattr(inner, "step") or any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


@remembered
def saves_itself(cls: type) -> bool:
    """Whether the class has `state_dict` and `load_state_dict` for a checkpoint to call.

    A torch module's do not count, since they leave out its plain attributes. Nor do vecenv's.
    """
    names = ("state_dict", "load_state_dict")
    homes = [base.__module__ for base in cls.__mro__ if not vars(base).keys().isdisjoint(names)]
    if any(home.startswith("vecenv.") for home in homes):
        return False
    methods = [getattr(cls, name, None) for name in names]
    return all(callable(each) and not each.__module__.startswith("torch.") for each in methods)


@remembered
def slots_of(cls: type) -> tuple[str, ...]:
    """The names of all the slots of a class and its bases, as pickle finds them."""
    return tuple(copyreg._slotnames(cls))  # type: ignore[attr-defined]


def has_compiled_fields(cls: type) -> bool:
    """Whether instances have state in C, which `fields_of` cannot see."""
    return cls.__basicsize__ > _Bare.__basicsize__ + struct.calcsize("P") * len(slots_of(cls))


def fields_of(instance: object) -> dict[str, Any]:
    """A new dict of an object's attributes, those in slots included."""
    fields = dict(vars(instance)) if type(instance).__dictoffset__ else {}
    for name in slots_of(type(instance)):
        with contextlib.suppress(AttributeError):
            fields[name] = object.__getattribute__(instance, name)
    return fields


def set_fields(instance: object, fields: dict[str, Any]) -> None:
    """Set attributes past any `__setattr__` or property, as unpickling does."""
    if slots := slots_of(type(instance)):
        for name in fields.keys() & slots:
            object.__setattr__(instance, name, fields[name])
        fields = {name: value for name, value in fields.items() if name not in slots}
    if fields:
        vars(instance).update(fields)


def delete_field(instance: object, name: str) -> None:
    """Delete an attribute, past any `__delattr__`."""
    if name in slots_of(type(instance)):
        object.__delattr__(instance, name)
    else:
        del vars(instance)[name]


def left_out(layer: object) -> frozenset[str]:
    """The names of a layer's attributes that are not its state."""
    drawing = [name for each in SIMULATORS for name in each.drawing_attributes(layer)]
    return NOT_STATE.union(drawing) if drawing else NOT_STATE


def attributes_of(layer: object) -> dict[str, Any]:
    """By name, the attributes of a layer that are its state."""
    others = left_out(layer)
    return {name: value for name, value in fields_of(layer).items() if name not in others}


def children(value: object) -> Iterator[tuple[object, Any]]:
    """What a value holds, each under a key that is the same in every run."""
    if isinstance(value, dict):
        # Any other key's text may hold an address.
        yield from (
            (key if type(key) in ATOMS else k, child)
            for k, (key, child) in enumerate(value.items())
        )
    elif isinstance(value, list | tuple | collections.deque):
        yield from enumerate(value)
    elif isinstance(value, types.FunctionType):
        yield from enclosed(value).items()
        yield from enumerate(value.__defaults__ or ())
    elif isinstance(value, functools.partial):
        yield from [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    elif isinstance(value, types.MethodType):
        yield "__self__", value.__self__
    elif not isinstance(value, _CLOSED):
        yield from fields_of(value).items()


def few_children(value: object) -> Iterator[tuple[object, Any]]:
    """`children`, or none for a container with more than `FEW` items."""
    is_long = isinstance(value, dict | list | tuple | collections.deque) and len(value) > FEW
    return iter(()) if is_long else children(value)
