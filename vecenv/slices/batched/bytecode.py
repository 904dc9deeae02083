"""Reads from a function's instructions which objects it names, and how it uses each."""

import dis
import enum
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_SKIPPED = {"RESUME", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "NOT_TAKEN"}
# Python's versions name their instructions differently. These are the beginnings of the names.
_KINDS = {
    "local": ("LOAD_FAST", "STORE_FAST_LOAD_FAST", "LOAD_DEREF"),
    "global": ("LOAD_GLOBAL",),
    "constant": ("LOAD_CONST", "LOAD_SMALL_INT"),
    "attribute": ("LOAD_ATTR", "LOAD_METHOD"),
    "item": ("BINARY_SUBSCR",),
    "set item": ("STORE_SUBSCR", "DELETE_SUBSCR"),
    "set attribute": ("STORE_ATTR", "DELETE_ATTR"),
    "set global": ("STORE_GLOBAL",),
    "set cell": ("STORE_DEREF",),
    "update": ("DUP_TOP", "COPY"),
    "operator": ("BINARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "POP_JUMP", "TO_BOOL"),
    "with": ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"),
    "import": ("IMPORT_NAME",),
    "call": ("CALL",),
}


class Use(enum.Enum):
    OPERAND = "It is only computed with, as in `x - GOAL`."
    LOOKUP = "An item is read, as in `TABLE[action]`."
    WRITE = "An attribute or an item is assigned."
    OTHER = "It is called, passed on or returned."


class Item(NamedTuple):
    key: Any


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
    names: list[Name]
    """In the order of the code."""
    assigned_globals: list[str]
    assigned_cells: list[str]
    imported: list[str]
    """If the function has an `import`: all the names in it, which may be modules."""
    has_with: bool


@functools.lru_cache(1024)
def summary_of(code: CodeType) -> Summary:
    """For a function, with the lambdas and comprehensions in it."""
    steps = [*_instructions(code), ("end", None), ("end", None)]

    def operands(kind: str) -> list[Any]:
        return [value for found, value in steps if found == kind]

    starts = [k for k, (kind, _) in enumerate(steps) if kind in ("local", "global")]
    return Summary(
        [name for start in starts for name in _names_at(steps, start)],
        operands("set global"),
        [name for name in operands("set cell") if name in code.co_freevars],
        [*code.co_names] if operands("import") else [],
        bool(operands("with")),
    )


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for each in dis.get_instructions(code):
        if each.opname in _SKIPPED:
            continue
        kind = next((kind for kind in _KINDS if each.opname.startswith(_KINDS[kind])), "other")
        if each.opname == "BINARY_OP" and each.argrepr.endswith(("]", "=")):
            kind = "item" if each.argrepr == "[]" else "other"
        if kind == "local" and type(each.argval) is tuple:  # Two instructions in one.
            yield ("other" if each.opname.startswith("STORE") else kind), each.argval[0]
            yield kind, each.argval[1]
        else:
            yield kind, each.argval
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _instructions(constant)


def _names_at(steps: list[tuple[str, Any]], start: int) -> Iterator[Name]:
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
    if following in ("local", "global", "constant"):  # The other operand comes between.
        uses = {"operator": Use.OPERAND, "item": Use.LOOKUP, "set item": Use.WRITE}
        use = uses.get(next_but_one, Use.OTHER)
    else:
        uses = {"operator": Use.OPERAND, "set attribute": Use.WRITE, "update": Use.WRITE}
        use = uses.get(following, Use.OTHER)
    yield Name(variable, kind == "global", tuple(path), use)
    if (following, next_but_one) == ("update", "attribute"):  # `self.total += x` may be in place.
        yield Name(variable, kind == "global", (*path, steps[at + 1][1]), Use.WRITE)
