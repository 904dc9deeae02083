"""Reads from bytecode what a class does with its arguments and its attributes."""

import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import NamedTuple

from vecenv.bytecode import Access, accesses

_CONVERTERS = frozenset(
    {"bool", "int", "float", "str", "tuple", "list", "dict", "copy", "deepcopy"}
    | {"np", "numpy", "array", "asarray", "float32", "float64"}
    | {"math", "abs", "min", "max", "round", "sqrt", "pi", "radians", "deg2rad", "clip"}
)
_CHANCE = re.compile(r"rand|choice|rng|uniform|integers|sample|shuffle")
_MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop"}
    | {"popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update"}
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF")


class Construction(NamedTuple):
    """What the `__init__` methods of a class store."""

    arguments: dict[str, str]
    """By attribute, the parameter that decides its value."""
    parameters: frozenset[str]
    passed_on: frozenset[str]
    """The attributes that a call makes from parameters."""
    drawn: frozenset[str]
    """The attributes that are left to chance."""


def methods_of(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    """Those that are written in Python, with its bases' and those behind properties."""
    for base in cls.__mro__:
        for name, value in vars(base).items():
            held = (value.fget, value.fset) if isinstance(value, property) else (value,)
            for each in held:
                is_method = isinstance(each, types.FunctionType | classmethod | staticmethod)
                if is_method and isinstance(inner := inspect.unwrap(each), types.FunctionType):
                    yield name, inner


@functools.lru_cache(4096)
def uses(code: types.CodeType) -> list[Access]:
    """A function's `accesses`, where a call such as `x.append(...)` is a change of `x`."""
    return [
        Access(root, path[:-1], "item")
        if len(path) > 1 and path[-1] in _MUTATORS and not change
        else Access(root, path, change)
        for root, path, change in accesses(code)
    ]


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may load two locals."""
    value = instruction.argval
    return value if isinstance(value, tuple) else (value,)


def own_attributes(code: types.CodeType) -> set[str]:
    """Those that a method assigns."""
    assigned = (path for root, path, change in uses(code) if (root, change) == ("self", "name"))
    return {path[1] for path in assigned if len(path) == 2}


@functools.lru_cache(1024)
def assigned_later(cls: type) -> frozenset[str]:
    """The attributes to which a method other than `__init__` gives a new value."""
    later = (method for name, method in methods_of(cls) if name != "__init__")
    return frozenset().union(*(own_attributes(method.__code__) for method in later))


@functools.lru_cache(1024)
def words(cls: type) -> frozenset[str]:
    """The attributes and the strings that its methods mention."""
    codes = [method.__code__ for _, method in methods_of(cls)]
    mentioned = (word for code in codes for word in (*code.co_names, *code.co_consts))
    return frozenset(word for word in mentioned if isinstance(word, str))


@functools.lru_cache(1024)
def construction(cls: type) -> Construction:
    methods = [(name, method.__code__) for name, method in methods_of(cls)]
    arguments: dict[str, str] = {}
    computed: set[str] = set()
    drawn: set[str] = set()
    all_parameters: set[str] = set()
    passed_on: set[str] = set()
    called: list[str] = []
    for code in (code for name, code in methods if name == "__init__"):
        called += code.co_names
        parameters = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
        all_parameters |= parameters
        for target, is_attribute, local, other in _assignments(code):
            by_chance = any(map(_CHANCE.search, other))
            is_copied = local <= parameters and all(map(str.isupper, other - _CONVERTERS))
            if not is_attribute:
                parameters -= set() if is_copied else {target}
            elif target.lstrip("_") in local & parameters and not by_chance:
                arguments[target] = target.lstrip("_")
            elif local and is_copied:
                arguments[target] = " or ".join(sorted(local))
            elif local or other:
                computed.add(target)
                passed_on.update([target] if local & parameters and not by_chance else [])
                drawn.update([target] if by_chance else [])
    for wanted in called:  # Such as a `reset` that the constructor calls.
        for code in (code for name, code in methods if name == wanted != "__init__"):
            computed |= own_attributes(code)
            called += set(code.co_names).difference(called)
    kept = {name: argument for name, argument in arguments.items() if name not in computed}
    return Construction(kept, *map(frozenset, (all_parameters, passed_on, drawn)))


def _assignments(code: types.CodeType) -> Iterator[tuple[str, bool, set[str], set[str]]]:
    """Each target, whether it is an attribute, and the locals and other names in its value."""
    local: set[str] = set()
    other: set[str] = set()
    stored = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if operation.startswith(("STORE_ATTR", "STORE_FAST", "STORE_DEREF")):
            yield _names(instruction)[0], operation == "STORE_ATTR", local, other
            stored = True
            continue
        if operation.startswith(_LOCAL_LOADS) and _names(instruction) == code.co_varnames[:1]:
            continue  # `self`, which may lead to the next target of the same statement.
        if stored or operation in ("POP_TOP", "STORE_SUBSCR", "RAISE_VARARGS"):
            local, other, stored = set(), set(), False
        if operation.startswith(_LOCAL_LOADS):
            local |= set(_names(instruction)).difference(code.co_varnames[:1])
        elif operation == "LOAD_GLOBAL" or operation in _ATTRIBUTE_LOADS:
            other.add(instruction.argval)
