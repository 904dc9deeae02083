"""Reads from a function's bytecode what it names and changes, without running the function.

Each version of Python has other instructions. Only `operations` knows them.
"""

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop"}
    | {"popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update"}
)
"""The methods by which the standard containers and NumPy's arrays change in place."""

# For each kind of operation, how the names of its instructions begin. The first match counts.
_KINDS = {
    "local": ("LOAD_FAST",),
    "cell": ("LOAD_DEREF",),
    "global": ("LOAD_GLOBAL", "LOAD_NAME"),
    "constant": ("LOAD_CONST", "LOAD_SMALL_INT"),
    "attribute": ("LOAD_ATTR", "LOAD_METHOD"),
    "item": ("BINARY_SUBSCR", "BINARY_SLICE"),
    "set local": ("STORE_FAST",),
    "set cell": ("STORE_DEREF", "DELETE_DEREF"),
    "set global": ("STORE_GLOBAL", "DELETE_GLOBAL"),
    "set attribute": ("STORE_ATTR", "DELETE_ATTR"),
    "set item": ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"),
    "copy": ("DUP_TOP", "COPY"),
    "in-place operator": ("INPLACE_",),
    "operator": ("BINARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "TO_BOOL"),
    "branch": ("POP_JUMP", "JUMP"),
    "swap": ("SWAP", "ROT_"),
    "end": ("POP_", "RETURN_", "RAISE_", "STORE_"),
    "with": ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"),
    "import": ("IMPORT_NAME",),
    "import from": ("IMPORT_FROM",),
    "call": ("CALL",),
}
_WITHOUT_MEANING = (
    *("RESUME", "PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "NOT_TAKEN"),
    *("MAKE_CELL", "COPY_FREE_VARS"),
)
_ENDS_OF_AN_EXPRESSION = ("set local", "set cell", "set global", "branch", "swap", "end")
_LONGEST_TARGET = 24  # Operations from a name to the assignment that changes it.

Root = Literal["global", "cell", "self", "module"]
Change = Literal["name", "item"] | None


class Operation(NamedTuple):
    """One instruction, in a form that does not depend on the version of Python."""

    kind: str
    """A key of `_KINDS`, or "other"."""
    value: Any
    """The name or the constant. For an item: how many values make up the key. For a copy: how far
    down the stack the original lies, from 1."""
    growth: int
    """By how many values the stack grows."""


class Access(NamedTuple):
    """A dotted name in a function, such as `config.limits.speed` or `self.history`."""

    root: Root
    """What its first part is: a global, a variable of an enclosing function, the function's first
    argument, or a module that the function imports."""
    path: tuple[str, ...]
    change: Change
    """"name" if the last part is assigned or deleted, and "item" if something inside it is."""

    def counting_mutators(self) -> "Access":
        """The same access, except that a call such as `x.append(...)` is a change inside `x`."""
        is_mutated = len(self.path) > 1 and self.path[-1] in MUTATORS and not self.change
        return Access(self.root, self.path[:-1], "item") if is_mutated else self


def nested(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and classes that are defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def mentions(code: CodeType) -> set[str]:
    """The globals and attributes in `nested` code. This is far quicker than telling them apart."""
    return {name for inner in nested(code) for name in inner.co_names}


@functools.lru_cache(4096)
def operations(code: CodeType) -> tuple[Operation, ...]:
    """The instructions of one code object, in a form that every version of Python shares."""
    found, carried = [], 0
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        growth = carried + dis.stack_effect(instruction.opcode, instruction.arg)
        if name.startswith(_WITHOUT_MEANING):
            carried = growth
            continue
        kind = _kind_of(name)
        if name == "BINARY_OP" and instruction.argrepr.endswith(("]", "=")):
            kind = "item" if instruction.argrepr == "[]" else "in-place operator"
        if kind in ("item", "set item"):
            value = 2 if name.endswith("SLICE") else 1
        elif name.startswith("DUP_TOP"):
            value = growth
        elif "_FAST" in name and isinstance(value, tuple):  # Two instructions in one.
            first_growth = carried + (1 if kind == "local" else -1)
            found.append(Operation(kind, value[0], first_growth))
            kind = "local" if "_LOAD_" in name else "set local"
            value, growth = value[1], growth - first_growth
        found.append(Operation(kind, value, growth))
        carried = 0
    return tuple(found)


@functools.cache
def _kind_of(instruction: str) -> str:
    return next((kind for kind in _KINDS if instruction.startswith(_KINDS[kind])), "other")


@functools.lru_cache(4096)
def accesses(code: CodeType, argument: str | None = None) -> tuple[Access, ...]:
    """What a function, with its `nested` code, reads and changes outside its own locals.

    `argument` names the one that is to be the root "self", in place of the first.
    """
    first = argument or (code.co_varnames[0] if code.co_argcount else None)
    found = (each for inner in nested(code) for each in _accesses(inner, first, code.co_freevars))
    return tuple(dict.fromkeys(found))


def uses(code: CodeType, argument: str | None = None) -> list[Access]:
    """`accesses`, in which a call such as `x.append(...)` counts as a change inside `x`."""
    return [each.counting_mutators() for each in accesses(code, argument)]


def changes_argument(code: CodeType, argument: str | None = None) -> bool:
    """Whether a function changes the argument of this name in place. The default is the first."""
    return any(each.root == "self" and each.change for each in uses(code, argument))


def _accesses(code: CodeType, first: str | None, cells: Sequence[str]) -> Iterator[Access]:
    steps = operations(code)
    imported: dict[str, tuple[str, ...]] = {}
    module = ""
    for at, (kind, name, _) in enumerate(steps):
        before, following = steps[at - 1], steps[at + 1 : at + _LONGEST_TARGET]
        is_variable = kind in ("local", "cell")
        if kind == "import":
            module = name
        elif kind in ("set local", "set cell") and before.kind == "import":
            imported[name] = (module if "." not in module else name,)
        elif kind in ("set local", "set cell") and before.kind == "import from":
            imported[name] = (module, before.value)
        elif kind == "set global" or (kind == "set cell" and name in cells):
            yield Access("global" if kind == "set global" else "cell", (name,), "name")
        elif kind == "global" or (kind == "cell" and name in cells):
            yield _follow("global" if kind == "global" else "cell", (name,), following)
        elif is_variable and name in imported:
            yield _follow("module", imported[name], following)
        elif is_variable and name == first and before[:2] == ("global", "type"):
            yield _follow("self", (name, "__class__"), following[1:])
        elif is_variable and name == first:
            yield _follow("self", (name,), following)


def _follow(root: Root, path: tuple[str, ...], following: Sequence[Operation]) -> Access:
    """Go on through attributes and items, for as long as the named object is on the stack."""
    above = 0  # How many values lie on top of it.
    is_inside = is_copied = False
    for kind, value, growth in following:
        is_updated = is_copied and kind == "attribute"  # As in `x.a += 1`.
        if not above and (is_updated or kind == "set attribute"):
            return Access(root, path, "item") if is_inside else Access(root, (*path, value), "name")
        if not above and kind == "attribute":
            path = (*path, value)
            if growth:  # A method, to be called.
                break
        elif above and (kind, value) in (("set item", above), ("copy", above + 1)):
            return Access(root, path, "item")  # The copy is that of `x[k] += 1`.
        elif not above and (kind, value) == ("copy", 1):
            is_copied = True
        elif (kind, value) == ("item", above):
            above, is_inside = 0, True
        else:
            above += growth
            if above <= 0 or is_copied or kind in _ENDS_OF_AN_EXPRESSION:
                break
    return Access(root, path, None)
