"""Objects that hold settings, and how they go into a recording without the ones that no env reads.

People attach recordings to bug reports, and the object that has an env's gravity often has the
trainer's tokens too.
"""

import copy
import dataclasses
import inspect
import types
from collections.abc import Collection
from typing import Any

from vecenv.mirror.fetching import NOT_RECORDED, Absent, problem
from vecenv.mirror.reading import reads

_PLAIN_BASES = {"object", "SimpleNamespace", "Namespace", "_AttributeHolder", "ABC", "Generic"}
_HOOKS = {"__getattr__", "__getattribute__", "__reduce__", "__reduce_ex__", "__new__"}
_HOOKS_OF_A_DATACLASS = {"__getstate__", "__slots__"}


def holds_settings(cls: type, users: Collection[str]) -> bool:
    """Whether code can read the data of a class and its instances only by name.

    This holds for namespaces and the user's plain classes. It does not for a library's class, or
    for one with a method such as `return vars(self)`.
    """
    hooks = _HOOKS if dataclasses.is_dataclass(cls) else _HOOKS | _HOOKS_OF_A_DATACLASS
    ours = [vars(base) for base in cls.__mro__ if base.__module__ in users]
    theirs = {base.__name__ for base in cls.__mro__ if base.__module__ not in users}
    if not theirs <= _PLAIN_BASES or not all(map(hooks.isdisjoint, ours)):
        return False
    methods = [m for members in ours for m in members.values() if type(m) is types.FunctionType]
    codes = (reads(m.__code__) for m in methods if m.__globals__.get("__name__") in users)
    return not any("self" in code.unpacked | code.searched for code in codes)


def settings_of(value: object) -> dict[str, Any]:
    """The data of an instance, or that of a class, with the defaults of its fields."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    if not issubclass(type(value), type):
        slots = {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)}
        return slots | getattr(value, "__dict__", {})
    members = vars(value).items()
    data = {k: v for k, v in members if k[:2] != "__" and not hasattr(type(v), "__get__")}
    return data | {f.name: None if f.default is dataclasses.MISSING else f.default for f in fields}


def redacted(value: Any, reduced: Any, hidden: Collection[str]) -> Any:
    """Reduce an object or class with an `Absent` in place of each of its `hidden` attributes.

    `reduced` is what a class would otherwise be reduced to.
    """
    is_class = issubclass(type(value), type)
    owner = (value if is_class else type(value)).__name__
    absent = {name: Absent(problem(owner, (name,), NOT_RECORDED)) for name in hidden}
    if not is_class:
        state = settings_of(value) | absent
        return _blank, (type(value),), state, None, None, _set_attributes
    if reduced is NotImplemented:  # By name.
        return reduced
    make, arguments, (fill, (members, slots)), *rest = reduced
    members = {name: absent.get(name, member) for name, member in members.items()}
    if "__dataclass_fields__" in members:
        members |= _without_defaults(value, absent)
    return make, arguments, (fill, (members, slots)), *rest


def _without_defaults(cls: Any, absent: dict[str, Absent]) -> dict[str, Any]:
    """The members of a dataclass that repeat its defaults, made anew without the `absent` ones."""
    fields = {name: copy.copy(field) for name, field in cls.__dataclass_fields__.items()}
    for name in absent.keys() & fields.keys():
        fields[name].default = absent[name]
    old = cls.__init__
    parameters = [p for p in inspect.signature(old).parameters.values() if p.default is not p.empty]
    defaults = {each.name: absent.get(each.name, each.default) for each in parameters}
    keywords = {name: defaults.pop(name) for name in old.__kwdefaults__ or ()}
    init = types.FunctionType(
        old.__code__, old.__globals__, "__init__", tuple(defaults.values()), old.__closure__
    )
    init.__qualname__, init.__kwdefaults__ = old.__qualname__, keywords
    return {"__dataclass_fields__": fields, "__init__": init, "__doc__": None}


def _blank(cls: type[object]) -> object:
    return cls.__new__(cls)


def _set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
