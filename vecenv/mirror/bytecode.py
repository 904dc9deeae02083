"""What code does with globals, attributes and imports, as far as its bytecode shows."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import NamedTuple

_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_ENDS_OF_A_TARGET = ("STORE_", "CALL", "POP_", "RETURN_", "JUMP", "FOR_ITER")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_AFTER_A_NAME = ("PRECALL", "CALL", "LOAD_CONST", "LOAD_SMALL_INT")
_READERS_OF_ALL = {"vars", "asdict", "astuple"}


class GlobalsUsage(NamedTuple):
    names: frozenset[str]
    """The globals that it mentions."""
    changed: frozenset[str]
    """Those that it assigns, or changes in place."""
    cached: frozenset[str]
    """The globals and attributes that it reads and then assigns, as in `if x is None: x = ...`."""

    @property
    def computes_names(self) -> bool:
        return not self.names.isdisjoint(("globals", "eval", "exec"))


@functools.lru_cache(1024)
def usage(code: types.CodeType) -> GlobalsUsage:
    names, changed, cached = set(), set(), set()
    for inner in _nested(code):
        instructions = list(dis.get_instructions(inner))
        read = set()
        for at, instruction in enumerate(instructions):
            operation, name = instruction.opname, instruction.argval
            if operation in ("LOAD_GLOBAL", "LOAD_ATTR"):
                read.add(name)
            elif operation in ("STORE_GLOBAL", "STORE_ATTR") and name in read:
                cached.add(name)
            if operation.endswith("_GLOBAL"):
                names.add(name)
                if operation != "LOAD_GLOBAL" or _is_target(instructions[at + 1 : at + 12]):
                    changed.add(name)
    return GlobalsUsage(frozenset(names), frozenset(changed), frozenset(cached))


class Reads(NamedTuple):
    globals: set[str]
    attributes: set[str]
    strings: set[str]
    imports: list[tuple[str, tuple[str, ...]]]
    """Each is a module, with its leading dots, and the names taken from it."""
    unpacked: set[str]
    """Variables and attributes that are read whole, as `x` is in `vars(x)` or `x.__dict__`."""
    searched: set[str]
    """Those in which a computed name is looked up, as in `getattr(x, name)`."""


@functools.lru_cache(4096)
def reads(code: types.CodeType) -> Reads:
    """Of a function with all that is nested in it, or of the top level of a module."""
    found = Reads(set(), set(), set(), [], set(), set())
    for inner in [code] if code.co_name == "<module>" else _nested(code):
        found.strings.update(_strings(inner.co_consts))
        instructions = [each for each in dis.get_instructions(inner) if each.arg is not None]
        instructions = [each for each in instructions if each.opname != "EXTENDED_ARG"]
        for at, instruction in enumerate(instructions):
            operation, name = instruction.opname, instruction.argval
            if operation == "IMPORT_NAME":
                level, taken = (each.argval for each in instructions[at - 2 : at])
                found.imports.append(("." * level + name, taken or ()))
            elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.globals.add(name)
            elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
                found.attributes.add(name)
            else:
                continue
            if name == "__dict__":
                found.unpacked.add(str(instructions[at - 1].argval))
            elif name in _READERS_OF_ALL or name == "getattr":
                subject, is_computed = _subject(instructions[at + 1 : at + 12])
                if subject and name != "getattr":
                    found.unpacked.add(subject)
                elif subject and is_computed:
                    found.searched.add(subject)
    return found


def _subject(arguments: list[dis.Instruction]) -> tuple[str | None, bool]:
    """The last name in a first argument such as `a.b.c`, and whether the second is computed."""
    if not (arguments and arguments[0].opname.startswith(_VARIABLE_LOADS)):
        return None, False
    if isinstance(both := arguments[0].argval, tuple):  # From Python 3.13, two loads in one.
        return both[0], True
    end = 1
    while end < len(arguments) - 1 and arguments[end].opname == "LOAD_ATTR":
        end += 1
    # What follows a lone constant is a constant default, or the call.
    following = [each.opname for each in arguments[end : end + 2]]
    is_constant = following[:1] == ["LOAD_CONST"] and following[-1].startswith(_AFTER_A_NAME)
    return arguments[end - 1].argval, not is_constant


def _strings(constants: tuple | frozenset) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


def mentions(code: types.CodeType) -> set[str]:
    """Globals and attributes alike, read or assigned: far quicker than telling them apart."""
    return {name for inner in _nested(code) for name in inner.co_names}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _is_target(following: list[dis.Instruction]) -> bool:
    """Whether what was just loaded is the `x` of `x.a = 1`, `x[k] += 1` or `x.update()`."""
    depth = 1
    for instruction in following:
        operation = instruction.opname
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval in _MUTATORS:
            return depth == 1
        if operation.startswith(_ENDS_OF_A_TARGET):
            if operation in ("STORE_ATTR", "STORE_SUBSCR"):
                return depth == (1 if operation == "STORE_ATTR" else 2) or _updates(following)
            return False
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
    return False


def _updates(following: list[dis.Instruction]) -> bool:
    """An augmented assignment copies its target first."""
    return any(each.opname.startswith(("COPY", "DUP_TOP")) for each in following[:4])
