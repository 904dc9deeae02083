"""Finds the objects that a function names, and whether it reads, changes or passes on each."""

import enum
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from vecenv.bytecode import nested, operations

_VARIABLES = ("local", "cell", "global")


class Use(enum.Enum):
    """What a function does with an object that it names."""

    OPERAND = "It is only computed with, as in `x - GOAL`."
    LOOKUP = "An item is read, as in `TABLE[action]`."
    WRITE = "An attribute or an item is assigned."
    OTHER = "It is called, passed on or returned."


class Item(NamedTuple):
    """A constant subscript in a `Name`."""

    key: object


class Name(NamedTuple):
    """A variable and the attributes and constant items that follow it, as in `cfg.sizes[0]`."""

    variable: str
    is_global: bool
    path: tuple[str | Item, ...]
    use: Use

    def __str__(self) -> str:
        steps = (f".{step}" if type(step) is str else f"[{step[0]!r}]" for step in self.path)
        return self.variable + "".join(steps)


class Summary(NamedTuple):
    """What one function names and assigns."""

    names: list[Name]
    """In the order of the code."""
    assigned_globals: list[str]
    assigned_cells: list[str]
    imported: list[str]
    """If the function has an `import`: all the names in it, which may be modules."""
    has_with: bool


@functools.lru_cache(1024)
def summary_of(code: CodeType) -> Summary:
    """Summarise a function's code, with the lambdas and comprehensions in it."""
    steps = [*_steps(code), ("end", ""), ("end", "")]

    def operands(kind: str) -> list[str]:
        return [value for found, value in steps if found == kind]

    starts = [k for k, (kind, _) in enumerate(steps) if kind in _VARIABLES]
    return Summary(
        [name for start in starts for name in _names_at(steps, start)],
        operands("set global"),
        [name for name in operands("set cell") if name in code.co_freevars],
        [*code.co_names] if operands("import") else [],
        bool(operands("with")),
    )


def _steps(code: CodeType) -> Iterator[tuple[str, str]]:
    """The kind and the operand of each operation. A test of truth counts as an operator."""
    for inner in nested(code):
        for kind, value, growth in operations(inner):
            yield ("operator" if kind == "branch" and growth < 0 else kind), value


def _names_at(steps: list[tuple[str, str]], start: int) -> Iterator[Name]:
    (kind, variable), at = steps[start], start + 1
    path: list[str | Item] = []
    if steps[start - 1] == ("global", "type") and steps[at][0] == "call":
        path, at = ["__class__"], at + 1
    while True:
        (following, value), (next_but_one, _) = steps[at : at + 2]
        if following == "attribute":
            path, at = [*path, value], at + 1
        elif (following, next_but_one) == ("constant", "item"):
            path, at = [*path, Item(value)], at + 2
        else:
            break
    if following in (*_VARIABLES, "constant"):  # The other operand comes between.
        uses = {"operator": Use.OPERAND, "item": Use.LOOKUP, "set item": Use.WRITE}
        use = uses.get(next_but_one, Use.OTHER)
    else:
        uses = {"operator": Use.OPERAND, "set attribute": Use.WRITE, "copy": Use.WRITE}
        use = uses.get(following, Use.OTHER)
    yield Name(variable, kind == "global", tuple(path), use)
    if (following, next_but_one) == ("copy", "attribute"):  # `self.total += x` may be in place.
        yield Name(variable, kind == "global", (*path, steps[at + 1][1]), Use.WRITE)
