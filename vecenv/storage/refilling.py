"""Loads state into an object that others may hold too, which a copy would cut off from them."""

import collections
import pickle
import random
import sys
from collections.abc import Collection, Iterator
from typing import Any

import gymnasium
import numpy as np

from vecenv.introspection import global_generators
from vecenv.storage import attributes, classes

Form = tuple[Any, ...]
"""An object's class, and whatever else `fill` cannot change, such as an array's shape."""

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, set, list, collections.deque)
_DEFINED_IN_PYTHON = 1 << 9  # CPython's flag of a heap type.
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__")


def _torch_class(name: str) -> Any:
    """A class for `isinstance`, or an empty tuple if torch has not been imported."""
    torch = sys.modules.get("torch")
    return () if torch is None else getattr(torch.nn if name == "Module" else torch, name)


def is_generator(value: object) -> bool:
    """Whether this is a random generator of Python's, NumPy's or torch's."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    return type(value) in kinds or type(value) is _torch_class("Generator")


def form_of(value: Any) -> Form | None:
    """What another object must have in common with `value` to be filled with its contents.

    Returns:
        The form, or None if such an object cannot be filled in place.
    """
    cls = type(value)
    if cls is collections.deque:
        return cls, (), value.maxlen
    if cls is np.random.Generator:
        return cls, type(value.bit_generator)
    if cls in _CONTAINERS or is_generator(value):
        return (cls,)
    if cls is np.ndarray:
        plain = value.flags.c_contiguous and value.flags.writeable and value.dtype.kind in "biufc"
        return (cls, value.shape, value.dtype) if plain and value.size else None
    if isinstance(value, _torch_class("Tensor")):
        return (cls, value.shape, value.dtype, value.device) if value.requires_grad else None
    if isinstance(value, (gymnasium.Space, _torch_class("Module"))):
        return (cls,)
    pickles_plainly = all(
        getattr(cls, name, None) is getattr(object, name, None) for name in _HOOKS
    )
    is_plain = cls.__dictoffset__ and not attributes.has_compiled_fields(cls) and pickles_plainly
    hashes_by_value = getattr(cls, "__hash__", None) not in (None, object.__hash__)
    return (
        (cls,) if is_plain and cls.__flags__ & _DEFINED_IN_PYTHON and not hashes_by_value else None
    )


def blank(form: Form) -> Any:
    """An empty object of this form, for `fill` to use where the new run has none."""
    cls, *rest = form
    if cls is np.random.Generator:
        return cls(rest[0]())
    if issubclass(cls, _torch_class("Tensor")):
        empty = sys.modules["torch"].empty(rest[0], dtype=rest[1], device=rest[2])
        return empty.as_subclass(cls).requires_grad_()
    if rest or cls in (
        *_CONTAINERS,
        np.random.RandomState,
        random.Random,
        _torch_class("Generator"),
    ):
        return cls(*rest)
    return object.__new__(cls)


def contents_of(value: Any) -> Any:
    """What `fill` needs to make another object of the same form equal to this one."""
    cls = type(value)
    if cls in _CONTAINERS:
        items = list(value.items() if isinstance(value, dict) else value)
        return items, getattr(value, "default_factory", None)
    if cls is np.ndarray:
        return pickle.PickleBuffer(value)
    if isinstance(value, _torch_class("Tensor")):
        return value.detach().clone(), value.grad  # A view would be saved as a view of itself.
    if cls is np.random.Generator:
        return value.bit_generator.state
    if is_generator(value):
        return value.getstate() if cls is random.Random else value.get_state()
    return attributes.fields_of(value)


def fill(target: Any, contents: Any) -> None:
    """Give `target` what `contents_of` returned for another object of the same form."""
    cls = type(target)
    if cls in _CONTAINERS:
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(contents[0])
        if cls is collections.defaultdict:
            target.default_factory = contents[1]
    elif cls is np.ndarray:
        target.reshape(-1)[...] = np.frombuffer(contents, target.dtype)
    elif isinstance(target, _torch_class("Tensor")):
        target.detach().copy_(contents[0])
        target.grad = contents[1]
    elif cls is np.random.Generator:
        target.bit_generator.state = contents
    elif is_generator(target):
        (target.setstate if cls is random.Random else target.set_state)(contents)
    else:
        for name in attributes.fields_of(target).keys() - contents.keys():
            attributes.delete_field(target, name)
        attributes.set_fields(target, contents)


def global_states(names: Collection[str]) -> dict[str, Any]:
    """The states of the global generators with these names."""
    return {name: contents_of(each) for name, each in global_generators().items() if name in names}


def set_global_states(states: dict[str, Any]) -> None:
    """Put back what `global_states` gave."""
    for name, state in states.items():
        fill(global_generators()[name], state)


def lasting_parts(value: object) -> Iterator[tuple[object, Any]]:
    """What a dict holds, or the attributes of an object that none of its methods replaces."""
    if isinstance(value, dict):
        yield from attributes.children(value)
    elif not isinstance(value, _CONTAINERS):
        replaced = classes.assigned_attributes(type(value), with_constructor=False)
        yield from (each for each in attributes.children(value) if each[0] not in replaced)
