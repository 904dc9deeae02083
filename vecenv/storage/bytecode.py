"""Reads from bytecode what a class does with its arguments, its attributes and its globals."""

import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import NamedTuple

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
_STATEMENT_ENDS = ("STORE_", "DELETE_", "POP_", "RETURN_", "JUMP", "FOR_ITER")


class Use(NamedTuple):
    """One mention of a name and of attributes after it, such as `np.random.rand` or `self.log`."""

    names: tuple[str, ...]
    is_global: bool
    assigned: bool
    """Whether the last name is given a new value."""
    changed: bool
    """Whether its value is changed in place, as by `append` or by setting an item."""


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
def uses(code: types.CodeType) -> frozenset[Use]:
    """Those in a function, and in the functions within it."""
    found: set[Use] = set()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        operation = instruction.opname
        if operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.add(Use((instruction.argval,), True, True, False))
        elif operation == "LOAD_GLOBAL" or operation.startswith(_LOCAL_LOADS):
            found.add(_use(instruction, instructions[at + 1 : at + 24]))
        elif isinstance(instruction.argval, types.CodeType):
            found |= uses(instruction.argval)
    return frozenset(found)


def _use(first: dis.Instruction, following: list[dis.Instruction]) -> Use:
    names, is_global = [_names(first)[-1]], first.opname == "LOAD_GLOBAL"
    if names == ["type"] and following[0].argval == "self":
        names, is_global = ["self", "__class__"], False
        following = [each for each in following[1:] if "CALL" not in each.opname]
    while following and following[0].opname in _ATTRIBUTE_LOADS:
        names.append(following.pop(0).argval)
    if len(names) > 1 and names[-1] in _MUTATORS:
        return Use(tuple(names[:-1]), is_global, False, True)
    operations = [each.opname for each in following]
    if operations[0] == "STORE_ATTR":
        return Use((*names, following[0].argval), is_global, True, False)
    if operations[0] in ("COPY", "DUP_TOP") and operations[1] == "LOAD_ATTR":  # x.a += 1
        return Use((*names, following[1].argval), is_global, True, False)
    return Use(tuple(names), is_global, False, _has_an_item_set(following))


def _has_an_item_set(following: list[dis.Instruction]) -> bool:
    """Whether what was just loaded is the `x` of `x[k] = 1` or `x[j][k] += 1`."""
    depth = 1
    for instruction in following:
        operation = instruction.opname
        if operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "DUP_TOP_TWO"):
            return depth == 2
        if operation == "STORE_SLICE":
            return depth == 3
        if operation == "COPY" and instruction.arg == 2:
            return depth == 2
        if depth < 1 or operation.startswith(_STATEMENT_ENDS):
            return False
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
    return False


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may load two locals."""
    value = instruction.argval
    return value if isinstance(value, tuple) else (value,)


def _own_attributes(code: types.CodeType) -> set[str]:
    assigned = (use.names for use in uses(code) if use.assigned)
    return {names[1] for names in assigned if len(names) == 2 and names[0] == "self"}


@functools.lru_cache(1024)
def assigned_later(cls: type) -> frozenset[str]:
    """The attributes to which a method other than `__init__` gives a new value."""
    later = (method for name, method in methods_of(cls) if name != "__init__")
    return frozenset().union(*(_own_attributes(method.__code__) for method in later))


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
            computed |= _own_attributes(code)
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
