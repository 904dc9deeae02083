"""What a function reads and changes outside its own locals, as far as its bytecode shows."""

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

Root = Literal["global", "cell", "self", "module"]
Change = Literal["name", "item"] | None

_LONGEST_TARGET = 24  # Instructions from a name to the store that changes it.


class Access(NamedTuple):
    """A dotted name in a function, such as `config.limits.speed` or `self.history`."""

    root: Root
    """What its first part is: a global, a variable of an enclosing function, the function's first
    argument, or a module that the function imports."""
    path: tuple[str, ...]
    change: Change
    """"name" if the last part is assigned or deleted, and "item" if something inside it is."""


@functools.lru_cache(4096)
def accesses(code: types.CodeType) -> tuple[Access, ...]:
    """Those of a function, and of the functions and classes that are defined inside it."""
    first = code.co_varnames[0] if code.co_argcount else None
    found = (each for inner in _nested(code) for each in _accesses(inner, first, code.co_freevars))
    return tuple(dict.fromkeys(found))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _accesses(code: types.CodeType, first: str | None, cells: Sequence[str]) -> Iterator[Access]:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    imported: dict[str, tuple[str, ...]] = {}
    module = ""
    for at, instruction in enumerate(instructions):
        operation, name, before = instruction.opname, instruction.argval, instructions[at - 1]
        if "_FAST" in operation and isinstance(name, tuple):  # Two instructions in one.
            operation, name = "LOAD_FAST" if "LOAD" in operation else "STORE_FAST", name[-1]
        following = instructions[at + 1 : at + _LONGEST_TARGET]
        is_local = "_FAST" in operation or operation.endswith("_DEREF")
        is_global = operation.endswith("_GLOBAL") or operation == "LOAD_NAME"
        if operation == "IMPORT_NAME":
            module = name
        elif is_local and before.opname == "IMPORT_NAME":
            imported[name] = (module if "." not in module else name,)
        elif is_local and before.opname == "IMPORT_FROM":
            imported[name] = (module, before.argval)
        elif is_global or (operation.endswith("_DEREF") and name in cells):
            root: Root = "global" if is_global else "cell"
            is_read = operation.startswith("LOAD")
            yield _follow(root, (name,), following) if is_read else Access(root, (name,), "name")
        elif is_local and operation.startswith("LOAD") and name in imported:
            yield _follow("module", imported[name], following)
        elif is_local and operation.startswith("LOAD") and name == first:
            if before.opname == "LOAD_GLOBAL" and before.argval == "type":
                rest = [each for each in following if each.opname != "PRECALL"][1:]
                yield _follow("self", (name, "__class__"), rest)
            else:
                yield _follow("self", (name,), following)


def _follow(root: Root, path: tuple[str, ...], following: Sequence[dis.Instruction]) -> Access:
    """Go on through attributes and items, for as long as the named object is on the stack."""
    above = 0  # How many values lie on top of it.
    is_inside = is_copied = False
    for instruction in following:
        operation, name = instruction.opname, instruction.argval
        is_updated = is_copied and operation == "LOAD_ATTR"  # As in `x.a += 1`.
        if not above and (is_updated or operation in ("STORE_ATTR", "DELETE_ATTR")):
            return Access(root, path, "item") if is_inside else Access(root, (*path, name), "name")
        if not above and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            path = (*path, name)
            if dis.stack_effect(instruction.opcode, instruction.arg):  # A method, to be called.
                break
        elif (operation, above) in (("STORE_SUBSCR", 1), ("DELETE_SUBSCR", 1), ("STORE_SLICE", 2)):
            return Access(root, path, "item")
        elif above == 1 and (operation == "DUP_TOP_TWO" or (operation, name) == ("COPY", 2)):
            return Access(root, path, "item")  # As in `x[k] += 1`.
        elif not above and (operation == "DUP_TOP" or (operation, name) == ("COPY", 1)):
            is_copied = True
        elif above == 1 and (operation == "BINARY_SUBSCR" or instruction.argrepr == "[]"):
            above, is_inside = 0, True
        else:
            above += dis.stack_effect(instruction.opcode, instruction.arg)
            if above <= 0 or is_copied or operation.startswith(("STORE", "POP", "JUMP", "RETURN")):
                break
    return Access(root, path, None)
