"""Reads from a class's code what it does with its constructor's arguments and its attributes."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar, cast

from vecenv.bytecode import accesses, operations

F = TypeVar("F", bound=Callable[..., object])

# Names that may stand between a parameter and the attribute that is said to hold it.
_CONVERTERS = frozenset(
    {"bool", "int", "float", "str", "tuple", "list", "dict", "copy", "deepcopy"}
    | {"np", "numpy", "array", "asarray", "float32", "float64"}
    | {"math", "abs", "min", "max", "round", "sqrt", "pi", "radians", "deg2rad", "clip"}
)
_RANDOM = re.compile(r"rand|choice|rng|uniform|integers|sample|shuffle")


class Construction(NamedTuple):
    """What the `__init__` methods of a class and its bases store."""

    arguments: dict[str, str]
    """By attribute, the parameter that decides its value."""
    parameters: frozenset[str]
    """The names of all the constructors' parameters."""
    passed_on: frozenset[str]
    """The attributes that a call makes from parameters, as in `self.ground = Ground(size)`."""
    drawn: frozenset[str]
    """The attributes whose values are drawn at random."""


class _Assignment(NamedTuple):
    target: str
    is_attribute: bool
    variables: set[str]
    """The function's own variables in the assigned expression, apart from `self`."""
    names: set[str]
    """The globals and attributes in the assigned expression."""


def remembered(function: F) -> F:
    """`lru_cache`, in a form that keeps the function's signature for mypy."""
    return cast(F, functools.lru_cache(1024)(function))


def methods_of(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """By name, the Python methods and properties of a class and its bases."""
    for base in cls.__mro__:
        for name, value in vars(base).items():
            held: tuple[Any, ...] = (
                (value.fget, value.fset) if isinstance(value, property) else (value,)
            )
            for each in held:
                is_method = isinstance(each, FunctionType | classmethod | staticmethod)
                if is_method and isinstance(inner := inspect.unwrap(each), FunctionType):
                    yield name, inner


@remembered
def assigned_attributes(cls: type, with_constructor: bool) -> frozenset[str]:
    """The attributes of `self` that the methods of a class assign."""
    chosen = (each for name, each in methods_of(cls) if with_constructor or name != "__init__")
    return frozenset().union(*(_assigned_by(method.__code__) for method in chosen))


def _assigned_by(code: CodeType) -> set[str]:
    paths = (path for root, path, change in accesses(code) if (root, change) == ("self", "name"))
    return {path[1] for path in paths if len(path) == 2}


@remembered
def words(cls: type) -> frozenset[str]:
    """The attributes and the strings that the methods of a class mention."""
    codes = [method.__code__ for _, method in methods_of(cls)]
    mentioned = (word for code in codes for word in (*code.co_names, *code.co_consts))
    return frozenset(word for word in mentioned if isinstance(word, str))


@remembered
def construction(cls: type) -> Construction:
    """Which attributes of a new instance hold its arguments."""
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
        for target, is_attribute, variables, names in _assignments(code):
            is_random = any(map(_RANDOM.search, names))
            is_copied = variables <= parameters and all(map(str.isupper, names - _CONVERTERS))
            if not is_attribute:
                if not is_copied:
                    parameters.discard(target)
            elif target.lstrip("_") in variables & parameters and not is_random:
                arguments[target] = target.lstrip("_")
            elif variables and is_copied:
                arguments[target] = " or ".join(sorted(variables))
            elif variables or names:
                computed.add(target)
                if is_random:
                    drawn.add(target)
                elif variables & parameters:
                    passed_on.add(target)
    for wanted in called:  # Such as a `reset` that the constructor calls. The list grows meanwhile.
        for code in (code for name, code in methods if name == wanted != "__init__"):
            computed |= _assigned_by(code)
            called += set(code.co_names).difference(called)
    kept = {name: argument for name, argument in arguments.items() if name not in computed}
    return Construction(kept, *map(frozenset, (all_parameters, passed_on, drawn)))


def _assignments(code: CodeType) -> Iterator[_Assignment]:
    variables: set[str] = set()
    names: set[str] = set()
    was_stored = False
    for kind, name, _ in operations(code):
        is_variable = kind in ("local", "cell")
        if kind in ("set attribute", "set local", "set cell"):
            yield _Assignment(name, kind == "set attribute", variables, names)
            was_stored = True
        elif is_variable and (name,) == code.co_varnames[:1]:
            continue  # `self`, which may lead to the next target of the same statement.
        else:
            if was_stored or kind in ("end", "set item"):
                variables, names, was_stored = set(), set(), False
            if is_variable:
                variables.add(name)
            elif kind in ("global", "attribute"):
                names.add(name)
